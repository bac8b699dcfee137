"""Sums, means and maxima over bags of a table's rows."""

from typing import Any

from rabbet import arrays as rb
from rabbet.arrays.convert import as_value
from rabbet.arrays.core import Array, wrap
from rabbet.arrays.devices import following
from rabbet.base import dtypes
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.graph.values import Value
from rabbet.nn.functional.dense import (
    integer_ids,
    looked_up,
    padding_row,
    renormalize,
    table_and_ids,
)
from rabbet.nn.functional.operands import check_option, fitting
from rabbet.primitives.checks import require
from rabbet.primitives.pointwise import astype
from rabbet.primitives.shapes import identity

MODES = ("sum", "mean", "max")


def embedding_bag(
    input: Any,
    weight: Any,
    offsets: Any = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Array:
    """For each bag of indices, the "sum", "mean" or "max" of those rows of `weight`.

    The bags are the rows of a matrix, or the runs of a vector that start at `offsets`, which with
    `include_last_offset` has the last one's end too. `padding_idx` belongs to no bag, and an empty
    bag gives zeros. `per_sample_weights` weigh a sum's terms. For the rest, see `embedding`.
    """
    name = "embedding_bag"
    check_option(name, "mode", mode, *MODES)
    ids = _beside(weight, integer_ids(name, "indices", input))
    if ids.ndim != (2 if offsets is None else 1):
        raise ShapeError(
            f"{name}: give indices of shape (bags, length), or of shape (n,) with offsets; not "
            f"{ids.shape} {'without' if offsets is None else 'with'} offsets"
        )
    dtype, shape = as_value(weight).dtype, as_value(ids).shape
    if dtype not in dtypes.FLOAT:
        raise DTypeError(f"{name}: the weight must have a real floating dtype, not {dtype}")
    wide, factors = dtypes.accumulator(dtype), None
    if per_sample_weights is not None:
        if mode != "sum":
            raise ShapeError(f"{name}: per_sample_weights needs mode='sum', not {mode!r}")
        factors = _beside(ids, fitting(name, "per_sample_weights", per_sample_weights, shape, wide))
    counted = rb.ones_like(ids, dtype=rb.bool)
    if padding_idx is not None:
        counted = ids != padding_row(padding_idx, as_value(weight).shape[0])
    bags = _Rows() if offsets is None else _Runs(offsets, ids, include_last_offset)
    if max_norm is not None:
        renormalize(name, ids, weight, max_norm, norm_type)
    rows = looked_up(*table_and_ids(name, ids, weight), scale_grad_by_freq, sparse)
    terms, counted = wrap(identity(astype(rows, wide))), counted[..., None]
    if mode == "max":
        total = bags.sum(rb.where(_is_first_greatest(bags, terms, counted), terms, 0))
    else:
        total = bags.sum(
            rb.where(counted, terms if factors is None else terms * factors[..., None], 0)
        )
    if mode == "mean":
        total = total / rb.maximum(bags.sum(counted.astype(wide)), 1)
    return total.astype(dtype, copy=False)


def _beside(array: Any, given: Value) -> Array:
    return wrap(identity(following(given, as_value(array))))


class _Rows:
    """Bags of one length, along the second axis."""

    def sum(self, terms: Array) -> Array:
        return terms.sum(axis=1)

    def greatest(self, terms: Array) -> Array:
        """In each term's place, the greatest of its bag."""
        return terms.max(axis=1, keepdims=True) if as_value(terms).shape[1] != 0 else terms


class _Runs:
    """Bags that start at offsets along the first axis. One more takes what follows the last."""

    def __init__(self, offsets: Any, ids: Array, with_end: bool) -> None:
        starts = _beside(ids, integer_ids("embedding_bag", "offsets", offsets)).astype(rb.int64)
        if starts.ndim != 1 or (with_end and starts.shape[0] == 0):
            least = " of at least one element" * with_end
            raise ShapeError(f"embedding_bag: offsets must be a vector{least}, not {starts.shape}")
        length, self._count = ids.shape[0], starts.shape[0] - bool(with_end)
        ends = rb.concat([starts[1:], rb.full_like(starts[:1], length)])
        is_later = rb.arange(starts.shape[0], device=ids.device) > 0
        ordered = (starts <= ends) & ((starts == 0) | is_later)
        message = "embedding_bag: offsets must start at 0, never fall, and not pass the input's end"
        starts = rb.where(wrap(require(as_value(ordered), message=message)), starts, 0)
        begun = rb.zeros(length + 1, rb.int64, device=ids.device).at[starts].add(1)
        self._bags = rb.cumulative_sum(begun)[:length] - 1

    def _filled(self, terms: Array, value: float) -> Array:
        return rb.full((self._count + 1, terms.shape[1]), value, terms.dtype, device=terms.device)

    def sum(self, terms: Array) -> Array:
        return self._filled(terms, 0).at[self._bags].add(terms)[: self._count]

    def greatest(self, terms: Array) -> Array:
        least = -rb.inf if terms.dtype in dtypes.FLOAT else rb.iinfo(terms.dtype).min
        return self._filled(terms, least).at[self._bags].max(terms)[self._bags]


def _is_first_greatest(bags: _Rows | _Runs, terms: Array, counted: Array) -> Array:
    """Of equal terms the first gets all of the gradient, as in PyTorch. NaN is greatest."""
    rivals = rb.where(counted, terms, -rb.inf)
    greatest = counted & ((rivals == bags.greatest(rivals)) | rb.isnan(rivals))
    length = terms.shape[-2]
    earliness = rb.where(greatest, length - rb.arange(length, device=terms.device)[:, None], 0)
    return greatest & (earliness == bags.greatest(earliness))
