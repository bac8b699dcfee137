"""The one fast path of eager calls, which is generated from the references.

On small arrays nearly all the cost of a call is in working out, from dtypes, shapes and settings,
which steps to take. So a function marked `@fast` looks up its kind of call. One that keeps coming
is traced once, and from then on runs as a recipe (`primitives/recipes.py`). Every other call goes
the long way, through the function itself, as does all work under a trace or a tape or on a device.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Sequence
from types import CodeType, FunctionType
from typing import Any, NoReturn, TypeVar, cast

import numpy as np
from numpy import ndarray

from rabbet.arrays.handle import Handle, read
from rabbet.base import dtypes, upward
from rabbet.base.errors import TraceError
from rabbet.base.memory import dense_copy
from rabbet.base.settings import config
from rabbet.base.sizes import Shape, named
from rabbet.graph.builder import Trace, level, thread
from rabbet.graph.nodes import Graph
from rabbet.graph.values import Const, Type, Value
from rabbet.primitives import recipes, shapes

Function = TypeVar("Function", bound=Callable[..., Any])
Run = Callable[..., Handle]
Kind = tuple[object, object]

PATIENCE = 8  # calls that go the long way first, which together cost about what a recipe does
MOST_KINDS = 8192
REFUSALS = (IndexError, TypeError, ValueError, OverflowError, MemoryError)  # NumPy's
_MOST_ITEMS = 2048  # of a list or tuple in a key
# Equal values of these types mean the same, unlike 0.0 and -0.0.
_EXACT = frozenset({int, bool, str, type(None), type, *map(type, dtypes.ALL)})
_OTHER: Kind = (object, None)  # the kind, and the data, of any argument that no recipe takes
# For each kind of call, how often it has come; and then its recipe, or None if it can have none.
_kinds: dict[Hashable, int | Run | None] = {}
config._listeners.append(_kinds.clear)

# What stands in a marked function's place has that function's own parameters, and for each of them
# the commonest cases of `_kind` in line: a loop over *args would cost as much as a NumPy call.
_DISPATCH = """\
def dispatch({parameters}):
 if (_quietly := _thread.unwatched) is None{unless}: return _long_way({arguments})
{tests}
 _run = _find(_key := (_path, {key}), 0)
 if type(_run) is _FunctionType:
  try: return _run(_quietly, {data})
  except Exception as _error: _blame(_error, _path.call, {names})
 if _run is None: return _otherwise({arguments})
 return _path.missed(_key, _run, ({names},), ({data},))
def call({names}): return _long_way({arguments})"""
_IF_DEFAULT = "{name} is _default{n}: {kind} = None, None; _d{n} = {name}"
_IF_ARRAY = (
    "isinstance({name}, _Handle) and type(_v := {name}._value) is _Const and not _v.weak"
    " and type(_d{n} := _v.data) is _ndarray: {kind} = _d{n}.dtype, _d{n}.{extent}"
)
_IF_NUMBER = "type({name}) is float or type({name}) is int and 0 <= {name} < 128:"
_IF_NUMBER += " {kind} = type(_d{n} := {name}), None"
_IF_EXACT = "type({name}) in _EXACT: {kind} = type({name}), (_d{n} := {name})"
_IF_INTS = "type({name}) is tuple and len({name}) < 9 and _only_ints(map(type, {name})):"
_IF_INTS += " {kind} = tuple, (_d{n} := {name})"
_ELSE = "True: ({kind}), _d{n} = _kind({name}, {any_size}, {is_operand})"
# `wrap(Const(result))`, without the calls.
_ENDING = """\
 value = new(Const); value.data = {result}; value.weak = False; value.checked = None
 made = new(Array); made._value = value{marks}
 return made"""


def fast(
    *,
    any_size: bool = False,
    operands: Collection[str] = (),
    compiled: bool = False,
    unless: Callable[[], object] | None = None,
) -> Callable[[Function], Function]:
    """Mark a function whose steps depend on its arguments alone, and not on arrays' contents.

    any_size: one recipe serves all shapes of a rank. The function must trace with named sizes,
        and NumPy must refuse whatever sizes it refuses. Where no such recipe can be written, each
        shape gets its own.
    operands: the parameters where a Python number or a NumPy array is data, and not a setting.
    compiled: it is heavy work, and runs as one program from its first call on.
    unless: says when a call must go the long way.
    """

    def decorate(long_way: Function) -> Function:
        path = _Path(long_way, any_size, operands, compiled, unless)
        return cast(Function, functools.update_wrapper(path.function, long_way))

    return decorate


def blame(error: Exception, long_way: Callable[..., object], *arguments: object) -> NoReturn:
    """After NumPy has raised: the long way words the user's mistake, or else the fault is ours."""
    try:
        long_way(*arguments)
    except Exception as worded:
        raise worded from None
    raise error


@functools.lru_cache(1024)
def _code(text: str) -> CodeType:
    return compile(text, f"{__file__}<generated>", "exec")


def _dense(data: ndarray) -> ndarray:
    return data if data.flags.c_contiguous and data.flags.aligned else dense_copy(data, data.dtype)


def _kind(argument: Any, any_size: bool, is_operand: bool = False) -> tuple[Kind, object]:
    """All that a recipe may assume of an argument, and the data that it is given."""
    type_ = type(argument)
    if type_ is list or type_ is tuple:
        if len(argument) > _MOST_ITEMS:
            return _OTHER, _OTHER
        kinds: list[object] = [Handle]  # which tells these from a tuple's own integers
        items = []
        for item in argument:
            value = getattr(item, "_value", None)
            if type(value) is Const and type(item := value.data) is ndarray and not value.weak:
                kinds += item.dtype, item.ndim if any_size else item.shape
            elif (setting := _setting(item)) is _OTHER:
                return _OTHER, _OTHER
            else:
                kinds += setting
            items.append(item)
        return (type_, tuple(kinds)), items
    if type(value := getattr(argument, "_value", None)) is Const:
        data = value.data
        if type(data) is not ndarray or value.weak:
            return _OTHER, _OTHER
        return (data.dtype, data.ndim if any_size else data.shape), data
    if is_operand and type_ in (int, float):
        # These tell which integer dtypes it fits in.
        bits = (argument < 0, max(argument, ~argument).bit_length()) if type_ is int else None
        return (type_, bits), argument
    if is_operand and (type_ is ndarray or isinstance(argument, np.generic)):
        data = np.asarray(argument)
        kind = (ndarray, data.dtype), data.ndim if any_size else data.shape
        return (kind, data) if data.dtype in dtypes.ALL else (_OTHER, _OTHER)
    setting = _setting(argument)
    return setting, _OTHER if setting is _OTHER else argument


def _setting(argument: Any, depth: int = 2) -> Kind:
    """Numbers and names, or a few of them such as a window's size or pairs of widths."""
    type_ = type(argument)
    if type_ in _EXACT or isinstance(argument, np.integer) or (type_ is float and argument > 0):
        return type_, argument
    if type_ is float or type_ is complex:
        return type_, repr(argument)
    if type_ in (tuple, list, dict) and depth and len(argument) <= 8:
        items = argument.items() if type_ is dict else argument
        kinds = tuple([_setting(item, depth - 1) for item in items])
        return _OTHER if _OTHER in kinds else (type_, kinds)
    return _OTHER


class _Path:
    """The fast path of one function."""

    call: Callable[..., Any]  # the long way, given one argument for each parameter

    def __init__(
        self,
        long_way: Callable[..., object],
        any_size: bool,
        operands: Collection[str],
        compiled: bool,
        unless: Callable[[], object] | None,
    ) -> None:
        self.long_way, self.any_size, self.operands = long_way, any_size, operands
        self.compiled, self.unless = compiled, unless
        # Its code is written at its first call. Hundreds of them would slow `import rabbet`.
        self.scope: dict[str, Any] = {"__name__": __name__, "__file__": __file__, "_path": self}
        exec(_code("def first(*a, **k): return _path.install()(*a, **k)"), self.scope)
        self.function: FunctionType = self.scope["first"]

    def install(self) -> FunctionType:
        signature = inspect.signature(self.long_way)
        parameters = list(signature.parameters.values())
        self.is_operand = [p.name in self.operands for p in parameters]
        tests, key, arguments = [], [], []
        for n, (p, is_operand) in enumerate(zip(parameters, self.is_operand)):
            cases = [_IF_ARRAY, *([_IF_NUMBER] if is_operand else [_IF_EXACT, _IF_INTS]), _ELSE]
            if p.kind is p.VAR_POSITIONAL:
                del cases[:2]
            if p.default is not p.empty:
                cases.insert(0, _IF_DEFAULT)
                self.scope[f"_default{n}"] = p.default
            key.append(f"_k{n}, _s{n}" if p.default is p.empty else f"_k{n}")
            tests.append(
                (" if " + "\n elif ".join(cases)).format(
                    name=p.name,
                    n=n,
                    kind=key[-1],
                    extent="ndim" if self.any_size else "shape",
                    any_size=self.any_size,
                    is_operand=is_operand,
                )
            )
            stars: dict[object, str] = {
                p.VAR_POSITIONAL: "*",
                p.VAR_KEYWORD: "**",
                p.KEYWORD_ONLY: f"{p.name}=",
            }
            arguments.append(stars.get(p.kind, "") + p.name)
        bare = [p.replace(default=p.empty, annotation=p.empty) for p in parameters]
        text = _DISPATCH.format(
            parameters=str(inspect.Signature(bare))[1:-1],
            unless=" or _unless()" if self.unless else "",
            tests="\n".join(tests),
            key=", ".join(key),
            arguments=", ".join(arguments),
            names=", ".join(signature.parameters),
            data=", ".join(f"_d{n}" for n in range(len(parameters))),
        )
        by_shape = fast(operands=self.operands) if self.any_size else None
        scope = self.scope
        scope |= {"_long_way": self.long_way, "_unless": self.unless, "_thread": thread}
        scope |= {"_otherwise": by_shape(self.long_way) if by_shape else self.long_way}
        scope |= {"_find": _kinds.get, "_kind": _kind, "_blame": blame, "_EXACT": _EXACT}
        scope |= {"_Const": Const, "_ndarray": ndarray, "_FunctionType": FunctionType}
        scope |= {"_Handle": Handle, "_only_ints": frozenset({int}).issuperset}
        exec(_code(text), scope)
        self.call, function = scope["call"], self.function
        function.__defaults__ = self.long_way.__defaults__
        function.__kwdefaults__ = self.long_way.__kwdefaults__
        function.__code__ = scope["dispatch"].__code__
        return function

    def missed(self, key: Hashable, count: int, given: Sequence[Any], data: Sequence[Any]) -> Any:
        if len(_kinds) >= MOST_KINDS:
            _kinds.clear()
        # A number such as a smoothing may change at every step, and is not worth a compilation.
        fixed = self.compiled and not any(type(x) is float and x for x in given)
        if fixed and config.backend != "interpreter":
            return self._run_program(key, given, data)
        result = self.call(*given)  # first, so that only a valid call is traced
        _kinds[key] = count + 1 if count < PATIENCE else _Call(self, given, data).recipe()
        return result

    def _run_program(self, key: Hashable, given: Sequence[Any], data: Sequence[Any]) -> Any:
        """All the shapes of one pattern share a program, in which their sizes are names."""
        call = _Call(self, given, data, compiled=True)
        kinds = [(x.dtype, x.ndim) if type(x) is ndarray else _setting(x) for x in data]
        run = (
            _kinds.get(pattern := (self, tuple(kinds), tuple(call.shapes)), 0)
            if call.takes_all
            else None
        )
        if isinstance(run, int):
            self.call(*given)
            run = _kinds[pattern] = call.recipe()
        _kinds[key] = run
        return self.call(*given) if run is None else run(thread.quietly, *data)


class _Call:
    """A call whose arrays and numbers are to be the inputs of a graph."""

    def __init__(
        self, path: _Path, given: Sequence[Any], data: Sequence[Any], compiled: bool = False
    ) -> None:
        self.path, self.given, self.compiled = path, given, compiled
        self.takes_all = True
        # By the place of the argument, and within it for a list: each input's data.
        self.inputs: dict[tuple[int, int | None], Any] = {}
        for n, (x, is_operand) in enumerate(zip(given, path.is_operand)):
            if data[n] is _OTHER or (compiled and type(data[n]) is list):
                self.takes_all = False
            elif type(x) in (list, tuple):
                places = [i for i, item in enumerate(x) if isinstance(item, Handle)]
                self.inputs |= {(n, i): data[n][i] for i in places}
            elif type(data[n]) is ndarray or (is_operand and type(x) in (int, float)):
                self.inputs[n, None] = data[n]
        self.sizes: dict[str, str] = {}  # where a recipe finds the value of each name
        self.sources = [f"d{n}" if i is None else f"d{n}[{i}]" for n, i in self.inputs]
        self.shapes = self._shapes([getattr(x, "shape", ()) for x in self.inputs.values()])

    def _shapes(self, given: list[tuple[int, ...]]) -> list[Shape]:
        """A lone array has a name for each axis. Those of several must be seen to fit together."""
        if not self.compiled and not self.path.any_size:
            return list(given)
        lone = sum(map(bool, given)) == 1
        if not lone and not self.compiled:
            return [(named("n0"),) * len(shape) for shape in given]  # which no recipe may use
        places: dict[int, int] = {}

        def size_for(source: str, axis: int, size: int) -> Any:
            if self.compiled and size < 2:
                return size
            name = f"n{axis if lone else places.setdefault(size, len(places))}"
            self.sizes.setdefault(name, f"{source}.shape[{axis}]")
            return named(name)

        return [
            tuple([size_for(source, *each) for each in enumerate(shape)])
            for source, shape in zip(self.sources, given)
        ]

    def recipe(self) -> Run | None:
        data = list(self.inputs.values())
        held = [dtypes.int64, *[x.dtype for x in data if type(x) is ndarray]]
        limits = [np.iinfo(dtype) for dtype in held if dtype in dtypes.INTEGER]
        numbers = [x for x in data if type(x) is int]
        if not self.takes_all or not all(i.min <= x <= i.max for x in numbers for i in limits):
            return None
        types = [
            Type(x.dtype, shape)
            if type(x) is ndarray
            else Type(dtypes.OF_PYTHON[type(x)], (), True)
            for x, shape in zip(data, self.shapes)
        ]
        try:
            graph = self._traced(types)
            lines, result, scope = (self._program if self.compiled else self._steps)(graph)
        except TraceError:
            return None  # It looks at its data, or has declined.
        is_slice = getattr(self.result, "_is_slice", None)
        marks = "" if is_slice is None else f"; made._is_slice = {is_slice}"
        text = [f"def run(quietly, {', '.join(f'd{n}' for n in range(len(self.given)))}):"]
        text += [*[f" {line}" for line in lines], _ENDING.format(result=result, marks=marks)]
        scope |= {"__name__": __name__, "__file__": __file__}
        scope |= {"new": object.__new__, "Const": Const, "Array": type(self.result)}
        exec(_code("\n".join(text)), scope)
        return cast(Run, scope.pop("run"))

    def _traced(self, types: list[Type]) -> Graph:
        trace = Trace(recipes.KIND)
        inputs = tuple(map(trace.input, types))
        with level(trace):
            result = trace.lift(self._body(inputs))
        graph = Graph(inputs, tuple(trace.nodes), (result,)).pruned()
        if trace.captures or trace.bindings or trace.device != "cpu" or graph.ordered:
            recipes.decline()
        return graph

    def _body(self, inputs: Sequence[Value]) -> Value:
        given: list[Any] = [list(x) if type(x) in (list, tuple) else x for x in self.given]
        arrays = []
        for (n, i), value in zip(self.inputs, inputs):
            holder, place = (given, n) if i is None else (given[n], i)
            if isinstance(holder[place], Handle):
                holder[place] = holder[place]._holding(value)
                arrays.append((holder[place], value))
            else:
                holder[place] = value if value.type.weak else shapes.copy(value)  # as `as_value`
        given = [tuple(x) if type(old) is tuple else x for x, old in zip(given, self.given)]
        self.result = result = self.path.call(*given)
        writes = any(read(x) is not value or x is result for x, value in arrays)
        if writes or not isinstance(result, Handle) or read(result).type.weak:
            recipes.decline()
        return read(result)

    def _steps(self, graph: Graph) -> tuple[list[str], str, dict[str, object]]:
        recipe = recipes.Recipe(graph, self.sources, self.sizes)
        return recipe.lines, recipe.result, recipe.scope

    def _program(self, graph: Graph) -> tuple[list[str], str, dict[str, object]]:
        if any(var.type.weak for var in graph.inputs):
            recipes.decline()
        shared = upward.executor.program_for(graph, self.path.long_way.__name__)
        arrays = "".join(f"{x} if {x}.flags.carray else dense({x}), " for x in self.sources)
        sizes = "".join(f"{self.sizes[name]}, " for name in shared.program.size_names)
        scope = {"shared": shared, "launch": shared.program.run, "dense": _dense}
        return [f"[result] = launch(({arrays}), ({sizes}))"], "result", scope
