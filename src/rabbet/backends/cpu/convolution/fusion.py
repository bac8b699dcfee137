"""The pass that turns convolutions, and the work around them, into what the CPU has kernels for."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from rabbet.backends.cpu.convolution.fused import fused_conv, fused_conv_input, fused_conv_weight
from rabbet.backends.cpu.convolution.geometry import FEW_CHANNELS, compact
from rabbet.backends.cpu.convolution.padding import fold_padding
from rabbet.base import dtypes
from rabbet.base.settings import config
from rabbet.base.sizes import Shape, product
from rabbet.graph.nodes import Graph, Node, Primitive
from rabbet.graph.rewriting import Rule, made_by, rewrite
from rabbet.graph.values import Value
from rabbet.passes.simplify.rules import repeated_number, simplify
from rabbet.passes.simplify.views import distinct
from rabbet.primitives import elementwise as ew
from rabbet.primitives import shapes
from rabbet.primitives.convolution import conv, conv_input, conv_weight
from rabbet.primitives.matmul import matmul
from rabbet.primitives.pointwise import astype, where
from rabbet.primitives.pooling import max_pool, unpool
from rabbet.primitives.reductions import reduce_sum
from rabbet.primitives.shapes import matrix_transpose, move_axis, reshaped
from rabbet.primitives.windows import Window

_CONVOLUTIONS = (conv, conv_input, conv_weight)
_MOST_POOLED = 9  # taps


def fuse_convolutions(graph: Graph) -> Graph:
    if not any(node.primitive in (*_CONVOLUTIONS, unpool) for node in graph.walk()):
        return graph
    return _fused(simplify(_prepared(graph)))


def _prepared(graph: Graph) -> Graph:
    visit = partial(fold_padding, graph)
    return rewrite(graph, visit, lambda each: _RULES.get(each, ()), merge=True, bodies=_prepared)


def _plainer(primitive: Primitive, a: Value, b: Value, **params: Any) -> Value | None:
    """Convolutions that are empty, of half types, or better done as something else."""
    result = primitive.infer(a.type, b.type, **params)
    window, groups = params["window"], params["groups"]
    if 0 in a.shape + b.shape:
        return shapes.full(result.shape, 0, result.dtype)
    if a.dtype in dtypes.HALF:
        wide = [astype(x, dtypes.float32) for x in (a, b)]
        return astype(primitive(*wide, **params), a.dtype)
    outputs, inputs = (result if primitive is conv_weight else b).shape[:2]
    pointwise = window.taps == 1 and not any(window.before + window.after)
    if pointwise and groups == 1 and _planes(a) is None:
        if max(window.stride) > 1:
            return _subsampled(primitive, a, b, result.shape, window)
        rows = _matrix(a)
        if primitive is conv_weight:
            return reshaped(matmul(matrix_transpose(_matrix(b)), rows), result.shape)
        weights = reshaped(b, (outputs, inputs))
        y = matmul(rows, matrix_transpose(weights) if primitive is conv else weights)
        return reshaped(y, result.shape)
    if inputs == 1 and groups not in (1, outputs) and outputs // groups in range(FEW_CHANNELS):
        # With each channel repeated for its few filters, it is depthwise.
        params, copies = params | {"groups": outputs}, (groups, outputs // groups)
        if primitive is conv_input:
            x = reshaped(conv_input(a, b, **params), (*result.shape[:-1], *copies))
            return reduce_sum(x, axes=(a.ndim,))
        x = shapes.unreduced(a, (a.ndim,), (*a.shape[:-1], *copies))
        return primitive(reshaped(x, (*a.shape[:-1], outputs)), b, **params)
    return None


def _subsampled(primitive: Primitive, a: Value, b: Value, shape: Shape, window: Window) -> Value:
    """A window of one tap with a stride, as one without over the pixels that it reads."""
    params = {"window": Window.tiling(window.size), "groups": 1}
    pixels = {"starts": (0,) * a.ndim, "steps": (1, *window.stride, 1)}
    if primitive is conv_input:
        read = conv_input(a, b, **params, space=a.shape[1:-1])
        return shapes.update_slice(shapes.full(shape, 0, a.dtype), read, **pixels)
    kept = a.shape[0], *window.result(a.shape[1:-1]), a.shape[-1]
    return primitive(shapes.slice_(a, **pixels, shape=kept), b, **params)


def _matrix(images: Value) -> Value:
    return reshaped(images, (product(images.shape[:-1]), images.shape[-1]))


def _maxima_behind(x: Value) -> Any:
    """The max_pool of which `x` is the gradient."""
    node = made_by(x, unpool)
    pooling = node and len(node.inputs) == 2 and made_by(node.inputs[1], max_pool)
    return pooling if pooling and pooling.params["window"] == node.params["window"] else None


def _mask_first(_: Primitive, condition: Value, zeros: Value, g: Any) -> Value | None:
    """Only maxima have a gradient, so relu's mask can be found from them, and applied to them."""
    test, pooling = made_by(condition, ew.less_equal), _maxima_behind(g)
    if not (test and pooling and test.inputs[0] is pooling.inputs[0]):
        return None
    if not repeated_number(test.inputs[1]) == repeated_number(zeros) == 0:
        return None
    pooled, choice = g.node.inputs
    return unpool(where(pooling.outputs[0] <= 0, 0, pooled), choice, **g.node.params)


def _sum_first(_: Primitive, g: Any, axes: tuple[int, ...]) -> Value | None:
    """Each pooled value lands on one pixel, so a bias's gradient is the sum of those."""
    pooling = _maxima_behind(g)
    if pooling and axes == tuple(range(g.ndim - 1)) and max(g.node.params["window"].dilation) == 1:
        return reduce_sum(g.node.inputs[0], axes=axes)
    return None


_RULES: dict[Primitive, Sequence[Rule]] = dict.fromkeys(_CONVOLUTIONS, (_plainer,))
_RULES |= {where: [_mask_first], reduce_sum: [_sum_first]}


def _tiles(window: Window) -> tuple[int, ...] | None:
    """The shape of a pooling that a convolution's kernels can do."""
    fits = window == Window.tiling(window.size) and window.taps <= _MOST_POOLED
    return window.size if fits else None


def _planes(x: Value) -> Value | None:
    """What `x` is a channels-last view of."""
    node = made_by(x, shapes.transpose)
    return node.inputs[0] if node and node.params["axes"] == (0, *range(2, x.ndim), 1) else None


def _source(x: Value, window: Window, few: bool) -> tuple[Value, bool]:
    """Images, and whether they are planar. Only `few` channels are worth losing lattices for."""
    if few and x.shape[-1] == 1:
        return move_axis(x, x.ndim - 1, 1), True
    planes = _planes(x) if few or window.dilation[-1] == 1 else None
    return (x, False) if planes is None else (planes, True)


def _results(g: Value, window: Window) -> tuple[Sequence[Value], dict[str, Any]]:
    """The operands and parameters through which a gradient of results is read."""
    node = made_by(g, unpool)
    pool = _tiles(node.params["window"]) if node and len(node.inputs) == 2 else None
    g, planar = _source(g, window, False)
    return node.inputs if pool else [g], {"planar_results": planar, "pool": pool}


def _fused(graph: Graph) -> Graph:
    outputs, fuses = set(graph.outputs), "fuse" not in config.disabled_passes

    def visit(node: Node, operands: tuple[Any, ...]) -> Any:
        if node.primitive in _CONVOLUTIONS:
            return _started(node, *operands)
        for old, new in zip(node.inputs, operands):
            open_ = fuses and (made_by(new, fused_conv) or made_by(new, fused_conv_input))
            alone = len(graph.users[old]) == 1 and old not in outputs
            if open_ and alone and (found := _extended(new, node, operands)):
                return found
        return None

    return rewrite(graph, visit, merge=True, bodies=_fused)


def _started(node: Node, a: Value, b: Value) -> Sequence[Value] | None:
    w, params = node.outputs[0] if node.primitive is conv_weight else b, node.params
    if not all(isinstance(size, int) for size in (*w.shape, params["groups"])):
        return None
    window = params["window"]
    if node.primitive is conv_input:
        (g, *choice), reading = _results(a, window)
        return fused_conv_input.bind(g, b, *choice, **params, planar_images=False, **reading)
    x, planar = _source(a, window, compact(a.shape[-1], window))
    if node.primitive is conv:
        plain = {"planar_results": False, "pool": None, "relu": False}
        return fused_conv.bind(x, b, **params, planar_images=planar, **plain)
    results, reading = _results(b, window)
    return fused_conv_weight.bind(x, *results, **params, planar_images=planar, **reading)


def _extended(y: Any, user: Node, operands: Sequence[Value]) -> Sequence[Value] | None:
    """The convolution behind `y`, with its one user's work."""
    primitive, params, inputs = y.node.primitive, y.node.params, y.node.inputs
    forward, dilation = primitive is fused_conv, params["window"].dilation
    planar = "planar_results" if forward else "planar_images"
    if params[planar] or (forward and params["pool"]):
        return None
    if user.primitive is shapes.transpose and dilation[-1] == 1:
        turns = user.params["axes"] == (0, y.ndim - 1, *range(1, y.ndim - 1))
        return primitive.bind(*inputs, **params | {planar: True}) if turns else None
    if not forward:
        return None
    if user.primitive is ew.add and len(inputs) == 2 and not params["relu"]:
        bias = distinct(operands[operands[0] is y])
        if bias.type.size == bias.shape[-1] == y.shape[-1]:
            return fused_conv.bind(*inputs, reshaped(bias, y.shape[-1:]), **params)
    if user.primitive is ew.relu:
        return fused_conv.bind(*inputs, **params | {"relu": True})
    # Near ties make the choice differ from the reference's, which debug mode would report.
    if user.primitive is max_pool and not config.debug:
        pool = _tiles(user.params["window"])
        channels = inputs[1].shape[1] * params["groups"]
        if pool and (max(dilation) == 1 or compact(channels, params["window"])):
            return fused_conv.bind(*inputs, **params | {"pool": pool})
    return None
