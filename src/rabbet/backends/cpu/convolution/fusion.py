"""The pass that turns convolutions into what the CPU has kernels for.

It lets kernels read and write images that `passes/layouts.py` has left with their channels first,
and fuses padding and pooling. Elementwise work is left for the planner to fuse.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from rabbet.backends.cpu.convolution.fused import fused_conv, fused_conv_input, fused_conv_weight
from rabbet.backends.cpu.convolution.geometry import FEW_CHANNELS, compact
from rabbet.backends.cpu.convolution.padding import fold_padding
from rabbet.backends.cpu.gemm.narrow import as_bytes, keep_bytes, shifted, sign_shift
from rabbet.backends.cpu.target import Target
from rabbet.base import dtypes
from rabbet.base.settings import config
from rabbet.base.sizes import Shape, at_most, product
from rabbet.graph.nodes import Graph, Node, Primitive
from rabbet.graph.rewriting import Rule, made_by, rewrite
from rabbet.graph.values import Value, Var
from rabbet.passes.simplify import views
from rabbet.passes.simplify.rules import repeated_number, simplify
from rabbet.primitives import elementwise as ew
from rabbet.primitives import shapes
from rabbet.primitives.convolution import conv, conv_input, conv_weight
from rabbet.primitives.matmul import matmul
from rabbet.primitives.pointwise import Elementwise, astype, cast, where, widened
from rabbet.primitives.pooling import max_pool, unpool
from rabbet.primitives.reductions import reduce_sum
from rabbet.primitives.shapes import matrix_transpose, move_axis, reshaped
from rabbet.primitives.windows import Window

_CONVOLUTIONS = (conv, conv_input, conv_weight)
_MOST_POOLED = 9  # taps


def fuse_convolutions(graph: Graph, target: Target, weights: Sequence[int] = ()) -> Graph:
    if not any(node.primitive in (*_CONVOLUTIONS, unpool) for node in graph.walk()):
        return graph
    return _fused(simplify(keep_bytes(_prepared(graph), target, weights)), target)


def _prepared(graph: Graph) -> Graph:
    visit = partial(fold_padding, graph)
    return rewrite(graph, visit, lambda each: _RULES.get(each, ()), merge=True, bodies=_prepared)


def _plainer(primitive: Primitive, a: Value, b: Value, **params: Any) -> Value | None:
    """Convolutions that are empty, or better done as something else."""
    result = primitive.infer(a.type, b.type, **params)
    window, groups = params["window"], params["groups"]
    if 0 in a.shape + b.shape:
        return shapes.full(result.shape, 0, result.dtype)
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
            x = conv_input(widened(a), widened(b), **params)
            x = reduce_sum(reshaped(x, (*result.shape[:-1], *copies)), axes=(a.ndim,))
            return astype(x, a.dtype)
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


def _makes_planes(node: Node) -> bool:
    axes = node.params["axes"] if node.primitive is shapes.transpose else ()
    return axes == (0, len(axes) - 1, *range(1, len(axes) - 1))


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


def _fused(graph: Graph, target: Target) -> Graph:
    fuses = "fuse" not in config.disabled_passes

    def visit(node: Node, operands: tuple[Value, ...]) -> Sequence[Value] | None:
        if node.primitive in _CONVOLUTIONS:
            return _with_kernel(node, operands, target, fuses and _suits_planes(node, graph))
        # Near ties make the choice differ from the reference's, which debug mode would report.
        if node.primitive is max_pool and fuses and not config.debug:
            pool = _tiles(node.params["window"])
            return _pooled(graph, node.inputs[0], operands[0], pool) if pool else None
        return None

    return rewrite(graph, visit, _view_rules, merge=True, bodies=partial(_fused, target=target))


def _view_rules(primitive: Primitive) -> list[Rule]:
    """These move the work after a planar result to the planes, where it can be fused."""
    return [views.before_views] if isinstance(primitive, Elementwise) else views.of_axes(primitive)


def _as_read(x: Value, target: Target) -> Value:
    """Half images stay narrow, unless that would take masked loads which the processor lacks."""
    whole = x.shape[-1] % target.lanes(x.dtype) == 0 and _planes(x) is None
    return x if whole or target.cheap_masks else widened(x)


def _with_kernel(
    node: Node, operands: Sequence[Any], target: Target, planar: bool
) -> Sequence[Value] | None:
    """With `planar`, the images that it makes have their channels first in memory."""
    (a, b), params = as_bytes(operands) or operands, node.params
    w = node.outputs[0] if node.primitive is conv_weight else b
    if not all(isinstance(size, int) for size in (*w.shape, params["groups"])):
        return None
    a, dtype, excess = _as_read(a, target), node.outputs[0].dtype, None
    if node.primitive is conv and (found := _with_other_sign(a, b, target, **params)):
        a, params, excess = found
    window = params["window"]
    if node.primitive is conv_input:
        (g, *choice), reading = _results(a, window)
        y = fused_conv_input(g, b, *choice, **params, planar_images=planar, **reading)
    else:
        x, planes = _source(a, window, compact(a.shape[-1], window))
        if node.primitive is conv_weight:
            results, reading = _results(_as_read(b, target), window)
            y = fused_conv_weight(x, *results, **params, planar_images=planes, **reading)
            return [astype(y, dtype)]
        y = fused_conv(x, b, **params, planar_images=planes, planar_results=planar, pool=None)
    y = astype(move_axis(y, 1, y.ndim - 1) if planar else y, dtype)
    return [
        y if excess is None else y - shapes.unreduced(excess, tuple(range(y.ndim - 1)), y.shape)
    ]


def _with_other_sign(
    x: Value, w: Value, target: Target, window: Window, groups: int
) -> tuple[Value, dict[str, Any], Value] | None:
    """Bytes of the sign that the target's instruction takes, the convolution's parameters for
    them, and what that adds to each channel of the results. Their padding is no longer zeros.
    """
    shift = sign_shift(target, x.dtype, w.dtype)
    if not shift or (groups > 1 and w.shape[1] == 1) or min(window.before + window.after) < 0:
        return None
    x, none = shifted(x, shift), (0,) * len(window.size)
    if any(window.before + window.after):
        space = map(sum, zip(x.shape[1:-1], window.before, window.after))
        padding = shapes.full((x.shape[0], *space, x.shape[-1]), shift, x.dtype)
        x = shapes.update_slice(padding, x, starts=(0, *window.before, 0), steps=(1,) * x.ndim)
    excess = reduce_sum(astype(w, dtypes.int32), axes=tuple(range(1, w.ndim))) * shift
    return x, {"window": window._replace(before=none, after=none), "groups": groups}, excess


def _suits_planes(convolution: Node, graph: Graph) -> bool:
    """Whether its images, and the elementwise work on them, are best made with channels first.

    So they are if that is how they are all wanted. Few channels need less of a reason, since the
    epilogue's vectors would be nearly empty.
    """
    (y,), exits = convolution.outputs, list[Node]()
    if convolution.primitive is conv_weight or convolution.params["window"].dilation[-1] != 1:
        return False
    few, region, pending = at_most(y.shape[-1], FEW_CHANNELS - 1), {y}, [y]
    while pending:
        var = pending.pop()
        for user in graph.users[var]:
            if not isinstance(user.primitive, Elementwise):
                exits.append(user)
            elif user.outputs[0] not in region:
                region.add(user.outputs[0])
                pending.append(user.outputs[0])
        if not few and (var in graph.outputs or not all(map(_makes_planes, exits))):
            return False
    if y.shape[-1] == 1:
        return all(user.primitive is not max_pool for user in exits)
    others = {x for var in region - {y} if var.node for x in var.node.inputs} - region
    alike = all(made_by(x, shapes.broadcast) or _planes(x) is not None for x in others)
    return alike and any(map(_makes_planes, exits))


def _pooled(graph: Graph, old: Var, y: Value, pool: tuple[int, ...]) -> Sequence[Value] | None:
    """The maxima of `y`, and their choice, from the kernel of the convolution behind it.

    Work in between that keeps the order of a tile's values is done after, on the maxima alone.
    `y` stands for `old` of the graph, where nothing else may need it.
    """
    if graph.uses(old) > 1 or old.node is None:
        return None
    if node := made_by(y, fused_conv):
        window, channels = node.params["window"], node.inputs[1].shape[1] * node.params["groups"]
        plain = not (node.params["pool"] or node.params["planar_results"])
        if plain and (max(window.dilation) == 1 or compact(channels, window)):
            return fused_conv.bind(*node.inputs, **node.params | {"pool": pool})
    elif made_by(old, conv) and (node := made_by(y, cast)):  # which rounds to a half type
        if found := _pooled(graph, old, node.inputs[0], pool):
            return astype(found[0], y.dtype), found[1]
    elif made_by(old, ew.relu) and (node := made_by(y, ew.relu)):
        if found := _pooled(graph, old.node.inputs[0], node.inputs[0], pool):
            maxima = ew.relu(found[0])
            return maxima, where(maxima <= 0, 0, found[1])  # zeros tie, and the first is chosen
    elif made_by(old, ew.add) and (node := made_by(y, ew.add)):
        for before, x, other in zip(old.node.inputs, node.inputs, reversed(node.inputs)):
            bias = views.distinct(other)
            if product(bias.shape[1:-1]) == 1 and (found := _pooled(graph, before, x, pool)):
                return found[0] + shapes.broadcast_to(bias, found[0].shape), found[1]
    return None
