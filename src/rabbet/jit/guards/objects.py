"""How a path goes through each kind of object, and which guards that takes.

The user's own properties and special methods need nothing here: they are read like any other
function, once they run. A library's code is not read, so all that its object holds is guarded.
"""

import collections
import contextvars
import enum
import functools
import gc
import os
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
from rabbet.arrays.stateful import Stateful
from rabbet.jit.guards import checks
from rabbet.jit.guards.accesses import ANY, By, Mode, Step, Steps
from rabbet.jit.guards.authors import FIXED, Authors, package_of
from rabbet.jit.guards.checks import MISSING, MOST_BYTES, MOST_ITEMS
from rabbet.jit.guards.explorer import Explorer, Trail
from rabbet.jit.guards.lookup import (
    attributes_of,
    contents_of,
    declared,
    functions_in,
    is_descriptor,
)
from rabbet.jit.guards.places import Flows, Place, Use
from rabbet.jit.guards.streams import Streams, is_generator

MOST_NESTED = 4096  # containers inside containers that one program checks
MOST_CACHED = 8  # results of one `lru_cache`; more are a table, and not a program's settings
MOST_FOREIGN = 256  # containers inside libraries' objects

_CONTAINERS = (list, dict, set, collections.deque)
_DICTS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
_VIEWS: tuple[type, ...] = (MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_BOUND = (MethodType, BuiltinMethodType, MethodWrapperType)
_LRU_CACHE = type(functools.lru_cache(len))
_WRITERS = frozenset({"append", "appendleft", "extend", "add", "insert", "update", "clear"})
_METADATA = frozenset({"shape", "ndim", "dtype", "size", "itemsize", "nbytes"})
_PROTOCOLS = ("__iter__", "__call__", "__array__", "__enter__")
# The packages whose objects never change, or are doors to the outside.
_INERT = frozenset(
    {"rabbet", "builtins", "numpy", "re", "pathlib", "typing", "fractions", "decimal", "datetime"}
    | {"operator", "logging", "threading", "_thread", "concurrent", "io", "_io", "tqdm"}
)


def _kept_by(cache: Any) -> list[Any]:
    """The results that an `lru_cache` will give out again."""
    info, parts = cache.cache_info(), gc.get_referents(cache)
    parts = [part for part in parts if part is not vars(cache) and not callable(part)]
    if info.currsize > MOST_CACHED:
        return []
    if info.maxsize is None:
        return [value for part in parts if type(part) is dict for value in part.values()]
    # A bounded one refers to its results directly, and then to its table.
    return parts[: max(n for n, part in enumerate(parts) if type(part) is dict)]


class Objects(Explorer):
    def __init__(self, authors: Authors, flows: Flows) -> None:
        super().__init__(authors, flows)
        self.streams = Streams()
        self.starts_threads = False
        self._opened: set[tuple[int, bool]] = set()
        self._caches: dict[int, tuple[Any, Trail]] = {}
        self._handed_over: list[tuple[Any, Trail]] = []  # plain objects that were arguments
        self._nested = self._foreign = 0

    def follow(self, thing: Any, steps: Steps, trail: Trail) -> None:
        if is_generator(type(thing)):
            self.streams.watch(thing).append(trail)
        elif not steps:
            self._arrive(thing, trail)
        elif steps[0].by is By.CALL:
            self._call(thing, steps[0].key, trail)
        elif steps[0].by is By.ITEM:
            self._item(thing, steps[0].key, steps[1:], trail)
        else:
            self._attribute(thing, steps[0].key, steps[1:], trail)

    def escape_all(self) -> None:
        for thing in list(self.known.values()):
            if self._has_attributes(thing):
                self.escape(thing, self.resumed(thing, Trail(type(thing).__name__)))

    def finish(self) -> None:
        """Follow what can be told only after the trace."""
        for thing, trail in self._handed_over:
            if id(thing) not in self.flows.received:  # So a library is what has looked at it.
                self._every_attribute(thing, (Step(By.ITEM, ANY),), trail.lenient())
        for cache, trail in list(self._caches.values()):
            results = trail._replace(label=f"{trail.label}()", strict=False, asked=False)
            self.reach_all(_kept_by(cache), results)
        self.explore()

    def _is_librarys(self, kind: type, method: str) -> bool:
        owner = declared(kind, method)[0]
        return owner is not None and not self.authors.is_users_class(owner)

    def _is_users_function(self, thing: Any) -> bool:
        return type(thing) is FunctionType and self.authors.is_users(thing.__globals__)

    def _is_plain(self, kind: type) -> bool:
        """Whether only the user's code gives meaning to its objects' attributes."""
        is_namespace = kind is SimpleNamespace or kind.__module__ == "argparse"
        return is_namespace or self.authors.is_users_class(kind)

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
        elif issubclass(kind, tuple | frozenset):
            self.reach_all(tuple.__iter__(thing) if issubclass(kind, tuple) else thing, trail)
        elif issubclass(kind, _CONTAINERS):
            self._contents(thing, trail)
        elif issubclass(kind, np.ndarray):
            self._elements(thing, trail)
        elif kind in _VIEWS or kind is weakref.ref:
            inside = [thing()] if kind is weakref.ref else gc.get_referents(thing)
            self.reach_all(inside, trail.lenient())
        elif kind in (*_BOUND, FunctionType, functools.partial):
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
        elif isinstance(use := trail.reason, Use) and use.access.sink and use.access.sink.callee:
            self._handed_over.append((thing, trail))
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

    def _foreign_state(self, thing: Any, trail: Trail, looked_into: bool = False) -> None:
        """Code that is not read here works on this object, and may depend on all of it."""
        kind, attributes = type(thing), attributes_of(thing)
        package = package_of(kind)
        if issubclass(kind, _CONTAINERS):
            return self._contents(thing, trail, last=True)
        if callable(thing):
            self._wrapped([*(attributes or {}).values()], trail)
        if kind is _LRU_CACHE:
            self._caches[id(thing)] = thing, trail
        self.starts_threads |= package == "concurrent"
        unused = isinstance(trail.reason, Use) and trail.reason.access.sink is None
        if unused or not trail.asked:
            return
        trail = trail._replace(strict=False, owner=None, foreign=trail.foreign or trail.label)
        if kind in (bytearray, memoryview) or package == "array":
            self.guard(checks.Elements, thing, None, trail)
        elif package in _INERT or issubclass(kind, enum.Enum | BaseException | _LRU_CACHE):
            pass
        elif hasattr(kind, "__torch_function__") and hasattr(kind, "__array__"):
            self.guard(checks.TensorElements, thing, None, trail)
        elif package == "pandas" and hasattr(kind, "to_json"):
            self.guard(checks.Table, thing, None, trail)
        elif attributes is not None or hasattr(kind, "__slots__"):
            self._every_attribute(thing, (Step(By.ITEM, ANY),), trail)
        elif looked_into and declared(kind, "__eq__")[0] is object:  # or else it is a value
            problem = (
                f"reads {trail.foreign}, a {kind.__name__} whose state cannot be checked. Read it "
                "outside, and pass the value as an argument."
            )
            self.refuse(thing, trail, problem)

    def _wrapped(self, parts: list[Any], trail: Trail) -> None:
        """A library's wrapper, such as another jitted function, leads on to the user's code."""
        for part in parts:
            if callable(part) and (id(part), False) not in self._opened:
                self._opened.add((id(part), False))
                self.reach(part, (), trail._replace(reason=None, asked=False))

    # Calls.

    def _call(self, thing: Any, first: Any, trail: Trail) -> None:
        kind = type(thing)
        if problem := self.streams.note_call(thing, first, trail):
            self.refuse(thing, trail, problem)
        if thing is os.getenv:
            self._item(os.environ, first, (), trail.named("os.environ"))
        elif kind in _BOUND or (hasattr(kind, "__func__") and hasattr(kind, "__self__")):
            self._method(thing, trail)
        elif kind is functools.partial:
            self._partial(thing, trail)
        elif kind is FunctionType:
            if not self._is_users_function(thing):
                self._wrapped([*map(contents_of, thing.__closure__ or ())], trail)
        elif issubclass(kind, type):
            self.starts_threads |= thing is threading.Thread or package_of(thing) == "concurrent"
        else:
            self._whole(thing, trail)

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
        if issubclass(kind, (*_CONTAINERS, tuple, np.ndarray, Handle)):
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

    def _instance_attribute(self, thing: Any, name: str, rest: Steps, trail: Trail) -> None:
        kind, attributes = type(thing), attributes_of(thing)
        owner, member = declared(kind, name)
        plain, assigns = self._is_plain(kind), not rest and trail.mode is Mode.WRITE
        inner = (trail if plain else trail.lenient()).to(By.ATTRIBUTE, name)
        if issubclass(kind, Handle):
            self._whole(thing, trail)
            if owner is not None:
                return
        if type(member) is MemberDescriptorType:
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
        if computed or owner is None:
            self.loosen(rest, trail)
        if not computed or issubclass(kind, Stateful):
            return
        is_iterator = self._is_librarys(kind, "__next__") and package_of(kind) != "_io"
        if is_iterator or issubclass(kind, (tuple, frozenset, *_VIEWS)):
            self._whole(thing, trail)
        else:
            self._foreign_state(thing, trail, looked_into=True)
