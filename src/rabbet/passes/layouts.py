"""Layout assignment: the work between convolutions is done with its channels last, as theirs is.

A region is the values that are joined to a convolution or a pooling by operations which could take
their axes in any order. It has one layout. Whatever else makes or reads one of its values has a
vote, and a transposition is left wherever that vote loses.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from rabbet.base.sizes import Shape, estimate, product
from rabbet.graph.nodes import Graph, Node, Primitive
from rabbet.graph.rewriting import Rule, rewrite
from rabbet.graph.values import Value, Var
from rabbet.passes.simplify import views
from rabbet.primitives import shapes
from rabbet.primitives.convolution import conv, conv_input, conv_weight
from rabbet.primitives.pointwise import Elementwise
from rabbet.primitives.pooling import max_pool, sum_pool, unpool
from rabbet.primitives.reductions import Reduction
from rabbet.primitives.shapes import inverse_order, permuted

# A value's axes from the outermost in memory to the innermost, without those of size 1.
Layout = tuple[int, ...]

# Which of their operands are images.
_IMAGES = {conv: 1, conv_input: 1, conv_weight: 2, max_pool: 1, sum_pool: 2, unpool: 2}
_BY_AXIS = (shapes.concat, shapes.slice_, shapes.update_slice)
_FEW_CHANNELS = 8  # fewer leave most of a vector empty, so they are not worth a transposition


def assign_layouts(graph: Graph) -> Graph:
    if not any(node.primitive in _IMAGES for node in graph.walk()):
        return graph
    layouts = _layouts(graph)

    def visit(node: Node, operands: tuple[Value, ...]) -> Sequence[Value] | None:
        if node.primitive is shapes.reshape and (result := node.outputs[0]) in layouts:
            return _reshaped(operands[0], result.shape, layouts[result])
        if not _takes_any_layout(node):
            return None
        whole = node.inputs[0] if node.primitive is shapes.slice_ else node.outputs[0]
        axes = _permutation(whole.shape, layouts.get(whole, _dense(whole.shape)))
        if axes == tuple(sorted(axes)):
            return None
        return [permuted(_in_order(node, operands, axes), inverse_order(axes))]

    return rewrite(graph, visit, _view_rules, bodies=assign_layouts)


def _view_rules(primitive: Primitive) -> list[Rule]:
    """They cancel the transpositions between one node of a region and the next."""
    return [views.reduce_in_place] if isinstance(primitive, Reduction) else views.of_axes(primitive)


def _layouts(graph: Graph) -> dict[Var, Layout]:
    """The layout of each value in a region that is better off with its channels last."""
    chosen: dict[Var, Layout] = {}
    seen: set[Var] = set()
    outputs = set(graph.outputs)
    for image in (var for node in graph.nodes for var in _images(node)):
        if image in seen:
            continue
        region, votes = _region(graph, image, outputs, seen)
        few = estimate(image.shape[-1]) < _FEW_CHANNELS
        if not votes[False] or (votes[True] > votes[False] and not few):
            chosen |= region
    return chosen


def _images(node: Node) -> Sequence[Var]:
    if node.primitive not in _IMAGES:
        return ()
    results = () if node.primitive is conv_weight else node.outputs
    return (*node.inputs[: _IMAGES[node.primitive]], *results)


def _region(
    graph: Graph, image: Var, outputs: set[Var], seen: set[Var]
) -> tuple[dict[Var, Layout], Counter[bool]]:
    """The layouts that follow from an image's, and the bytes that vote for and against them."""
    region, pending = {image: _dense(image.shape)}, [image]
    votes: Counter[bool] = Counter()
    seen.add(image)
    for var in pending:
        layout, is_fixed = region[var], var.node is None or var in outputs
        for node in [*filter(None, [var.node]), *graph.users[var]]:
            joined = list(_joined(node, var, layout))
            is_fixed = is_fixed or not (joined or _is_indifferent(node))
            for other, its_layout in joined:
                if other not in seen:
                    seen.add(other)
                    region[other] = its_layout
                    pending.append(other)
        if is_fixed:
            votes[layout == _dense(var.shape)] += estimate(var.type.nbytes)
    return region, votes


def _takes_any_layout(node: Node) -> bool:
    primitive = node.primitive
    return primitive in _BY_AXIS or (isinstance(primitive, Elementwise) and not primitive.checks)


def _is_indifferent(node: Node) -> bool:
    """Whether it reads or makes a value in any layout, and passes none on."""
    return node.primitive is shapes.broadcast or isinstance(node.primitive, Reduction)


def _joined(node: Node, var: Var, layout: Layout) -> Iterator[tuple[Var, Layout]]:
    """The layouts of a node's values at which it moves no more data than at any other."""
    primitive, forward = node.primitive, var.node is not node
    if _takes_any_layout(node):
        axes = _permutation(var.shape, layout)
        for other in (*node.inputs, *node.outputs):
            # A border or a single row says nothing about where its missing axis should go.
            if len(_dense(other.shape)) <= len(layout):
                yield other, tuple(axis for axis in axes if other.shape[axis] != 1)
    elif primitive is shapes.transpose:
        moved = inverse_order(node.params["axes"]) if forward else node.params["axes"]
        yield (node.outputs if forward else node.inputs)[0], tuple(moved[axis] for axis in layout)
    elif primitive is shapes.reshape:
        (other,) = node.outputs if forward else node.inputs
        if (its_layout := _through_reshape(var.shape, layout, other.shape)) is not None:
            yield other, its_layout


def _dense(shape: Shape) -> Layout:
    return tuple(axis for axis, size in enumerate(shape) if size != 1)


def _permutation(shape: Shape, layout: Layout) -> tuple[int, ...]:
    """All axes in the layout's order. Those of size 1 stay where they are."""
    axes = iter(layout)
    return tuple(axis if size == 1 else next(axes) for axis, size in enumerate(shape))


def _through_reshape(shape: Shape, layout: Layout, other: Shape) -> Layout | None:
    """The layout of shape `other` in the same memory, if the axes that it joins lie together."""
    if 0 in shape:
        return None
    axes, others = _dense(shape), _dense(other)
    ends = {product(other[: axis + 1]): n + 1 for n, axis in enumerate(others)}
    runs: dict[int, Layout] = {}
    start = other_start = 0
    for stop, axis in enumerate(axes, 1):
        if other_stop := ends.get(product(shape[: axis + 1])):
            place = layout.index(axes[start])
            if layout[place : place + stop - start] != axes[start:stop]:
                return None
            runs[place] = others[other_start:other_stop]
            start, other_start = stop, other_stop
    return tuple(axis for place in sorted(runs) for axis in runs[place])


def _reshaped(x: Value, shape: Shape, layout: Layout) -> list[Value] | None:
    before = _through_reshape(shape, layout, x.shape)
    if before is None or layout == _dense(shape):
        return None
    axes, x = _permutation(shape, layout), permuted(x, _permutation(x.shape, before))
    return [permuted(shapes.reshaped(x, tuple(shape[n] for n in axes)), inverse_order(axes))]


def _in_order(node: Node, operands: Sequence[Value], axes: tuple[int, ...]) -> Value:
    """The node's result with its axes in this order, from its operands in the same."""
    params = node.params
    if node.primitive is shapes.concat:
        params = {"axis": axes.index(params["axis"])}
    elif node.primitive in _BY_AXIS:
        params = {name: tuple(each[axis] for axis in axes) for name, each in params.items()}
    return node.primitive.bind(*[permuted(x, axes) for x in operands], **params)[0]
