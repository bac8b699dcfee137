"""What is public, for the record in tests/public_api.txt and for the manual's reference."""

import functools
import importlib
import inspect
from typing import NamedTuple

import numpy as np

import rabbet as rb
from rabbet.arrays.assignment import Places
from rabbet.base.habits import LeftOut
from rabbet.jit.function import Jitted
from rabbet.jit.inspecting import KernelTime, Profile
from rabbet.train.runs import Result

PACKAGES = (
    "nn",
    "optim",
    "data",
    "train",
    "distributed",
    "onnx",
    "cudnn",
    "special",
    "distributions",
)
# Classes that users never name, but whose objects they are given: by module and public name.
GIVEN = {
    ("rabbet", "Array"): {"Array.at[key]": Places},
    ("rabbet", "config"): {"config": type(rb.config)},
    ("rabbet", "jit"): {"jit(f)": Jitted},
    ("rabbet", "profile"): {"profile(f)": Profile, "profile(f)[i]": KernelTime},
    ("rabbet.train", "run"): {"run()": Result},
}


class Entry(NamedTuple):
    """A public name, or a member of one. `name` starts within its module, as in `Array.sum`."""

    name: str
    thing: object
    is_member: bool = False


@functools.cache
def modules():
    """The public modules by name, sorted: the packages, and the modules in their `__all__`."""
    names = ["rabbet", *(f"rabbet.{package}" for package in PACKAGES)]
    found = [(name, importlib.import_module(name)) for name in names]
    for name, module in found:  # It grows as it is read.
        inside = [(f"{name}.{member}", getattr(module, member)) for member in module.__all__]
        found += [pair for pair in inside if inspect.ismodule(pair[1])]
    return dict(sorted(found))


def entries(module_name, module):
    """The module's public names, sorted, each followed by its members."""
    for name in sorted(module.__all__, key=lambda name: (name.startswith("_"), name.lower(), name)):
        thing = getattr(module, name)
        if inspect.ismodule(thing):
            continue
        yield Entry(name, thing)
        classes = {name: thing} if inspect.isclass(thing) else {}
        for owner, kind in (classes | GIVEN.get((module_name, name), {})).items():
            for member, value in _members(kind).items():
                yield Entry(f"{owner}.{member}", value, is_member=True)


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).partition(".")[0] == "rabbet"


def _is_public(kind):
    return any(
        kind.__name__ in module.__all__ and getattr(module, kind.__name__) is kind
        for module in modules().values()
    )


def bases(kind):
    """The nearest classes above this one that users can name, less `object`."""
    found = []
    for base in kind.__bases__:
        hidden = is_ours(base) and not _is_public(base)
        found += bases(base) if hidden else [base] * (base is not object)
    return list(dict.fromkeys(found))


def _members(kind):
    """Those of the class and of its private bases, less what a public base already promises."""
    found, above = {}, bases(kind)
    for owner in filter(is_ours, kind.__mro__):
        if not any(issubclass(base, owner) for base in above):
            for name, value in vars(owner).items():
                if not isinstance(value, LeftOut):
                    found.setdefault(name, getattr(value, "__func__", value))

    def is_promised(name, value):
        promised = [getattr(base, name) for base in above if hasattr(base, name)]
        return any(signature(each) == signature(value) for each in promised)

    return {
        name: value
        for name, value in found.items()
        if (name == "__call__" or not name.startswith("_")) and not is_promised(name, value)
    }


def signature(thing):
    """How one of Rabbet's functions or classes is called, without types; else an empty text."""
    if inspect.isclass(thing):
        # Python's versions disagree on whether `__new__` or `__init__` speaks for a class.
        thing = thing.__new__ if issubclass(thing, tuple) and is_ours(thing) else thing.__init__
    if not (inspect.isfunction(thing) or inspect.ismethod(thing)):
        return ""
    parameters = [
        each.replace(annotation=each.empty, default=_shown(each.default))
        for each in inspect.signature(thing).parameters.values()
        if each.name not in ("self", "cls", "_cls")
    ]
    return str(inspect.Signature(parameters))


class _Source(str):
    """Text that a signature shows as it is, without quotation marks."""

    __repr__ = str.__str__


def _shown(default):
    if default is inspect.Parameter.empty or isinstance(default, int | float | str | tuple | None):
        return default
    if isinstance(default, np.dtype):
        return _Source(f"rb.{default}")
    return _Source(getattr(default, "__name__", "..."))
