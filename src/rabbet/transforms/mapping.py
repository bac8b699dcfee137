"""`vmap`: a function of one row, applied to many at once."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rabbet.arrays.bindings import assign, take_bindings
from rabbet.arrays.convert import as_value
from rabbet.arrays.core import Array, wrap
from rabbet.arrays.handle import Handle, peek, read
from rabbet.arrays.random import RandomState, split_rows
from rabbet.arrays.stateful import is_buffer
from rabbet.arrays.tracing import Traced, trace_call
from rabbet.base import trees
from rabbet.base.arguments import as_axis, as_size
from rabbet.base.errors import DTypeError, ShapeError, TraceError
from rabbet.base.replicas import Replica
from rabbet.base.sizes import Dim
from rabbet.graph.builder import thread, warn
from rabbet.graph.values import Type, Value
from rabbet.primitives.agreement import agreeing
from rabbet.primitives.batching import Flagged, replay_batched
from rabbet.primitives.shapes import move_axis, with_batch
from rabbet.transforms.carries import is_handle
from rabbet.transforms.leaves import (
    check_callable,
    flatten,
    fresh,
    is_module,
    is_numeric,
    named_like,
    spread,
)


def _is_axis(thing: Any) -> bool:
    return thing is None or trees.flatten(thing)[1] == trees.LEAF


class _Rows:
    """A call's arguments, with the mapped axis of each mapped leaf moved to the front."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], in_axes: Any) -> None:
        if isinstance(in_axes, tuple | list) and len(in_axes) != len(args):
            raise ShapeError(
                f"vmap: in_axes has {len(in_axes)} entries, but the call has {len(args)} "
                "positional arguments"
            )
        axes = list(in_axes) if isinstance(in_axes, tuple | list) else [in_axes] * len(args)
        self._arguments: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        self._count = len(args)
        self._mapped: dict[Any, tuple[list[Any], trees.Structure, list[int]]] = {}
        self.values: dict[str, Value] = {}  # by path
        for (key, tree), axis in zip(self._arguments.items(), axes + [0] * len(kwargs)):
            if axis is not None:
                self._add(key, tree, axis)

    def _add(self, key: Any, tree: Any, axes: Any) -> None:
        leaves, structure = trees.flatten(tree)
        each = spread(structure, axes, _is_axis, f"vmap: in_axes for argument {key}")
        places = []
        for index, path in enumerate(structure.paths(f"argument {key}")):
            if each[index] is not None:
                places.append(index)
                self.values[path] = _rows_first(path, leaves[index], each[index])
        if places:
            self._mapped[key] = leaves, structure, places

    def size(self, axis_size: Any) -> Dim:
        rows = agreeing("vmap", *[(value, 0) for value in self.values.values()])
        self.values = dict(zip(self.values, rows))
        sizes = {path: value.shape[0] for path, value in self.values.items()}
        if axis_size is not None:
            sizes["axis_size"] = as_size(axis_size, "axis_size")
        if not sizes:
            raise ShapeError(
                "vmap: no argument is mapped. Give in_axes an axis, or pass axis_size."
            )
        first_paths = {size: path for path, size in reversed(sizes.items())}
        if len(first_paths) > 1:
            shown = " and ".join(f"{size} for {path}" for size, path in first_paths.items())
            raise ShapeError(f"vmap: the mapped axes must have one size, but it is {shown}")
        return next(iter(first_paths))

    def call(self, fun: Callable[..., Any], rows: Sequence[Value]) -> Any:
        arguments, remaining = dict(self._arguments), iter(rows)
        for key, (leaves, structure, places) in self._mapped.items():
            leaves = list(leaves)
            for index in places:
                leaves[index] = row = wrap(next(remaining))
                row._is_slice = True  # as it would be in a Python loop
            arguments[key] = Replica(arguments[key], structure, leaves, ties=False).tree
        # A mapped Module is a copy, in which a write would be lost.
        modules = list(filter(is_module, flatten([arguments[key] for key in self._mapped])[0]))
        before, attributes = _state_of(modules), _attributes_of(modules)
        args = [arguments.pop(index) for index in range(self._count)]
        result = fun(*args, **arguments)
        if _state_of(modules) != before:
            raise TraceError(
                "vmap: the function changes a Module that is mapped over. Return the new values, "
                "and for batch norm call .eval() first."
            )
        if _attributes_of(modules) != attributes:
            warn(
                "vmap: the function assigns an attribute of a Module that is mapped over, and "
                "that change is lost. Return the value."
            )
        return result


def _state_of(modules: list[Any]) -> list[Value]:
    return list(map(peek, trees.leaves(modules)))


def _attributes_of(modules: list[Any]) -> list[Any]:
    held = [item for top in modules for each in top.modules() for item in vars(each).items()]
    return [(name, peek(x) if type(x) is Array else id(x)) for name, x in held]


def _rows_first(path: str, leaf: Any, axis: Any) -> Value:
    remedy = "Give it None in in_axes to share it among the rows."
    if not is_numeric(leaf):
        raise DTypeError(f"vmap: {path} is a {type(leaf).__name__}, which has no rows. {remedy}")
    value = as_value(leaf)
    if not value.ndim:
        raise ShapeError(f"vmap: {path} is a scalar, which has no rows. {remedy}")
    return move_axis(value, as_axis(axis, value.ndim, f"vmap: for {path}, the axis"), 0)


def _refuse_seen_draws() -> None:
    """Python may look at what all rows share, but a generator's state is not shared."""
    trace = thread.trace
    assert trace is not None
    if any(trace.captures[key][1] in trace.assumed for key in trace.writes):
        raise TraceError(
            "Python uses the value of a random draw or of a changed array inside vmap, where each "
            "row has its own. Choose with rb.where or rb.cond."
        )


def _refuse_shared_attributes() -> None:
    """A row may leave a result in an attribute, but may not take up what the row before left."""
    trace = thread.trace
    assert trace is not None
    bindings = take_bindings(trace)
    for binding in bindings:
        key = id(binding.owner), binding.name
        if key in trace.looked_up or is_buffer(binding.owner, binding.name):
            raise TraceError(
                f"vmap: the function writes to {type(binding.owner).__name__}.{binding.name}, "
                "which is state that all rows share. Return the rows' values and combine them "
                "afterwards."
            )
        trace.bindings[key] = binding


def _keep_last_row(traced: Traced, size: Dim, outputs: Iterator[Flagged]) -> None:
    """Leave in the attributes what a Python loop over the rows would leave."""
    if size != 0:
        for handle, (value, batched) in zip(traced.kept, outputs):
            handle._value = read(wrap(value)[-1] if batched else fresh(value))
        assign(traced.bindings)


def _captured(traced: Traced, size: Dim) -> list[Flagged]:
    """The graph's trailing operands. Each row gets its own state of the generators it draws on."""
    for handle in traced.written:
        if not isinstance(handle, RandomState):
            raise TraceError(
                f"vmap: the function writes to a {peek(handle).type} array from outside, which "
                "all rows share. Return the rows' values and combine them afterwards. For batch "
                "norm, call .eval() first, or leave the layer outside vmap."
            )
    drawn = set(map(id, traced.written))
    return [
        (split_rows(thing, size), True)
        if isinstance(thing, RandomState) and id(thing) in drawn
        else (read(thing) if isinstance(thing, Handle) else thing, False)
        for thing in traced.captured
    ]


def _result(path: str, size: Dim, output: Flagged, axis: Any) -> Value:
    value, batched = output
    if axis is not None:
        (value,) = with_batch(size, [value], [batched])
        return move_axis(value, 0, as_axis(axis, value.ndim, f"vmap: for {path}, out_axes"))
    if batched:
        raise ShapeError(f"vmap: out_axes is None for {path}, but it differs between rows")
    return value


def vmap(
    fun: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0, *, axis_size: Any = None
) -> Callable[..., Any]:
    """A function that applies `fun` to each row of its arguments and stacks the results.

    `in_axes` gives the mapped axis, or None for a value that the rows share: one for all the
    positional arguments, or one per argument, which may be a tree like it. Keyword arguments are
    mapped over axis 0. `out_axes` says likewise where the rows go in the results. `axis_size` is
    the number of rows, where no argument tells it. Each row gets its own random draws; any other
    write to an array from outside raises. An attribute that the rows assign keeps the last row's.

    >>> rb.vmap(rb.vecdot, in_axes=(0, None))(rb.ones((5, 3)), rb.ones(3)).shape
    (5,)
    """
    check_callable("vmap", fun)

    def mapped(*args: Any, **kwargs: Any) -> Any:
        rows = _Rows(args, kwargs, in_axes)
        size, found = rows.size(axis_size), []

        def body(*inputs: Value) -> list[Value]:
            found.append(trees.flatten(rows.call(fun, inputs), None, is_handle))
            _refuse_seen_draws()
            _refuse_shared_attributes()
            return [as_value(leaf) for leaf in found[0][0] if is_numeric(leaf)]

        types = [Type(value.dtype, value.shape[1:]) for value in rows.values.values()]
        traced = trace_call("vmap", body, types)
        leaves, structure = found[0]
        kind = trees.plain(structure.kind)
        same = kind in (tuple, list) and type(out_axes) in (tuple, list)
        given = kind(out_axes) if same else out_axes
        axes = spread(structure, given, _is_axis, "vmap: out_axes")
        operands = [(value, True) for value in rows.values.values()] + _captured(traced, size)
        values, flags = [value for value, _ in operands], [flag for _, flag in operands]
        graph = traced.graph.pruned(traced.graph.outputs[: -len(traced.written) or None])
        outputs = iter(replay_batched(graph, size, values, flags))
        results = [
            fresh(_result(path, size, next(outputs), axis)) if is_numeric(leaf) else leaf
            for leaf, axis, path in zip(leaves, axes, structure.paths("the result"))
        ]
        _keep_last_row(traced, size, outputs)
        return trees.unflatten(structure, results)

    return named_like(fun, mapped)
