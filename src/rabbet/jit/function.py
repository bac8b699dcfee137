"""`jit`, and the callables that it gives."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.base.errors import DTypeError
from rabbet.base.replicas import Replica
from rabbet.base.settings import config
from rabbet.graph.builder import thread
from rabbet.jit.cache import Cache, CacheInfo, Recent
from rabbet.jit.checking import MISS
from rabbet.jit.matching import check_names, conform
from rabbet.jit.signature import Arguments, Form
from rabbet.transforms.control import in_python

Numbers = int | Iterable[int]
Names = str | Iterable[str]
_MOST_ATTEMPTS = 100


_disabled = in_python.get


@contextmanager
def disable_jit(disable: bool = True) -> Iterator[None]:
    """Run jitted functions and loops as plain Python in this thread, for `print` and debuggers."""
    token = in_python.set(bool(disable))
    try:
        yield
    finally:
        in_python.reset(token)


class _Callable:
    # The instance's dict holds only what `functools.update_wrapper` puts there, which is where a
    # trace looks for the user's function.
    __slots__ = ("__dict__", "__weakref__", "_cache", "_recent")
    _cache: Cache
    _recent: Recent

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if thread.trace is None and not thread.tapes and not _disabled():
            for path in self._recent.paths:
                result = path(args, kwargs)
                if result is not MISS:
                    self._cache.hits += 1
                    return result
        return self._look_up(args, kwargs)

    def cache_info(self) -> CacheInfo:
        """`hits` counts the calls that reused a program, and `misses` those that traced one."""
        return self._cache.info()

    def clear_cache(self) -> None:
        """Forget the programs and the counts, so that the next call traces again."""
        self._cache.clear()

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        raise NotImplementedError

    def _keys(self, arguments: Arguments) -> list[Any] | None:
        return None

    def _look_up(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A path misses only if another thread changes something just after the look-up.
        for _ in range(_MOST_ATTEMPTS):
            arguments = self._arguments(args, kwargs)
            if thread.trace is not None or _disabled():
                return _inline(self._cache.function, arguments)
            if Form.SPEC in arguments.forms:
                raise DTypeError(
                    f"{arguments.path(arguments.forms.index(Form.SPEC))} is a Spec, which has no "
                    "data. Specs are for .compile(), rb.eval_shape and rb.explain."
                )
            plan = self._cache.plan(arguments, self._keys(arguments))
            path = plan.path(arguments, bool(thread.tapes))
            if not (thread.tapes or config.debug):
                self._recent.add(path)
            result = path(arguments.args, arguments.kwargs)
            if result is not MISS:
                self._cache.ran(plan)
                return result
        raise RuntimeError(
            f"{self._cache.name}: its arguments or captured values change while it is being "
            "called, or one of its static arguments is not equal to itself"
        )


def _inline(function: Callable[..., Any], arguments: Arguments) -> Any:
    """A plain call, in which NumPy's arrays are Rabbet's, as they are in a trace."""
    if Form.NUMPY not in arguments.forms and Form.NUMBER not in arguments.forms:
        return function(*arguments.args, **arguments.kwargs)
    leaves = [
        wrap(as_value(leaf)) if form in (Form.NUMPY, Form.NUMBER) else leaf
        for leaf, form in zip(arguments.leaves, arguments.forms)
    ]
    replica = Replica((arguments.args, arguments.kwargs), arguments.structure, leaves)
    result = function(*replica.tree[0], **replica.tree[1])
    replica.write_back()
    return result


class Jitted(_Callable):
    """A function that is traced and compiled once for each signature of its arguments."""

    __slots__ = ("_donated", "_names", "_static")

    def __init__(
        self,
        function: Callable[..., Any],
        static: frozenset[int | str],
        donated: frozenset[int | str],
    ) -> None:
        if inspect.isroutine(function):
            functools.update_wrapper(self, function, updated=())
        self.__wrapped__ = function
        self._cache = Cache(function, getattr(function, "__name__", type(function).__name__))
        self._recent = Recent(self._cache)
        self._names, self._static, self._donated = positional_names(function), static, donated

    def __repr__(self) -> str:
        return f"<jitted {self._cache.name}>"

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else Bound(self, instance)

    def __reduce__(self) -> Any:
        found: Any = sys.modules.get(self.__module__)
        name = vars(self).get("__qualname__", "")
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (Jitted, (self.__wrapped__, self._static, self._donated))

    def compile(self, /, *specs: Any, **named_specs: Any) -> "Compiled":
        """Compile now, for arguments given as Specs or examples. A Spec's sizes may be names.

        The result takes every size that the names stand for with one program, and refuses other
        arguments. It follows the same rules for state, and shares this function's `cache_info`.
        """
        return Compiled(self, self._arguments(specs, named_specs))

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        static, donated = (self._chosen(c, len(args)) for c in (self._static, self._donated))
        if both := static & donated:
            raise ValueError(f"argument {min(both, key=str)!r} cannot be both static and donated")
        return Arguments(args, kwargs, self._names, static, donated)

    def _chosen(self, choice: frozenset[int | str], count: int) -> set[int | str]:
        """The positions and keywords by which the chosen arguments may come."""
        found = {key + count if isinstance(key, int) and key < 0 else key for key in choice}
        for position, name in enumerate(self._names if found else ()):
            if position in found or name in found:
                found |= {position, name}
        return found


class Bound:
    """A jitted method of one object."""

    __slots__ = ("__func__", "__self__")

    def __init__(self, jitted: Jitted, instance: Any) -> None:
        self.__func__, self.__self__ = jitted, instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def __reduce__(self) -> Any:
        return Bound, (self.__func__, self.__self__)

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "cache_info", "clear_cache"):
            return getattr(self.__func__, name)
        raise AttributeError(f"a jitted method has no attribute {name!r}")

    def compile(self, /, *specs: Any, **named_specs: Any) -> "Bound":
        compiled: Any = self.__func__.compile(self.__self__, *specs, **named_specs)
        return Bound(compiled, self.__self__)


class Compiled(_Callable):
    """What `jit(f).compile(*specs)` gives: one program, for arguments that match the specs."""

    __slots__ = ("_jitted", "_template", "_template_keys")

    def __init__(self, jitted: Jitted, template: Arguments) -> None:
        vars(self).update(vars(jitted))
        self._jitted, self._cache, self._recent = jitted, jitted._cache, Recent(jitted._cache)
        self._template, self._template_keys = template, template.keys()
        check_names(self._template_keys, self._cache.name)
        self._cache.plan(jitted._arguments(template.args, template.kwargs)).shared()

    def __repr__(self) -> str:
        return f"<compiled {self._cache.name}>"

    def __reduce__(self) -> Any:
        return _compile_again, (self._jitted, self._template.args, self._template.kwargs)

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        fitted = conform(self._template, self._template_keys, args, kwargs, self._cache.name)
        return self._jitted._arguments(*fitted)

    def _keys(self, arguments: Arguments) -> list[Any]:
        # Where a Spec says nothing of the device, the arrays decide.
        return [
            wanted.on(given.device) if form is not Form.STATIC else given
            for wanted, given, form in zip(self._template_keys, arguments.keys(), arguments.forms)
        ]


def _compile_again(jitted: Jitted, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Compiled:
    return jitted.compile(*args, **kwargs)


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter] | None:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return None


def positional_names(function: Callable[..., Any]) -> list[str]:
    return [p.name for p in _parameters(function) or () if p.kind <= p.POSITIONAL_OR_KEYWORD]


def _choice(
    function: Callable[..., Any], option: str, numbers: Numbers | None, names: Names | None
) -> frozenset[int | str]:
    chosen: list[Any] = [names] if isinstance(names, str) else list(names or ())
    try:
        several: Any = () if numbers is None else numbers
        if not isinstance(several, Iterable) or getattr(several, "ndim", 1) == 0:
            several = [several]
        chosen += map(operator.index, several)
    except TypeError:
        raise DTypeError(f"{option}_argnums takes integers, not {numbers!r}") from None
    if chosen and (parameters := _parameters(function)) is not None:
        kinds, count = {p.kind for p in parameters}, len(positional_names(function))
        for key in chosen:
            if isinstance(key, int):
                known = -count <= key < count or inspect.Parameter.VAR_POSITIONAL in kinds
            else:
                known = (
                    key in [p.name for p in parameters] or inspect.Parameter.VAR_KEYWORD in kinds
                )
            if not known:
                raise ValueError(
                    f"{option}_arg{'nums' if isinstance(key, int) else 'names'} has {key!r}, but "
                    f"the function's parameters are ({', '.join(p.name for p in parameters)})"
                )
    return frozenset(chosen)


def jit(
    fun: Callable[..., Any] | None = None,
    /,
    static_argnums: Numbers | None = (),
    donate_argnums: Numbers | None = (),
    *,
    static_argnames: Names | None = (),
    donate_argnames: Names | None = (),
) -> Any:
    """Compile a function of arrays, so that each call is one native call.

    Arrays and floats among the arguments are run-time values. Integers, bools, strings, other
    objects and whatever `static_argnums` names select a program. Arrays that the function reaches
    in any other way are read at every call, and written back if it changes them. The arrays in
    `donate_argnums` give their memory to the results, and cannot be used afterwards.

        @rb.jit
        def step(x, y):
            loss, grads = rb.value_and_grad(lambda m: F.mse_loss(m(x), y))(model)
            adam.step(grads)
            return loss
    """

    def decorate(function: Callable[..., Any]) -> Jitted:
        if not callable(function):
            raise DTypeError(f"jit takes a function, not a {type(function).__name__}")
        static = _choice(function, "static", static_argnums, static_argnames)
        donated = _choice(function, "donate", donate_argnums, donate_argnames)
        if both := static & donated:
            raise ValueError(f"argument {min(both, key=str)!r} cannot be both static and donated")
        return Jitted(function, static, donated)

    return decorate if fun is None else decorate(fun)
