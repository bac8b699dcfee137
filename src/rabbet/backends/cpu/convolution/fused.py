"""Convolutions with the layouts and pooling that their kernels take on.

Operands of half types and bytes stand for what they widen to, which is the results' dtype.

planar_images, planar_results: those are (batch, channels, *space), be they operands or outputs.
pool: the shape of the tiles that are pooled. In the gradients it is the results that come pooled,
    with their choice as a last operand.
"""

from typing import Any

from rabbet.backends.cpu.gemm.formats import sums_of
from rabbet.graph.interpreter import build, interpret
from rabbet.graph.nodes import Primitive
from rabbet.graph.values import Type, Value
from rabbet.primitives.convolution import conv, conv_input, conv_weight
from rabbet.primitives.pointwise import astype
from rabbet.primitives.pooling import max_pool, unpool
from rabbet.primitives.shapes import move_axis
from rabbet.primitives.windows import Window


def _read(x: Value, planar: bool) -> Value:
    return move_axis(x, 1, x.ndim - 1) if planar else x


def _written(x: Value, planar: bool) -> Value:
    return move_axis(x, x.ndim - 1, 1) if planar else x


def _results(g: Value, choice: Any, space: Any, params: dict[str, Any]) -> Value:
    if not choice:
        return _read(g, params["planar_results"])
    tiles, space = Window.tiling(params["pool"]), params["window"].result(space)
    return unpool(g, *choice, window=tiles, space=space)


def _forward(x: Value, w: Value, **params: Any) -> Any:
    x = _read(x, params["planar_images"])
    y = conv(x, w, window=params["window"], groups=params["groups"])
    if params["pool"]:
        return max_pool.bind(y, window=Window.tiling(params["pool"]))
    return [_written(y, params["planar_results"])]


def _input_gradient(g: Value, w: Value, *choice: Value, **params: Any) -> list[Value]:
    plain = {name: params[name] for name in ("window", "groups", "space")}
    x = conv_input(_results(g, choice, params["space"], params), w, **plain)
    return [_written(x, params["planar_images"])]


def _weight_gradient(x: Value, g: Value, *choice: Value, **params: Any) -> list[Value]:
    x = _read(x, params["planar_images"])
    g = _results(g, choice, x.shape[1:-1], params)
    return [conv_weight(x, g, window=params["window"], groups=params["groups"])]


def _standing_for(name: str, wide: Any) -> Primitive:
    def body(a: Value, b: Value, *choice: Value, **params: Any) -> Any:
        return wide(*(astype(x, sums_of(x.dtype)) for x in (a, b)), *choice, **params)

    def infer(*types: Type, **params: Any) -> list[Type]:
        return [var.type for var in build(lambda *xs: body(*xs, **params), types).outputs]

    def reference(*arrays: Any, **params: Any) -> Any:
        types = [Type(x.dtype, x.shape) for x in arrays]
        return list(interpret(build(lambda *xs: body(*xs, **params), types), arrays))

    return Primitive(name, infer, reference)


# (images, weights) -> results[, choice]
fused_conv = _standing_for("fused_conv", _forward)
fused_conv_input = _standing_for("fused_conv_input", _input_gradient)
fused_conv_weight = _standing_for("fused_conv_weight", _weight_gradient)
