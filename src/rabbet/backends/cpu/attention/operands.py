"""An attention node's sizes and arrays, its division into tasks, and reading its operands."""

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rabbet.backends.cpu.codegen.kernel import Job, Kernel
from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.base.sizes import Dim, Shape, estimate, least, product
from rabbet.kernels import scalars
from rabbet.kernels.ir import Reg
from rabbet.kernels.math import floats
from rabbet.kernels.math.coefficients import EXP
from rabbet.primitives.attention import noise, split_extras
from rabbet.schedule.buffers import StridedView
from rabbet.schedule.steps import Call, Product


class Problem:
    """`fixed` operands come before the extras, and each score takes part in `products`, which
    counts those over the depth of keys and those over the depth of values.
    """

    def __init__(
        self, job: Job, call: Call | Product, fixed: int, products: tuple[int, int]
    ) -> None:
        self.q, self.k, self.v = call.operands[:3]
        self.mask, self.dropout = split_extras(call.operands[fixed:])
        self.scale: float = call.node.params["scale"]
        self.causal: bool = call.node.params["causal"]
        *batch, self.queries, self.heads, self.depth = self.q.shape
        self.batch, (self.keys, self.groups, self.value_depth) = tuple(batch), self.v.shape[-3:]
        self.reach = least(self.keys, self.queries) if self.causal else self.keys
        self.dtype = dtypes.accumulator(self.q.dtype)
        self.lanes, self.dot = (
            job.target.lanes(self.dtype),
            job.target.dot(self.q.dtype, self.q.dtype),
        )
        scores = product((*batch, self.heads, self.queries, self.reach))
        each = products[0] * self.depth + products[1] * self.value_depth
        self.flops: Dim = scores * each * (1 if self.causal else 2)
        self.threads = job.threads_for(
            estimate(self.flops) / min(self.lanes, estimate(self.queries))
        )

    @contextmanager
    def tasks(self, k: Kernel, *sizes: Dim) -> Iterator[tuple[Shape, Shape]]:
        """Each index of the batch and of `sizes`, as a task where the work is worth sharing."""
        with k.each_task((*self.batch, *sizes), self.threads > 1) as index:
            yield tuple(index[: len(self.batch)]), tuple(index[len(self.batch) :])


def head_of(place: StridedView, batch: Shape, head: Dim) -> StridedView:
    """One head's matrix, with a row for each position."""
    return place.row(*batch).permuted((1, 0, 2)).row(head)


def read(k: Kernel, line: StridedView, start: Dim, lanes: int, mask: Reg | None) -> Reg:
    """Neighbours along a place's one axis, however far apart. Half types are widened."""
    (stride,), pointer, stored = line.strides, k.at(line), scalars.stored_as(line.dtype)
    if stride == 1 or line.shape == (1,):
        loaded = k.load(pointer, start, stored, lanes, mask)
    elif stride == 0 and mask is None:
        loaded = k.splat(k.load(pointer, 0, stored), lanes)
    else:
        index = (k.lane_numbers(lanes) + k.index(start)) * k.index(stride)
        loaded = k.load(pointer, index, stored, lanes, mask)
    return scalars.after_load(loaded, line.dtype)


def write(k: Kernel, line: StridedView, start: Dim, value: Reg, mask: Reg | None) -> None:
    """Into a place whose one axis is dense."""
    k.store(k.at(line), start, scalars.before_store(value, line.dtype), mask)


def bias_of(
    k: Kernel, line: StridedView, start: Dim, lanes: int, mask: Reg | None, dtype: DType
) -> Reg:
    """What an attention mask adds to the scores. Lanes outside `mask` are hidden."""
    given = read(k, line, start, lanes, mask)
    if line.dtype == dtypes.bool_:
        return k.select(given, k.literal(0, dtype), -math.inf)
    return given.convert(dtype) if mask is None else k.select(mask, given.convert(dtype), -math.inf)


def biased(score: Reg, bias: Reg, mask: StridedView) -> Reg:
    """A bool mask hides even a score that is NaN."""
    return floats.select(bias < 0, bias, score) if mask.dtype == dtypes.bool_ else score + bias


def kept(k: Kernel, value: Reg, dropout: Sequence[Reg], key: Dim, keys: int = 1) -> Reg:
    """Zero where dropout drops a weight. The lanes are of one key, or of so many from it on."""
    if not dropout:
        return value
    seed, limit = dropout
    numbers = k.lane_numbers(keys, dtypes.uint32) + k.index(key).convert(dtypes.uint32)
    return k.select(noise(seed, numbers, operator.rshift) < limit, 0, value)


def decayed(x: Reg) -> Reg:
    """exp of x <= 0, and zero well before weights would make slow subnormals of their products."""
    n, whole = floats.nearest_multiple(x, math.log(2))
    r = floats.fma(n, -math.log(2), x)
    result = floats.fma(floats.polynomial(r, EXP), r, 1) * whole
    return floats.select(x < floats.by_width(x, -70.0, -650.0), 0, result)


def share_of(total: Reg) -> Reg:
    return floats.select(total.eq(0), 0, 1 / total)
