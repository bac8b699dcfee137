"""Affine maps, table look-ups and dropout."""

from typing import Any

from rabbet.arrays import random
from rabbet.arrays.convert import as_value, promoted
from rabbet.arrays.core import Array, wrap
from rabbet.arrays.devices import alongside
from rabbet.arrays.fast_path import fast
from rabbet.base import dtypes
from rabbet.base.arguments import as_int, as_size
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.base.sizes import Dim, Shape
from rabbet.graph.values import Value
from rabbet.nn.functional.operands import beside, check_fraction, floating, is_zero, result
from rabbet.primitives import elementwise as ew
from rabbet.primitives import shapes
from rabbet.primitives.indexing import check_index, gather
from rabbet.primitives.matmul import stacked_times_matrix
from rabbet.primitives.pointwise import astype, where, widened


@fast()
def linear(input: Any, weight: Any, bias: Any = None) -> Array:
    """input @ weight.T + bias, for a weight of shape (outputs, inputs)."""
    x, w, *offset = promoted(input, weight, *([] if bias is None else [bias]))
    if w.ndim != 2:
        raise ShapeError(f"linear: the weight must have shape (outputs, inputs), not {w.shape}")
    if x.shape[-1:] != w.shape[1:]:
        raise ShapeError(
            f"linear: the input has {x.shape[-1] if x.ndim else 'no'} features (shape {x.shape}) "
            f"but the weight expects {w.shape[1]} (shape {w.shape}). Flatten images first, or give "
            "None as the layer's in_features."
        )
    y = stacked_times_matrix(x, shapes.matrix_transpose(w))
    if offset and offset[0].shape not in ((), (1,), w.shape[:1]):
        raise ShapeError(f"linear: the bias has shape {offset[0].shape} but the weight {w.shape}")
    return wrap(y + offset[0] if offset else y)


def integer_ids(name: str, role: str, ids: Any) -> Value:
    value = as_value(ids)
    if value.dtype not in dtypes.INTEGER:
        raise DTypeError(
            f"{name}: {role} must be integers, not {value.dtype}. Convert them with astype; to "
            "`init`, give an example or rb.Spec(shape, rb.int64)."
        )
    return value


@fast()
def embedding(input: Any, weight: Any, padding_idx: Any = None) -> Array:
    """The rows of `weight` that `input` names. Row `padding_idx` gets no gradient."""
    table = as_value(weight)
    if table.ndim != 2:
        raise ShapeError(f"embedding: the weight must have shape (rows, width), not {table.shape}")
    message = "embedding: index {index} is out of range for a table of {size} rows"
    ids = integer_ids("embedding", "indices", input)
    ids = check_index(ids, size=table.shape[0], wrap=False, message=message)
    rows = gather(table, ids, axes=(0,))
    if padding_idx is not None:
        padding = ew.equal(ids, padding_row(padding_idx, table.shape[0]))
        rows = where(shapes.reshaped(padding, (*ids.shape, 1)), shapes.stop_gradient(rows), rows)
    return wrap(rows)


def padding_row(padding_idx: Any, rows: Any) -> int:
    row = as_int(padding_idx, "padding_idx")
    if not -rows <= row < rows:
        raise ShapeError(f"padding_idx {row} is out of range for a table of {rows} rows")
    return row % rows


def marked(ids: Value, classes: Dim, axis: int) -> Value:
    """True at each id's place along a new axis. Unlike a scatter, a comparison fuses."""
    shape = (*ids.shape[:axis], classes, *ids.shape[axis:])
    # Narrow lanes line up with those of float32.
    dtype = dtypes.int32 if isinstance(classes, int) and classes < 2**31 else dtypes.int64
    places = astype(shapes.positions(shape, axis), dtype)
    return ew.equal(places, shapes.unreduced(astype(ids, dtype), (axis,), shape))


def checked_labels(name: str, labels: Any, classes: Any) -> Value:
    """int64 labels. One outside 0 to classes - 1 raises IndexError, compiled too."""
    message = f"{name}: label {{index}} is out of range for {{size}} classes"
    size = as_size(classes, "the number of classes")
    return check_index(as_value(labels), size=size, wrap=False, message=message)


@fast()
def one_hot(input: Any, num_classes: Any = -1) -> Array:
    """int64 rows with a 1 at each label. With -1, the largest label sets the count (not in jit)."""
    ids, classes = integer_ids("one_hot", "labels", input), as_size(num_classes, "num_classes", -1)
    if classes == -1:
        classes = max(int(wrap(shapes.identity(ids)).max()) + 1, 0)
    ids = checked_labels("one_hot", ids, classes)
    return wrap(astype(marked(ids, classes, ids.ndim), dtypes.int64))


def _dropped(name: str, x: Value, p: Any, training: bool, shape: Shape) -> Array:
    check_fraction(name, "p", p)
    if not training or is_zero(p):
        return result(x, x.dtype)
    wide = widened(x)
    unit = alongside(as_value(random.random(shape, dtypes.float32)), x)
    scale = beside(wide, 1 / (1 - p) if isinstance(p, Array) or p < 1 else 0.0)
    return wrap(astype(where(unit >= beside(unit, p), wide * scale, 0), x.dtype))


def dropout(input: Any, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Array:
    """Zero each element with probability `p`, and scale the others by 1 / (1 - p)."""
    x = floating("dropout", input)
    return _dropped("dropout", x, p, training, x.shape)


def _channels_dropped(name: str, input: Any, p: Any, training: bool, spatial: int) -> Array:
    x = floating(name, input)
    if x.ndim - spatial not in (1, 2):
        raise ShapeError(
            f"{name}: the input must have {spatial + 2} axes, or {spatial + 1} without a batch, "
            f"not shape {x.shape}"
        )
    return _dropped(name, x, p, training, x.shape[:-spatial] + (1,) * spatial)


def dropout1d(input: Any, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Array:
    """`dropout` of whole channels of an (N, C, L) input."""
    return _channels_dropped("dropout1d", input, p, training, 1)


def dropout2d(input: Any, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Array:
    """`dropout` of whole channels of an (N, C, H, W) input."""
    return _channels_dropped("dropout2d", input, p, training, 2)


def dropout3d(input: Any, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Array:
    """`dropout` of whole channels of an (N, C, D, H, W) input."""
    return _channels_dropped("dropout3d", input, p, training, 3)
