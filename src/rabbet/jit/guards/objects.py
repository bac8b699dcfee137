"""How a path goes through each kind of object, and which guards that takes.

The user's own properties and special methods need nothing here: they are read like any other
function, once they run. A library's code is not read, so all that its object holds is guarded.
"""

import collections
import contextvars
import enum
import functools
import gc
import importlib
import io
import itertools
import operator
import os
import sys
import threading
import weakref
from types import (
    BuiltinMethodType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from rabbet.arrays.handle import Handle
from rabbet.arrays.sparse.formats import SparseArray
from rabbet.arrays.stateful import Stateful
from rabbet.jit.guards import checks
from rabbet.jit.guards.accesses import ANY, By, Mode, Step, Steps
from rabbet.jit.guards.authors import FIXED, Authors, package_of
from rabbet.jit.guards.checks import LRU_CACHE, MISSING, MOST_BYTES, MOST_ITEMS
from rabbet.jit.guards.explorer import ATOMS, Explorer, Trail
from rabbet.jit.guards.lookup import (
    attributes_of,
    contents_of,
    declared,
    functions_in,
    is_descriptor,
    referent_of,
)
from rabbet.jit.guards.places import Flows, Place, Use
from rabbet.jit.guards.streams import Streams, is_generator

MOST_NESTED = 4096  # containers inside containers that one program checks
MOST_CACHED = (
    8  # the latest results of one `lru_cache`, whose large arrays are copied before a trace
)
MOST_FOREIGN = 256  # containers inside libraries' objects

_CONTAINERS = (list, dict, set, collections.deque)
_DATA = (*_CONTAINERS, tuple, np.ndarray)
_DICTS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
_VIEWS: tuple[type, ...] = (MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_BOUND = (MethodType, BuiltinMethodType, MethodWrapperType)
_TABLES = (np.ndarray, np.generic, np.dtype, FunctionType, type, frozenset)
_GETTERS = (operator.attrgetter, operator.methodcaller)
_UNCHANGING = (enum.Enum, BaseException, type, LRU_CACHE)
_C_VALUE = "value", "_ctypes"
_WRITERS = frozenset({"append", "appendleft", "extend", "add", "insert", "update", "clear"})
_METADATA = frozenset({"shape", "ndim", "dtype", "size", "itemsize", "nbytes"})
_PROTOCOLS = ("__iter__", "__call__", "__array__", "__enter__")
# The packages whose objects never change, or are doors to the outside.
_INERT = frozenset(
    {"rabbet", "builtins", "numpy", "re", "pathlib", "typing", "fractions", "decimal", "datetime"}
    | {"operator", "logging", "threading", "_thread", "concurrent", "io", "_io", "tqdm"}
)


def _is_namespace(kind: type) -> bool:
    return issubclass(kind, SimpleNamespace) or kind.__module__ == "argparse"


def _is_table(thing: Any) -> bool:
    """Whether it is numbers, text or code, which a cache's user is not expected to work on."""
    if issubclass(type(thing), tuple):
        return all(map(_is_table, tuple.__iter__(thing)))
    return (
        type(thing) in ATOMS or issubclass(type(thing), _TABLES) or package_of(type(thing)) == "re"
    )


class Objects(Explorer):
    def __init__(self, authors: Authors, flows: Flows) -> None:
        super().__init__(authors, flows)
        self.streams = Streams()
        self.starts_threads = False
        self._opened: set[tuple[int, bool]] = set()
        self._caches: dict[Place, Trail] = {}
        self._plain: list[tuple[Any, Trail]] = []  # the objects that were used as a whole
        self._imported: set[Any] = set()  # the names given to `import_module`
        self._nested = self._foreign = 0

    def follow(self, thing: Any, steps: Steps, trail: Trail) -> None:
        if type(thing) in weakref.ProxyTypes:
            self.reach(referent_of(thing), steps, trail.lenient())
        elif is_generator(type(thing)):
            self.streams.watch(thing).append(trail)
        elif issubclass(type(thing), SparseArray):  # Any use of it reads the arrays that it holds.
            for name in vars(thing):
                self.guard(checks.Entry, vars(thing), name, Trail(trail.label, strict=False))
        elif not steps:
            self._arrive(thing, trail)
        elif steps[0].by is By.CALL:
            self._call(thing, steps[0].key, trail)
        elif steps[0].by is By.ITEM:
            self._item(thing, steps[0].key, steps[1:], trail)
        elif steps[0].by is By.SUPER:
            self._inherited(thing, steps[1:], trail.lenient())
        else:
            self._attribute(thing, steps[0].key, steps[1:], trail)

    def escape_all(self) -> None:
        for thing in list(self.known.values()):
            if id(thing) not in self._origins and issubclass(type(thing), _DATA):
                self.reach(thing, (), Trail("a default or a bound argument", strict=False))
            elif self._has_attributes(thing):
                self.escape(thing, self.resumed(thing, Trail(type(thing).__name__)))

    def finish(self) -> None:
        """Follow what can be told only after the trace."""
        for name in list(self._imported):
            self._import(name)
        for place, trail in list(self._caches.items()):
            self._refill(place, trail)
        self.explore()
        opened = set()
        for thing, trail in self._plain:  # which grows
            for use in self._looks_inside(thing, trail):
                if (id(thing), use) not in opened:
                    opened.add((id(thing), use))
                    inside = trail._replace(reason=use, strict=False)
                    self._every_attribute(thing, (Step(By.ITEM, ANY),), inside)
                    self.explore()

    def _looks_inside(self, thing: Any, trail: Trail) -> list[Use]:
        """The uses by which a library, or Python itself, may have read a plain object."""
        reason = trail.reason
        if isinstance(reason, Use) and reason.access.sink and reason.access.sink.callee:
            return [] if self.flows.was_received(reason, thing) else [reason]
        if not _is_namespace(type(thing)):
            return []
        uses = reason.uses() if isinstance(reason, Place) else [reason]
        return [use for use in uses if use and use.access.mode is Mode.VALUE]

    def _is_librarys(self, kind: type, method: str) -> bool:
        owner = declared(kind, method)[0]
        return owner is not None and not self.authors.is_users_class(owner)

    def _is_users_function(self, thing: Any) -> bool:
        return type(thing) is FunctionType and self.authors.is_users(thing.__globals__)

    def _is_plain(self, kind: type) -> bool:
        """Whether only the user's code gives meaning to its objects' attributes."""
        return _is_namespace(kind) or self.authors.is_users_class(kind)

    def _has_attributes(self, thing: Any) -> bool:
        """Whether a loose path may start at this object."""
        kind = type(thing)
        if kind is ModuleType:
            return package_of(thing) != "rabbet"
        if issubclass(kind, type):
            return self.authors.is_users_class(thing)
        if kind is FunctionType or issubclass(kind, Handle):
            return bool(attributes_of(thing))
        if issubclass(kind, Stateful) or self._is_plain(kind):
            return True
        return attributes_of(thing) is not None and package_of(kind) not in _INERT

    # The ends of paths.

    def _arrive(self, thing: Any, trail: Trail) -> None:
        if trail.mode is Mode.LENGTH and type(thing) in (*_CONTAINERS, *_DICTS):
            self.guard(checks.Length, thing, None, trail.lenient())
        elif trail.mode is Mode.LENGTH and issubclass(type(thing), tuple | np.ndarray):
            pass
        elif trail.mode is not Mode.IDENTITY:
            if isinstance(trail.reason, Use):
                trail = trail._replace(reason=trail.reason._replace(whole=id(thing)))
            self._whole(thing, trail)

    def _whole(self, thing: Any, trail: Trail) -> None:
        """Guard all that code could learn from an object without naming an attribute."""
        kind = type(thing)
        if issubclass(kind, Handle):
            if hasattr(kind, "requires_grad"):
                named = Trail(f"{trail.label}.requires_grad")
                self.guard(checks.Trainable, thing, "requires_grad", named)
            elif hasattr(kind, "_is_written"):  # a sparse gradient, which a write makes dense
                self.guard(checks.Attribute, thing, "_is_written", Trail(trail.label, strict=False))
        elif issubclass(kind, tuple | frozenset):
            self.reach_all(tuple.__iter__(thing) if issubclass(kind, tuple) else thing, trail)
        elif issubclass(kind, _CONTAINERS):
            self._contents(thing, trail)
        elif issubclass(kind, np.ndarray):
            self._elements(thing, trail)
        elif kind in _VIEWS or kind is weakref.ref:
            inside = [thing()] if kind is weakref.ref else gc.get_referents(thing)
            self.reach_all(inside, trail.lenient())
        elif kind in (*_BOUND, *_GETTERS, FunctionType, functools.partial):
            self._call(thing, ANY, trail)
        elif issubclass(kind, ModuleType | type | Stateful):
            pass
        elif self._is_librarys(kind, "__next__"):
            problem = (
                f"takes items from the iterator {trail.label}, so every call would get the same "
                "ones. Take them outside, and pass them as arguments."
            )
            self.refuse(thing, trail, problem)
        elif not self._is_plain(kind) or any(self._is_librarys(kind, m) for m in _PROTOCOLS):
            self._foreign_state(thing, trail)
        else:
            self._plain.append((thing, trail))
        if self._has_attributes(thing):
            self.escape(thing, trail)

    def _contents(self, container: Any, trail: Trail, last: bool = False) -> None:
        is_new = (id(container), trail.asked) not in self._opened
        if is_new and isinstance(trail.reason, Place) and trail.owner is None:
            self._nested += 1
            self._foreign += trail.foreign is not None
            if self._nested > MOST_NESTED or (trail.foreign and self._foreign > MOST_FOREIGN):
                problem = (
                    f"reads {trail.foreign or trail.label.partition('[...]')[0]}, which holds too "
                    "much to check at every call. Keep it in tuples or arrays, or pass what the "
                    "function needs of it as an argument."
                )
                return self.refuse(trail.reason, trail, problem)
        base = next(kind for kind in _CONTAINERS if issubclass(type(container), kind))
        if trail.owner is None and base.__len__(container) > MOST_ITEMS:
            trail = trail.lenient()
        place = self.guard(checks.Contents, container, None, trail, last)
        if is_new and not (last and trail.mode is Mode.WRITE):
            self._opened.add((id(container), trail.asked))
            self.reach_all(place.guard.expected, trail.to(By.ITEM, ANY)._replace(reason=place))

    def _elements(self, array: np.ndarray, trail: Trail) -> None:
        small = array.nbytes <= MOST_BYTES and not array.dtype.hasobject
        is_file = isinstance(array, np.memmap) and not array.flags.writeable
        if (small or trail.asked) and not is_file:
            plain = small and type(array) is np.ndarray
            self.guard(checks.Elements, array, None, trail if plain else trail.lenient(), last=True)
            if "_mask" in (attributes := attributes_of(array) or {}):
                self.step(checks.Entry, attributes, "_mask", (), trail.lenient())

    def _foreign_state(self, thing: Any, trail: Trail, looked_into: bool = False) -> None:
        """Code that is not read here works on this object, and may depend on all of it."""
        kind, attributes = type(thing), attributes_of(thing)
        package = package_of(kind)
        if issubclass(kind, _CONTAINERS):
            return self._contents(thing, trail, last=True)
        if callable(thing):
            self._wrapped([*(attributes or {}).values()], trail)
        if kind is LRU_CACHE:
            self._cache(thing, trail._replace(label=f"{trail.label}()", strict=False, owner=None))
        self.starts_threads |= package == "concurrent"
        unused = isinstance(trail.reason, Use) and trail.reason.access.sink is None
        if unused or not trail.asked:
            return
        trail = trail._replace(strict=False, owner=None, foreign=trail.foreign or trail.label)
        is_inert = package in _INERT or issubclass(kind, _UNCHANGING)
        is_inert &= not (package == "numpy" and hasattr(kind, "deriv"))  # a polynomial
        if not is_inert:
            self.streams.note_library(trail)
        if kind in (bytearray, memoryview) or package == "array":
            self.guard(checks.Elements, thing, None, trail)
        elif kind in (np.void, np.flatiter):
            self.reach(thing.base, (), trail)
        elif kind is threading.Event:
            self.guard(checks.Entry, attributes, "_flag", trail)
        elif kind in (io.StringIO, io.BytesIO) and looked_into:
            self._opaque(thing, trail)
        elif is_inert:
            pass
        elif all(declared(kind, name)[0] for name in ("__torch_function__", "__array__")):
            self._converted(checks.TensorElements, thing, trail)
        elif package == "pandas" and hasattr(kind, "to_json"):
            self._converted(checks.Table, thing, trail)
        elif attributes is not None or hasattr(kind, "__slots__"):
            self._every_attribute(thing, (Step(By.ITEM, ANY),), trail)
        elif looked_into and declared(kind, "__eq__")[0] is object:  # or else it is a value
            self._opaque(thing, trail)

    def _converted(self, kind: type[checks.Elements], thing: Any, trail: Trail) -> None:
        try:
            self.guard(kind, thing, None, trail)
        except (TypeError, ValueError, NotImplementedError):  # as for a column of lists
            self._opaque(thing, trail)

    def _opaque(self, thing: Any, trail: Trail) -> None:
        problem = (
            f"reads {trail.foreign}, a {type(thing).__name__} whose state cannot be checked. Read "
            "it outside, and pass the value as an argument."
        )
        self.refuse(thing, trail, problem)

    def _cache(self, cache: Any, trail: Trail) -> None:
        place = self.guard(checks.Cached, cache, None, trail) if trail.asked else None
        if place is not None and place not in self._caches:
            self._caches[place] = trail = trail._replace(reason=place)
            self.reach_all(place.guard.expected[:-MOST_CACHED], trail._replace(asked=False))
            self.reach_all(place.guard.expected[-MOST_CACHED:], trail)

    def _refill(self, place: Place, trail: Trail) -> None:
        """Tables that the trace cached are watched from now on. Other things take another trace."""
        old: Any = place.guard
        guard = checks.Cached(old.place, None, old.label, None)
        before = {*map(id, old.expected)}
        added = [result for result in guard.expected if id(result) not in before]
        accesses = itertools.chain.from_iterable(self.flows.results.values())
        written = {access.name for access in accesses if access.mode is Mode.WRITE and access.steps}
        is_written = getattr(old.place, "__name__", None) in written
        old.filled = bool(added) and (is_written or not all(map(_is_table, added)))
        if not old.filled:
            place.guard = guard
            self.reach_all(guard.given_since(old), trail)

    def _wrapped(self, parts: list[Any], trail: Trail) -> None:
        """A library's wrapper, such as another jitted function, leads on to the user's code."""
        for part in parts:
            if callable(part) and (id(part), False) not in self._opened:
                self._opened.add((id(part), False))
                self.reach(part, (), trail._replace(reason=None, asked=False))

    # Calls.

    def _call(self, thing: Any, first: Any, trail: Trail) -> None:
        kind = type(thing)
        is_cythons = package_of(kind).startswith("_cython")
        if is_cythons or kind in (type, FunctionType, BuiltinMethodType):
            self._routine(thing, trail)
        if thing is getattr or kind in _GETTERS or any(thing is getter for getter in _GETTERS):
            self.loosen((Step(By.ATTRIBUTE, ANY),), trail.lenient())
        elif thing is importlib.import_module or thing is __import__:
            self._import(first if thing is not __import__ else ANY)
        elif thing is os.getenv:
            self._item(os.environ, first, (), trail.named("os.environ"))
        elif kind in _BOUND or all(declared(kind, name)[0] for name in ("__func__", "__self__")):
            self._method(thing, trail)
        elif kind is functools.partial:
            self._partial(thing, trail)
        elif kind is FunctionType:
            if not self._is_users_function(thing):
                self._wrapped([*map(contents_of, thing.__closure__ or ())], trail)
                self.reach(vars(thing).get("registry"), (), trail)  # that of `singledispatch`
        elif issubclass(kind, type):
            self.starts_threads |= thing is threading.Thread or package_of(thing) == "concurrent"
            self._whole(thing, trail)  # An instance that the trace makes has its attributes.
        elif not is_cythons:
            self._whole(thing, trail)

    def _import(self, name: Any) -> None:
        """A computed value may now be this module, or if it is not there, any of the user's."""
        self._imported.add(name)
        for module in [sys.modules[name]] if name in sys.modules else list(sys.modules.values()):
            if type(module) is ModuleType and self.authors.is_own(vars(module)):
                self.escape(module, Trail(module.__name__, strict=False))

    def _routine(self, routine: Any, trail: Trail) -> None:
        """Note whose function or class a call goes to."""
        if self._is_users_function(routine):
            use = trail.reason
            if isinstance(use, Use) and use.whole is None:
                self.flows.named[use.code, use.access.consumer].add(routine.__code__)
        elif not (type(routine) is type and self.authors.is_users_class(routine)):
            package = package_of(routine)
            if package not in sys.stdlib_module_names and package not in (*_INERT, "None"):
                self.streams.note_library(trail)

    def _method(self, method: Any, trail: Trail) -> None:
        owner, function = method.__self__, getattr(method, "__func__", None)
        self.reach(function, (), trail)
        if self._is_users_function(function):
            self.know(owner)
        elif type(owner) is not ModuleType and (name := getattr(method, "__name__", None)):
            steps = Step(By.ATTRIBUTE, name), Step(By.CALL, ANY)
            if (id(method), True) not in self._opened or issubclass(type(owner), _CONTAINERS):
                self._opened.add((id(method), True))  # An object may hold its own method.
                if function is None and not self.streams.is_global(owner):
                    trail = trail.lenient()
                self.reach(owner, steps, trail.named(trail.label.removesuffix(f".{name}")))

    def _partial(self, partial: Any, trail: Trail) -> None:
        self.reach(partial.func, (), trail)
        keywords = trail.to(By.ATTRIBUTE, "keywords").lenient()
        self.guard(checks.Contents, partial.keywords, None, keywords)
        for argument in (*partial.args, *partial.keywords.values()):
            if self._is_users_function(partial.func):
                self.know(argument)  # and the function's own paths will start there
            else:
                self.reach(argument, (), trail)

    # Items.

    def _item(self, thing: Any, key: Any, rest: Steps, trail: Trail) -> None:
        kind, inner = type(thing), trail.to(By.ITEM, key)
        if key is not ANY and kind in _DICTS:
            self.step(checks.Entry, thing, key, rest, inner, hasattr(kind, "__missing__"))
        elif type(key) is int and kind is list:
            self.step(checks.Item, thing, key, rest, inner)
        elif type(key) is int and kind is tuple and -len(thing) <= key < len(thing):
            self.reach(thing[key], rest, inner)
        elif type(key) is str and thing is os.environ:
            self.guard(checks.Variable, thing, key, inner.lenient(), not rest)
        else:
            self.loosen(rest, trail)
            if issubclass(kind, _CONTAINERS):
                self._contents(thing, trail, not rest)
            elif issubclass(kind, (tuple, frozenset, np.ndarray, Handle, Stateful, *_VIEWS)):
                self._whole(thing, trail)
            elif self._is_librarys(kind, "__getitem__") or self._is_librarys(kind, "__contains__"):
                self._foreign_state(thing, trail, looked_into=True)

    def _container_method(self, container: Any, name: str, rest: Steps, trail: Trail) -> None:
        called = bool(rest) and rest[0].by is By.CALL
        if called and name in ("get", "setdefault") and type(rest[0].key) in (str, int):
            self._item(container, rest[0].key, (), trail.changed(probes=True, mode=Mode.READ))
        elif container is os.environ:
            self._foreign_state(container, trail)
        elif called and name in _WRITERS:
            self._contents(container, trail.changed(mode=Mode.WRITE, sink=None), last=True)
        else:
            self._contents(container, trail, last=True)

    # Attributes.

    def _attribute(self, thing: Any, name: Any, rest: Steps, trail: Trail) -> None:
        kind = type(thing)
        if name is ANY or name == "__dict__":
            self.loosen(rest, trail)
            steps = (Step(By.ITEM, ANY), *rest) if name is ANY else rest
            self._every_attribute(thing, steps, trail.lenient())
        elif name == "__class__":
            self.reach(kind, rest, trail.named(kind.__name__))
        elif issubclass(kind, ModuleType):
            self._module_attribute(thing, name, rest, trail)
        elif issubclass(kind, type):
            self._class_attribute(thing, name, rest, trail)
            if declared(thing, name)[0] is None:
                self._class_attribute(kind, name, rest, trail)
        elif kind in (*_CONTAINERS, *_DICTS) or thing is os.environ:
            self._container_method(thing, name, rest, trail)
        elif issubclass(kind, np.ndarray):
            if name not in _METADATA:
                self._elements(thing, trail)
        elif issubclass(kind, tuple) and name in (fields := getattr(kind, "_fields", ())):
            self.reach(thing[fields.index(name)], rest, trail.to(By.ATTRIBUTE, name))
        elif kind is contextvars.ContextVar:
            self.step(checks.Context, thing, None, (), trail.lenient(), has_default=True)
        elif issubclass(kind, threading.local):
            self.step(checks.Attribute, thing, name, rest, trail.to(By.ATTRIBUTE, name).lenient())
        else:
            self._instance_attribute(thing, name, rest, trail)

    def _every_attribute(self, thing: Any, steps: Steps, trail: Trail) -> None:
        """For a computed name. `steps` start at the object's dict."""
        kind, attributes = type(thing), attributes_of(thing)
        if issubclass(kind, (*_DATA, Handle)):
            return self._whole(thing, trail)
        if attributes is None or (kind is ModuleType and not self.authors.is_users(attributes)):
            pass
        elif issubclass(kind, Stateful):  # Its own guard has all of its attributes.
            self.reach_all(attributes.values(), trail)
        else:
            self.reach(attributes, steps, trail.named(trail.foreign or f"vars({trail.label})"))
        for base in (thing if issubclass(kind, type) else kind).__mro__:
            for name, member in list(vars(base).items()):
                if name.startswith(("__", "_abc")):
                    continue
                if type(member) is MemberDescriptorType and not issubclass(kind, type):
                    self.step(checks.Attribute, thing, name, (), trail.to(By.ATTRIBUTE, name))
                elif self.authors.is_users_class(base) and not is_descriptor(member):
                    self._class_attribute(base, name, (), trail)

    def _module_attribute(self, module: Any, name: str, rest: Steps, trail: Trail) -> None:
        namespace, inner = vars(module), trail.to(By.ATTRIBUTE, name)._replace(owner=None)
        if package_of(module) not in FIXED:
            own = self.authors.is_own(namespace)
            self.step(checks.Entry, namespace, name, rest, inner if own else inner.lenient())
        elif module is np and name == "random":  # which NumPy imports at its first use
            self.reach(np.random, rest, inner)
        elif package_of(module) != "rabbet":
            self.reach(namespace.get(name), rest, inner)

    def _class_attribute(self, kind: type, name: str, rest: Steps, trail: Trail) -> None:
        """Guard the user's classes, up to the one that has the attribute."""
        has_default = declared(kind, name)[0] is not None
        for base in kind.__mro__:
            member = vars(base).get(name, MISSING)
            if self.authors.is_users_class(base):
                inner = trail._replace(label=f"{base.__name__}.{name}", owner=None)
                if is_descriptor(member) and not callable(member):
                    self.guard(checks.ClassAttribute, base, name, inner)
                    self.reach_all([member, *functions_in(member)], inner)
                    self.loosen(rest, trail)
                else:
                    self.step(checks.ClassAttribute, base, name, rest, inner, has_default)
            if member is not MISSING:
                return

    def _inherited(self, thing: Any, steps: Steps, trail: Trail) -> None:
        """Go on from `super()`, through each base class that has the attribute."""
        name = steps[0].key if steps else ANY
        if name in (ANY, "__getattribute__"):
            return self._attribute(thing, ANY, (), trail)
        for base in (thing if issubclass(type(thing), type) else type(thing)).__mro__[1:-1]:
            if name in vars(base) and self.authors.is_users_class(base):
                self._class_attribute(base, name, steps[1:], trail)
            elif name in vars(base) and not issubclass(base, Stateful):
                self._foreign_state(thing, trail, looked_into=True)

    def _instance_attribute(self, thing: Any, name: str, rest: Steps, trail: Trail) -> None:
        kind, attributes = type(thing), attributes_of(thing)
        owner, member = declared(kind, name)
        plain, assigns = self._is_plain(kind), not rest and trail.mode is Mode.WRITE
        inner = (trail if plain else trail.lenient()).to(By.ATTRIBUTE, name)
        if issubclass(kind, Handle):
            self._whole(thing, trail)
            if owner is not None:
                return
        if type(member) is MemberDescriptorType or (name, package_of(owner)) == _C_VALUE:
            return self.step(checks.Attribute, thing, name, rest, inner)
        if attributes is not None and not hasattr(type(member), "__set__"):
            if not issubclass(kind, Stateful):
                if plain or owner is None or name in attributes:
                    self.step(checks.Entry, attributes, name, rest, inner, owner is not None)
            elif not assigns:
                held = Trail(f"{kind.__name__}.{name}", trail.reason, (kind, name), trail.strict)
                self.reach(attributes.get(name), rest, held)
            if assigns or name in attributes:
                return
        self._class_attribute(kind, name, rest, trail)
        if owner is None:
            computed = self._is_librarys(kind, "__getattr__") or issubclass(kind, dict)
        else:
            computed = is_descriptor(member) and not self.authors.is_users_class(owner)
            computed |= name in ("_asdict", "_replace")  # which a named tuple's class is given
        if computed or owner is None:
            self.loosen(rest, trail)
        if not computed or issubclass(kind, Stateful):
            return
        only_writes = package_of(kind) == "_io" and not name.startswith("read")
        is_iterator = self._is_librarys(kind, "__next__") and not only_writes
        if is_iterator or issubclass(kind, (tuple, frozenset, *_VIEWS)):
            self._whole(thing, trail)
        else:
            self._foreign_state(thing, trail, looked_into=True)
