"""Convolutions with the work that their kernels take on, for float32 and float64.

planar: the images come as (batch, channels, *space).
pool: the shape of the tiles that are pooled. In the gradients it is the results that come pooled,
    with their choice as a last operand.
"""

from typing import Any

import numpy as np

from rabbet.graph.nodes import Primitive
from rabbet.graph.values import Type
from rabbet.primitives import references
from rabbet.primitives.convolution import conv, conv_input, conv_weight
from rabbet.primitives.pooling import max_pool, unpool
from rabbet.primitives.windows import Window


def _image_type(x: Type, planar: bool) -> Type:
    return Type(x.dtype, (x.shape[0], *x.shape[2:], x.shape[1])) if planar else x


def _images(x: np.ndarray, planar: bool) -> np.ndarray:
    return np.moveaxis(x, 1, -1) if planar else x


def _unpooled(results: Any, pool: Any, window: Window, space: Any) -> Any:
    if not pool:
        return results[0]
    return unpool.reference(*results, window=Window.tiling(pool), space=window.result(space))


def _infer(x: Type, w: Type, *_: Type, planar: bool, relu: bool, pool: Any, **params: Any) -> Any:
    y = conv.infer(_image_type(x, planar), w, **params)
    return max_pool.infer(y, window=Window.tiling(pool)) if pool else y


def _compute(x: Any, w: Any, *bias: Any, planar: bool, relu: bool, pool: Any, **params: Any) -> Any:
    y = sum(bias, conv.reference(_images(x, planar), w, **params))
    y = references.relu(y) if relu else y
    return max_pool.reference(y, window=Window.tiling(pool)) if pool else y


def _infer_input(g: Type, w: Type, *_: Type, groups: int, space: Any, **__: Any) -> Type:
    return Type(g.dtype, (g.shape[0], *space, w.shape[1] * groups))


def _compute_input(g: Any, w: Any, *choice: Any, pool: Any, **params: Any) -> Any:
    g = _unpooled((g, *choice), pool, params["window"], params["space"])
    return conv_input.reference(g, w, **params)


def _infer_weight(x: Type, g: Type, *_: Type, window: Window, groups: int, **params: Any) -> Type:
    channels = _image_type(x, params["planar"]).shape[-1]
    return Type(x.dtype, (g.shape[-1], channels // groups, *window.size))


def _compute_weight(x: Any, *results: Any, planar: bool, pool: Any, **params: Any) -> Any:
    x = _images(x, planar)
    g = _unpooled(results, pool, params["window"], x.shape[1:-1])
    return conv_weight.reference(x, g, **params)


# (images, weights[, bias]) -> results[, choice]
fused_conv = Primitive("fused_conv", _infer, _compute)
fused_conv_input = Primitive("fused_conv_input", _infer_input, _compute_input)
fused_conv_weight = Primitive("fused_conv_weight", _infer_weight, _compute_weight)
