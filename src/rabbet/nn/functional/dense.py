"""Affine maps, table look-ups and dropout."""

from typing import Any

from rabbet.arrays import random
from rabbet.arrays.convert import as_value, promoted
from rabbet.arrays.core import Array, wrap
from rabbet.arrays.devices import alongside
from rabbet.arrays.fast_path import fast
from rabbet.arrays.functions.norms import vector_norm
from rabbet.arrays.handle import write
from rabbet.base import dtypes
from rabbet.base.arguments import as_int, as_size
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.base.sizes import Dim, Shape
from rabbet.graph.builder import thread
from rabbet.graph.values import Value
from rabbet.nn.functional.operands import beside, check_fraction, floating, is_zero, result
from rabbet.primitives import elementwise as ew
from rabbet.primitives import shapes
from rabbet.primitives.indexing import check_index, gather
from rabbet.primitives.matmul import stacked_times_matrix
from rabbet.primitives.pointwise import astype, where, widened
from rabbet.primitives.rows import overwrite_rows, share_gradient, sparse_lookup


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


def embedding(
    input: Any,
    weight: Any,
    padding_idx: Any = None,
    *,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Array:
    """The rows of `weight` that `input` names. Row `padding_idx` gets no gradient.

    With `max_norm`, those rows of `weight` itself whose `norm_type`-norm is larger are first scaled
    down to it. `scale_grad_by_freq` divides a row's gradient by the number of times it is named.
    With `sparse`, the gradient of `weight` is kept as just these rows.
    """
    if max_norm is not None:
        renormalize("embedding", input, weight, max_norm, norm_type)
    return _embedding(input, weight, padding_idx, scale_grad_by_freq, sparse)


@fast()
def _embedding(
    input: Any, weight: Any, padding_idx: Any, by_frequency: bool, sparse: bool
) -> Array:
    table, ids = table_and_ids("embedding", input, weight)
    rows = looked_up(table, ids, by_frequency, sparse)
    if padding_idx is not None:
        padding = ew.equal(ids, padding_row(padding_idx, table.shape[0]))
        rows = where(shapes.reshaped(padding, (*ids.shape, 1)), shapes.stop_gradient(rows), rows)
    return wrap(rows)


def table_and_ids(name: str, input: Any, weight: Any) -> tuple[Value, Value]:
    """A matrix, and checked indices of its rows."""
    table = as_value(weight)
    if table.ndim != 2:
        raise ShapeError(f"{name}: the weight must have shape (rows, width), not {table.shape}")
    message = name + ": index {index} is out of range for a table of {size} rows"
    ids = integer_ids(name, "indices", input)
    return table, check_index(ids, size=table.shape[0], wrap=False, message=message)


def looked_up(table: Value, ids: Value, by_frequency: bool, sparse: bool) -> Value:
    rows = (sparse_lookup if sparse else gather)(table, ids, axes=(0,))
    if not by_frequency:
        return rows
    count = ids.type.size
    flat = shapes.reshaped(rows, (count, table.shape[1])), shapes.reshaped(ids, (count,))
    return shapes.reshaped(share_gradient(*flat), rows.shape)


def renormalize(name: str, input: Any, weight: Any, max_norm: float, norm_type: float) -> None:
    """Scale down, in `weight` itself, the rows that `input` names. No gradient sees this."""
    if not isinstance(weight, Array):
        raise DTypeError(f"{name}: max_norm changes the weight, which must be a Rabbet array")
    if not max_norm > 0:
        raise ShapeError(f"{name}: max_norm must be above 0, not {max_norm}")
    ids = table_and_ids(name, input, weight)[1]
    rows = wrap(widened(gather(shapes.stop_gradient(floating(name, weight)), ids, axes=(0,))))
    norms = vector_norm(rows, axis=-1, keepdims=True, ord=norm_type)
    scaled = as_value(rows * (max_norm / (norms + 1e-7)))  # PyTorch's margin
    new = astype(where(as_value(norms > max_norm), scaled, as_value(rows)), weight.dtype)
    if thread.unwatched is None:
        write(weight, overwrite_rows(as_value(weight), new, ids))
    else:
        weight[wrap(shapes.identity(ids))] = new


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
