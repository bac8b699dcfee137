"""Looking up attributes without running the user's code, as `inspect.getattr_static` does."""

from types import CellType, FunctionType
from typing import Any, cast

from rabbet.base.habits import LeftOut
from rabbet.jit.guards.checks import MISSING, Cell


def attributes_of(thing: Any) -> dict[str, Any] | None:
    """An object's own dict, if it has one and is not a class."""
    if not type(thing).__dictoffset__ or issubclass(type(thing), type):
        return None
    return object.__getattribute__(thing, "__dict__")


def declared(kind: type, name: str) -> tuple[type | None, Any]:
    """The class that gives `kind` an attribute, and what it holds."""
    for base in kind.__mro__:
        if name in vars(base) and type(vars(base)[name]) is not LeftOut:
            return base, vars(base)[name]
    return None, MISSING


def names_of(thing: object) -> set[str]:
    """Every attribute that an object has in its own dict or from a class."""
    kind = thing if issubclass(type(thing), type) else type(thing)
    bases = cast(type, kind).__mro__
    return set(attributes_of(thing) or ()).union(*map(vars, bases))


def contents_of(cell: CellType) -> Any:
    return Cell(cell, None, "", None).expected[0]


def referent_of(proxy: Any) -> Any:
    """What a `weakref.proxy` stands for, or None if that has died."""
    try:
        return proxy.__sizeof__.__self__
    except (ReferenceError, AttributeError):  # A class's method is not bound.
        return None


def is_descriptor(member: Any) -> bool:
    return hasattr(type(member), "__get__")


def functions_in(member: Any) -> list[FunctionType]:
    """The functions behind a member of a class."""
    parts = []
    if issubclass(type(member), property):
        parts = [member.fget, member.fset, member.fdel]
    elif type(member) in (staticmethod, classmethod):
        parts = [member.__func__]
    elif is_descriptor(member):
        parts = [member, *(attributes_of(member) or {}).values()]
    return [part for part in parts if type(part) is FunctionType]
