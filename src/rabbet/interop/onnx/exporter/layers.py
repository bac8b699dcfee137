"""Finding the layers in a graph that ONNX has one operator for.

A pattern is a primitive followed by a pattern for each operand, or a number, or a name that takes
any value. Broadcasts under elementwise operations are passed over. Layers that match nothing are
translated a primitive at a time, with the same result.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rabbet.base import dtypes
from rabbet.base.sizes import Shape, product
from rabbet.graph.nodes import Graph, Node, Primitive
from rabbet.graph.rewriting import made_by
from rabbet.graph.values import Value, Var, scalar
from rabbet.interop.onnx.exporter.operators import images
from rabbet.interop.onnx.exporter.operators.indexing import signed, taken
from rabbet.interop.onnx.exporter.operators.reductions import gemm, reduced
from rabbet.interop.onnx.exporter.operators.table import ANY, SINGLE_OR_HALF, F, number, op
from rabbet.passes.simplify.rules import repeated_number
from rabbet.passes.simplify.views import distinct
from rabbet.primitives import elementwise as ew
from rabbet.primitives import neural, shapes
from rabbet.primitives.attention import attention, repeat_heads, swap_heads
from rabbet.primitives.convolution import conv, conv_input
from rabbet.primitives.indexing import check_index, gather
from rabbet.primitives.matmul import matmul
from rabbet.primitives.normalization import batch_norm, standardize
from rabbet.primitives.pointwise import Elementwise, astype, where, widened
from rabbet.primitives.pooling import max_pool, sum_pool
from rabbet.primitives.reductions import reduce_sum

Params = dict[str, Any]  # those of all the nodes that a pattern has matched


class _Layer(NamedTuple):
    pattern: tuple[Any, ...]
    runs: frozenset[dtypes.DType]
    write: Callable[..., Value | None]


_LAYERS: dict[Primitive, list[_Layer]] = {}


def _layer(*patterns: Any, runs: frozenset[dtypes.DType] = SINGLE_OR_HALF) -> Callable[[F], F]:
    """Enter a function of the parameters and the named values. It gives None to decline."""

    def enter(function: F) -> F:
        for pattern in patterns:
            _LAYERS.setdefault(pattern[0], []).append(_Layer(pattern, runs, function))
        return function

    return enter


def as_layer(node: Node, graph: Graph, new: Mapping[Var, Value]) -> list[Value] | None:
    """The results of a node at which a layer ends. `new` has the values so far translated."""
    for pattern, runs, write in _LAYERS.get(node.primitive, ()):
        found: dict[str, Var] = {}
        params: Params = {}
        result, *unused = node.outputs
        if result.dtype in runs and _matches(result, pattern, graph, found, params):
            value = write(params, **{name: new[var] for name, var in found.items()})
            if value is not None and value.shape == result.shape:
                return [value, *(shapes.full_like(var, 0) for var in unused)]
    return None


def _matches(var: Var, pattern: Any, graph: Graph, found: dict[str, Var], params: Params) -> bool:
    if isinstance(pattern, str):
        return found.setdefault(pattern, var) is var
    if not isinstance(pattern, tuple):
        return bool(repeated_number(var) == pattern)
    node = made_by(var, pattern[0])
    if node is None or len(node.inputs) != len(pattern) - 1:
        return False
    if any(graph.users[other] or other in graph.outputs for other in node.outputs[1:]):
        return False
    params |= node.params
    for operand, inner in zip(node.inputs, pattern[1:]):
        if isinstance(node.primitive, Elementwise):
            operand = distinct(operand)
        # A part that something else needs would be computed twice.
        shared = isinstance(inner, tuple) and len(graph.users[operand]) > 1
        if shared or not _matches(operand, inner, graph, found, params):
            return False
    return True


def _vector(x: Value, shape: Shape, axis: int) -> Value | None:
    """x as a vector, if all that it does in an array of this shape is to run along the axis."""
    along = shapes.resized((1,) * len(shape), axis, shape[axis])
    fits = (1,) * (len(shape) - x.ndim) + x.shape == along
    return shapes.reshaped(x, (shape[axis],)) if fits else None


@_layer((ew.add, (matmul, "a", "b"), "bias"), runs=SINGLE_OR_HALF | {dtypes.float64})
def _linear(_: Params, a: Value, b: Value, bias: Value) -> Value | None:
    fits = a.ndim == 2 and bias.shape == b.shape[1:] and isinstance(b.shape[0], int) and b.shape[0]
    return gemm(a, b, bias) if fits else None


@_layer((shapes.reshape, (matmul, (shapes.reshape, "x"), "w")))
def _stacked_product(_: Params, x: Value, w: Value) -> Value | None:
    if w.ndim != 2 or x.ndim < 3 or x.shape[-1] != w.shape[0] or w.shape[0] == 0:
        return None
    return op("MatMul", x, w, shape=(*x.shape[:-1], w.shape[1]))


@_layer((ew.add, (conv, "x", "w"), "bias"))
def _convolution(params: Params, x: Value, w: Value, bias: Value) -> Value | None:
    return images.convolved(x, w, bias, **params) if bias.shape == w.shape[:1] else None


@_layer((ew.add, (conv_input, "x", "w"), "bias"))
def _transposed_convolution(params: Params, x: Value, w: Value, bias: Value) -> Value | None:
    fits = bias.shape == (w.shape[1] * params["groups"],)
    return images.spread(x, w, bias, **params) if fits else None


@_layer((max_pool, "x"))
def _max_pool(params: Params, x: Value) -> Value:
    return images.window_maxima(x, params["window"])


@_layer((ew.divide, (sum_pool, "x"), "count"))
def _average_pool(params: Params, x: Value, count: Value) -> Value | None:
    window = params["window"]
    return images.window_means(x, window) if repeated_number(count) == window.taps else None


@_layer((ew.divide, (reduce_sum, "x"), "count"), runs=frozenset({dtypes.float32}))
def _mean(params: Params, x: Value, count: Value) -> Value | None:
    axes = params["axes"]
    size = product(x.shape[axis] for axis in axes)
    if size == 0 or repeated_number(count) != size:
        return None
    if axes and axes == tuple(range(1, x.ndim - 1)) and made_by(x, shapes.transpose):
        y = images.on_images("GlobalAveragePool", x, space=(1,) * len(axes), channels=x.shape[-1])
        return shapes.reshaped(y, (x.shape[0], x.shape[-1]))
    return reduced("ReduceMean", x, axes)


_SCALED = (ew.multiply, (standardize, "x"), "weight")


@_layer((ew.add, _SCALED, "bias"), _SCALED, (standardize, "x"))
def _layer_norm(params: Params, x: Value, **affine: Value) -> Value | None:
    first = x.ndim - len(params["axes"])
    shape, eps = x.shape[first:], params["eps"]
    if not params["center"] or params["axes"] != tuple(range(first, x.ndim)) or 0 in shape:
        return None
    if not affine and first == 2 < x.ndim - 1:  # as in a group norm
        ones, zeros = (shapes.full(x.shape[1:2], n, x.dtype) for n in (1, 0))
        return op("InstanceNormalization", x, ones, zeros, epsilon=eps)
    if any(each.shape != shape for each in affine.values()):
        return None
    weights = affine.values() or [shapes.full(shape, 1, x.dtype)]
    return op("LayerNormalization", x, *weights, axis=-len(shape), epsilon=eps)


@_layer((batch_norm, "x", "weight", "bias"))
def _instance_norm(params: Params, x: Value, weight: Value, bias: Value) -> Value | None:
    if x.ndim < 3 or params["axes"] != tuple(range(2, x.ndim)):
        return None
    rows = [distinct(each) for each in (weight, bias)]
    if any(row.shape[0] != 1 for row in rows):
        return None
    vectors = [shapes.broadcast_to(shapes.reshaped(r, r.shape[1:]), x.shape[1:2]) for r in rows]
    return op("InstanceNormalization", x, *vectors, epsilon=params["eps"])


_BY_RUNNING = (
    ew.multiply,
    (ew.subtract, "x", "mean"),
    (ew.divide, 1, (ew.sqrt, (ew.add, "variance", "eps"))),
)


@_layer((ew.add, (ew.multiply, _BY_RUNNING, "weight"), "bias"), _BY_RUNNING)
def _batch_norm(_: Params, x: Value, eps: Value, **given: Value) -> Value | None:
    if x.ndim < 2 or (epsilon := repeated_number(eps)) is None:
        return None
    vectors = {name: _vector(each, x.shape, 1) for name, each in given.items()}
    if any(vector is None for vector in vectors.values()):
        return None
    for name, neutral in (("weight", 1), ("bias", 0)):
        vectors.setdefault(name, shapes.full(x.shape[1:2], neutral, x.dtype))
    operands = [vectors[name] for name in ("weight", "bias", "mean", "variance")]
    return op("BatchNormalization", x, *operands, epsilon=epsilon)


_POSITIVE = (ew.less, 0, "x")


@_layer((where, _POSITIVE, "x", (ew.multiply, "x", "slope")))
def _leaky_relu(_: Params, x: Value, slope: Value) -> Value | None:
    if (alpha := repeated_number(slope)) is not None:
        return op("LeakyRelu", x, alpha=alpha)
    fits = shapes.common_shape("prelu", x.shape, slope.shape) == x.shape
    return op("PRelu", x, slope) if fits else None


@_layer((where, _POSITIVE, "x", (ew.multiply, (ew.expm1, (where, _POSITIVE, 0, "x")), "scale")))
def _elu(_: Params, x: Value, scale: Value) -> Value | None:
    return None if (alpha := repeated_number(scale)) is None else op("Elu", x, alpha=alpha)


_BELOW_TOP = (where, (ew.less_equal, "high", "x"), "top", "x")


@_layer((where, (ew.less_equal, "x", "low"), "bottom", _BELOW_TOP))
def _clip(_: Params, x: Value, **ends: Value) -> Value | None:
    low, bottom, high, top = (repeated_number(ends[k]) for k in ("low", "bottom", "high", "top"))
    if low is None or high is None or not low == bottom <= high == top:
        return None
    return op("Clip", x, scalar(low, x.dtype), scalar(high, x.dtype))


@_layer((ew.minimum, (ew.maximum, "x", "low"), "high"))
def _held_between(params: Params, x: Value, low: Value, high: Value) -> Value | None:
    return _clip(params, x, low=low, bottom=low, high=high, top=high)


@_layer((gather, "table", (check_index, "index")), runs=ANY)
def _embedding(params: Params, table: Value, index: Value) -> Value | None:
    """Gather makes the check itself, but always counts a negative index from the end."""
    (axis,), index = params["axes"], signed(index)
    if params["size"] != table.shape[axis]:
        return None
    if not params["wrap"]:
        index = where(index < 0, number(params["size"]), index)
    return taken(table, index, axis)


@_layer((attention, "q", "k", "v"), (attention, "q", "k", "v", "mask"), runs=dtypes.FLOAT)
def _attention(params: Params, q: Value, k: Value, v: Value, mask: Value | None = None) -> Value:
    """Around Softmax, which runtimes know. It makes NaN of a query that sees no key."""
    queries, keys, values = (repeat_heads(swap_heads(widened(x)), q.shape[-2]) for x in (q, k, v))
    scores = matmul(queries * params["scale"], shapes.matrix_transpose(keys))
    last, seen = scores.ndim - 1, shapes.full(scores.shape, True, dtypes.bool_)
    if params["causal"]:
        seen = shapes.positions(scores.shape, last) <= shapes.positions(scores.shape, last - 1)
    if mask is not None and mask.dtype == dtypes.bool_:
        seen = seen & mask if params["causal"] else mask
    elif mask is not None:
        scores = scores + astype(mask, scores.dtype)
    weights = neural.softmax(where(seen, scores, -math.inf), axis=last)
    if mask is not None:
        seen = distinct(seen if mask.dtype == dtypes.bool_ else seen & ~(mask <= -math.inf))
        sees_any = shapes.reshaped(reduce_sum(seen, axes=(last,)), (*seen.shape[:-1], 1))
        return astype(swap_heads(where(sees_any, matmul(weights, values), 0)), q.dtype)
    return astype(swap_heads(matmul(weights, values)), q.dtype)
