"""Random numbers, with the names of NumPy's `Generator`.

A generator's state is one uint64. A draw takes it as the key, encrypts each element's position
with it, and moves the state on by a constant. So a draw is elementwise work that fuses, and its
bits are the same eagerly, compiled and on any device.
"""

import functools
import hashlib
import math
import os
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from rabbet.arrays import child_streams
from rabbet.arrays.claims import exclusively
from rabbet.arrays.convert import as_value, inexact
from rabbet.arrays.core import Array, wrap
from rabbet.arrays.fast_path import fast
from rabbet.arrays.functions.manipulation import taken
from rabbet.arrays.handle import read, write
from rabbet.arrays.shard import shard
from rabbet.arrays.stateful import Stateful
from rabbet.base import dtypes
from rabbet.base.arguments import as_axis, as_int, as_ints, as_shape, as_size
from rabbet.base.dtypes import DType, as_dtype, float32, float64, int64, uint32, uint64
from rabbet.base.errors import DTypeError, RangeError, ShapeError, TraceError
from rabbet.base.sizes import Dim, Shape, product
from rabbet.graph.builder import thread
from rabbet.graph.interpreter import fold
from rabbet.graph.values import Const, Value, scalar
from rabbet.primitives import elementwise as ew
from rabbet.primitives import shapes
from rabbet.primitives.checks import require
from rabbet.primitives.indexing import gather
from rabbet.primitives.neural import counted
from rabbet.primitives.pointwise import astype, where, widened
from rabbet.primitives.random import threefry
from rabbet.primitives.reductions import cumulative_sum, reduce_max, reduce_sum
from rabbet.primitives.sorting import argsort

Options = ParamSpec("Options")
Drawn = TypeVar("Drawn")

_STRIDE = 0x9E3779B97F4A7C15  # odd, so the state visits all 2**64 keys before it repeats


class RandomState(Array):
    """The handle that holds a generator's key. `vmap` gives each row its own."""

    __slots__ = ()

    def __init__(self, key: Value) -> None:
        self._value = key if thread.trace is None else thread.trace.lift(key)


def next_key(state: RandomState) -> Value:
    """A key that no other draw gets."""
    return exclusively([state], lambda: _advance(state))


def _advance(state: RandomState) -> Value:
    key = read(state)
    write(state, key + _STRIDE)
    return key


def split_rows(state: RandomState, rows: Dim) -> Value:
    """Advance the state, and give a fresh one for each of `rows` rows."""
    return _bits(next_key(state), (rows,), _skipped((rows,)))


def _skipped(shape: Shape) -> Dim:
    """How many numbers the rows before this shard take of a draw."""
    if (rows := shard.get()) is None or not shape:
        return 0
    if "jit" in (transforms := rows.transforms()):
        raise TraceError(
            "a jitted function draws random numbers under a Shard that was entered outside "
            "it, and would keep that Shard's rows. Enter the Shard inside the function."
        )
    if "vmap" in transforms or not rows.length:  # The mapped axis is the first, and has skipped.
        return 0
    return rows.first * ((product(shape) + rows.length - 1) // rows.length)


def _bits(key: Value, shape: Shape, skipped: Dim = 0) -> Value:
    counter = astype(shapes.reshaped(shapes.iota(size=product(shape)), shape), uint64)
    if skipped != 0:
        counter = counter + counted(skipped, uint64)
    return threefry(key, counter)


def _unit(bits: Value, dtype: DType) -> Value:
    """Evenly spaced numbers in [0, 1) from the leading bits, as many as the dtype holds."""
    return _leading_bits(wrap(bits), dtype)._value


@fast(any_size=True)
def _leading_bits(array: Array, dtype: DType) -> Array:
    digits = {float64: 53, float32: 24, dtypes.float16: 11, dtypes.bfloat16: 8}[dtype]
    leading = astype(
        ew.right_shift(array._value, 64 - digits), int64 if digits > 31 else dtypes.int32
    )
    return wrap(astype(astype(leading, dtypes.accumulator(dtype)) * 2.0**-digits, dtype))


def _high_product(a: Value, b: Value) -> Value:
    """The upper 64 bits of a product of uint64s."""
    (a0, a1), (b0, b1) = ((x & 0xFFFFFFFF, ew.right_shift(x, 32)) for x in (a, b))
    middle = a1 * b0 + ew.right_shift(a0 * b0, 32)
    carry = a0 * b1 + (middle & 0xFFFFFFFF)
    return a1 * b1 + ew.right_shift(middle, 32) + ew.right_shift(carry, 32)


def _floating(dtype: Any) -> DType:
    dtype = float64 if dtype is None else as_dtype(dtype)
    if dtype not in dtypes.FLOAT:
        raise DTypeError(f"this distribution gives floating-point numbers, not {dtype}")
    return dtype


def _shape_for(size: Any, *parameters: Value) -> Shape:
    own = shapes.common_shape("random", *[parameter.shape for parameter in parameters])
    shape = own if size is None else as_shape(size, "size")
    if shapes.common_shape("random", own, shape) != shape:
        raise ShapeError(f"parameters of shape {own} do not fit the size {shape}")
    return shape


def _require(holds: Value, message: str) -> None:
    """Check a condition on a distribution's parameters, where their values are known."""
    known = fold(holds)
    if known is not None and not known.all():
        raise ShapeError(message)


def _scale(scale: Any, dtype: DType) -> Value:
    value = astype(as_value(scale), dtypes.accumulator(dtype))
    _require(~(value < 0), "scale must not be negative")
    return value


def _key_from(seed: Any) -> Value:
    if seed is None:
        if thread.trace is not None:
            raise TraceError(
                f"a generator with no seed is made inside {thread.trace.kind}, where it would "
                "repeat its numbers at every call. Make it outside, or use rb.random's functions."
            )
        entropy = os.urandom(8)
    elif isinstance(seed, Array) and seed.ndim == 0 and seed.dtype in dtypes.INTEGER:
        return threefry(astype(read(seed), uint64), 0)
    else:
        numbers = as_ints(seed, "seed", 0)
        if len(numbers) == 1 and numbers[0] < 2**64:
            return threefry(scalar(numbers[0], uint64), 0)
        text = ",".join(map(hex, numbers))
        entropy = hashlib.blake2b(text.encode(), digest_size=8).digest()
    return scalar(int.from_bytes(entropy, "little"), uint64)


def _whole(
    method: Callable[Concatenate["Generator", Options], Drawn],
) -> Callable[Concatenate["Generator", Options], Drawn]:
    """A draw that takes its turn among threads, and leaves the stream alone if it raises."""

    @functools.wraps(method)
    def draw(self: "Generator", /, *args: Options.args, **kwargs: Options.kwargs) -> Drawn:
        state = self._state
        if thread.trace is None:
            return exclusively([state], lambda: method(self, *args, **kwargs))
        before = read(state)
        try:
            return method(self, *args, **kwargs)
        except Exception:
            if read(state) is not before:
                write(state, before)
            raise

    return draw


class Generator(Stateful):
    """A stream of random numbers. Each call of a jitted function draws afresh from it.

    `seed` is an integer, a sequence of them, or None for one from the operating system. Floats
    are float64 unless `dtype` says otherwise. A distribution's parameters may be arrays, and
    gradients flow to `loc`, `scale`, `low` and `high`.
    """

    def __init__(self, seed: Any = None) -> None:
        self._state = RandomState(_key_from(seed))

    def seed(self, seed: Any = None) -> None:
        """Start the stream again from `seed`. Compiled functions that use it follow."""
        self._restart(_key_from(seed))

    def _restart(self, key: Value) -> None:
        write(self._state, key)
        if self is shared:
            child_streams.restart()

    @property
    def state(self) -> int:
        """The position in the stream. Set it to a value read earlier to go on from there."""
        return int(self._state)

    @state.setter
    def state(self, state: Any) -> None:
        number = as_int(state, "state")
        if not 0 <= number < 2**64:
            raise RangeError(f"a generator's state is from 0 to 2**64 - 1, not {number}")
        self._restart(scalar(number, uint64))

    def __deepcopy__(self, memo: Any) -> "Generator":
        return _resumed(self.state)

    def __reduce__(self) -> tuple[Any, ...]:
        return _resumed, (self.state,)

    @_whole
    def spawn(self, n_children: Any) -> list["Generator"]:
        """Generators whose streams are independent of this one and of each other."""
        count = as_int(n_children, "n_children", 0)
        return [Generator(wrap(shapes.identity(_advance(self._state)))) for _ in range(count)]

    def _draw(self, shape: Shape) -> Value:
        skipped = _skipped(shape)
        return _bits(_advance(self._state), shape, skipped)

    def _above_zero(self, shape: Shape, dtype: DType) -> Value:
        """Uniform in (0, 1), so that its logarithm is finite and negative."""
        wide = dtypes.accumulator(dtype)
        return ew.maximum(_unit(self._draw(shape), wide), np.finfo(wide).eps / 4)

    @_whole
    def random(self, size: Any = None, dtype: Any = None) -> Array:
        """Uniform numbers in [0, 1)."""
        dtype = _floating(dtype)
        return wrap(_unit(self._draw(_shape_for(size)), dtype))

    @_whole
    def uniform(
        self, low: Any = 0.0, high: Any = 1.0, size: Any = None, dtype: Any = None
    ) -> Array:
        """Uniform numbers between `low` and `high`."""
        dtype = _floating(dtype)
        wide = dtypes.accumulator(dtype)
        low, high = (astype(as_value(end), wide) for end in (low, high))
        unit = _unit(self._draw(_shape_for(size, low, high)), wide)
        return wrap(astype(unit * (high - low) + low, dtype))

    def _gaussian(self, shape: Shape, dtype: DType) -> Value:
        """Box and Muller's transform. For float32, the two halves of one draw are enough."""
        bits = self._draw(shape)
        if dtype == float64:
            turn, tail = _unit(bits, dtype), self._above_zero(shape, dtype)
        else:
            turn = _unit(bits, float32)
            low = astype(ew.right_shift(astype(bits, uint32), 1), dtypes.int32)
            tail = (astype(low, float32) + 0.5) * 2.0**-31
        return ew.sqrt(ew.log(tail) * -2) * ew.cos(turn * (2 * math.pi))

    @_whole
    def standard_normal(self, size: Any = None, dtype: Any = None) -> Array:
        """Normal numbers with mean 0 and standard deviation 1."""
        dtype = _floating(dtype)
        return wrap(astype(self._gaussian(_shape_for(size), dtype), dtype))

    @_whole
    def normal(
        self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None, dtype: Any = None
    ) -> Array:
        """Normal numbers with mean `loc` and standard deviation `scale`."""
        dtype = _floating(dtype)
        scale = _scale(scale, dtype)
        loc = astype(as_value(loc), scale.dtype)
        return wrap(
            astype(self._gaussian(_shape_for(size, loc, scale), dtype) * scale + loc, dtype)
        )

    @_whole
    def exponential(self, scale: Any = 1.0, size: Any = None, dtype: Any = None) -> Array:
        """Exponentially distributed numbers with mean `scale`."""
        dtype = _floating(dtype)
        scale = _scale(scale, dtype)
        return wrap(
            astype(ew.log(self._above_zero(_shape_for(size, scale), dtype)) * -scale, dtype)
        )

    @_whole
    def gumbel(
        self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None, dtype: Any = None
    ) -> Array:
        """Gumbel numbers. The argmax of logits plus these is a draw from their softmax."""
        dtype = _floating(dtype)
        scale = _scale(scale, dtype)
        loc = astype(as_value(loc), scale.dtype)
        unit = self._above_zero(_shape_for(size, loc, scale), dtype)
        return wrap(astype(loc - ew.log(-ew.log(unit)) * scale, dtype))

    @_whole
    def integers(
        self,
        low: Any,
        high: Any = None,
        size: Any = None,
        dtype: Any = int64,
        endpoint: bool = False,
    ) -> Array:
        """Integers from `low` up to `high`, or from 0 up to `low`; `endpoint` includes the end.

        Each value's probability is within 2**-64 of an equal share.
        """
        dtype = as_dtype(dtype)
        if dtype not in dtypes.INTEGER | dtypes.BOOL:
            raise DTypeError(f"integers: dtype must be an integer type or bool, not {dtype}")
        low, high = (0, low) if high is None else (low, high)
        first, last = _bound(low, 0, dtype, "low"), _bound(high, not endpoint, dtype, "high")
        _require(first <= last, f"integers: low must be {'at most' if endpoint else 'below'} high")
        bits = self._draw(_shape_for(size, first, last))
        first = astype(first, uint64)
        count = astype(last, uint64) - first + 1  # wraps to 0 for the full 64-bit range
        return wrap(
            astype(first + where(ew.equal(count, 0), bits, _high_product(bits, count)), dtype)
        )

    @_whole
    def permutation(self, x: Any, axis: Any = 0) -> Array:
        """`x` in a random order along `axis`; for an integer, a random order of `arange(x)`."""
        population = _population(x)
        axis = as_axis(axis, population.ndim)
        order = _ranked(_bits(_advance(self._state), (population.shape[axis],)))
        return wrap(taken(population, order, axis))

    @_whole
    def shuffle(self, x: Array, axis: Any = 0) -> None:
        """Put an array in a random order along `axis`, in place."""
        if not isinstance(x, Array) or x.ndim == 0:
            raise DTypeError("shuffle changes a Rabbet array in place. For others use permutation.")
        x[...] = self.permutation(x, axis)

    @_whole
    def choice(
        self, a: Any, size: Any = None, replace: bool = True, p: Any = None, axis: Any = 0
    ) -> Array:
        """Items of `a` along `axis`, or of `arange(a)`: equally likely, or with chances `p`."""
        population, shape = _population(a), _shape_for(size)
        axis = as_axis(axis, population.ndim)
        count, wanted = population.shape[axis], product(shape)
        enough = wanted if not replace else int(wanted != 0)
        if isinstance(count, int) and isinstance(enough, int) and count < enough:
            raise ShapeError(f"choice: cannot take {wanted} of {count} items (replace={replace})")
        chances = None if p is None else _probabilities(p, count, enough)
        if not replace:
            race = _bits(_advance(self._state), (count,))
            if chances is not None:
                # Exponential waiting times end in the order of successive weighted draws.
                race = -ew.log(ew.maximum(_unit(race, float64), 2.0**-55)) / chances
            index = shapes.reshaped(shapes.slice_axis(_ranked(race), 0, 0, wanted), shape)
        elif chances is None:
            index = astype(_high_product(self._draw(shape), counted(count, uint64)), int64)
        else:
            index = _bucket(chances, _unit(self._draw(shape), float64))
        return wrap(taken(population, index, axis))

    @_whole
    def categorical(self, logits: Any, size: Any = None, *, axis: Any = -1) -> Array:
        """Indices along `axis`, with the chances `softmax(logits, axis)`: one for each row.

        A `size` is the result's shape, to which the shape of the rows must broadcast. A logit of
        -inf is never drawn. A row with a NaN, a +inf or only -inf raises, under `jit` too.
        """
        weights = _weights(logits, axis)
        shape = _shape_for(size, shapes.full(weights.shape[:-1], 0, int64))
        return wrap(_bucket(weights, _unit(self._draw(shape), float64)))


def _bound(bound: Any, less: int, dtype: DType, name: str) -> Value:
    """An end of a range of integers, lowered by `less`, in the range's dtype."""
    if not isinstance(bound, Array | np.ndarray | list | tuple):
        bound = (
            as_size(bound, name, None) if hasattr(bound, "_rabbet_size") else as_int(bound, name)
        )
    if isinstance(bound, int):
        extremes = [bound]
        value: Value = scalar((bound - less) % 2**64, uint64)
    else:
        value = as_value(bound) if hasattr(bound, "__len__") else counted(bound, int64)
        if value.dtype not in dtypes.INTEGER:
            raise DTypeError(f"integers: {name} must hold integers, not {value.dtype}")
        known = fold(value) if isinstance(value, Const) else None
        extremes = [] if known is None or not known.size else [int(known.min()), int(known.max())]
        value = astype(value, uint64) - int(less)
    least, most = (0, 1) if dtype in dtypes.BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for number in extremes:
        if less and number == least:
            raise ShapeError("integers: low must be below high")
        if not least <= number - less <= most:
            raise RangeError(f"integers: {name} is {number}, which is out of range for {dtype}")
    return astype(value, dtype)


def _population(items: Any) -> Value:
    if isinstance(items, list | tuple | range) or getattr(items, "ndim", 0) > 0:
        return as_value(list(items) if isinstance(items, range) else items)
    return shapes.iota(size=as_size(items, "the number of items"))


def _probabilities(p: Any, count: Dim, wanted: Dim) -> Value:
    given = as_value(p)
    if given.shape != (count,):
        raise ShapeError(f"choice: p has shape {given.shape}, but there are {count} items")
    chances = astype(given, float64)
    slack = 0.02 if given.dtype in dtypes.HALF else 1e-4
    _require(chances >= 0, "choice: probabilities must be numbers that are not negative")
    _require(ew.abs_(reduce_sum(chances, axes=(0,)) - 1) < slack, "choice: p must sum to 1")
    possible = reduce_sum(astype(chances > 0, int64), axes=(0,))
    _require(possible >= counted(wanted, int64), "choice: too few items have a chance above zero")
    return shapes.stop_gradient(chances)


def _weights(logits: Any, axis: Any) -> Value:
    """Numbers in proportion to the softmax, along the last axis, in float64."""
    given = as_value(logits)
    if given.dtype in dtypes.COMPLEX:
        raise DTypeError(f"categorical: logits must be real, not {given.dtype}")
    last = given.ndim - 1
    x = shapes.move_axis(widened(inexact(given)), as_axis(axis, given.ndim), last)
    if x.shape[-1] == 0:
        raise ShapeError(f"categorical: logits of shape {given.shape} have no categories")
    x = shapes.stop_gradient(x)
    top = reduce_max(x, axes=(last,))
    message = "categorical: a row of logits has a NaN or +inf, or nothing but -inf"
    require(ew.abs_(top) < math.inf, message=message)
    return astype(ew.exp(x - shapes.reshaped(top, (*top.shape, 1))), float64)


def _bucket(chances: Value, unit: Value) -> Value:
    """For each number in [0, 1), the first item of its row whose running share is above it."""
    *rows, count = chances.shape
    axis, last = len(rows), counted(count - 1, int64)
    totals = cumulative_sum(chances, axis=axis, reverse=False)
    point = unit * shapes.reshaped(shapes.slice_axis(totals, axis, count - 1, 1), tuple(rows))
    if point.shape == tuple(rows):  # With one draw from each row, counting costs no more.
        passed = totals <= shapes.reshaped(point, (*rows, 1))
        return reduce_sum(astype(passed, int64), axes=(axis,))
    row = [shapes.broadcast_to(shapes.positions(tuple(rows), n), point.shape) for n in range(axis)]
    found, every = shapes.full(point.shape, 0, int64), tuple(range(axis + 1))
    for bit in reversed(range(count.bit_length() if isinstance(count, int) else 40)):
        further = ew.minimum(found + (1 << bit), last)
        passed = gather(totals, *row, ew.maximum(further - 1, 0), axes=every) <= point
        found = where(passed, further, found)
    return found


def _ranked(keys: Value) -> Value:
    return argsort(keys, descending=False)


def _resumed(state: int) -> Generator:
    generator = Generator(0)
    generator.state = state
    return generator


def default_rng(seed: Any = None) -> Generator:
    """A new Generator from a seed; a Generator is returned as it is."""
    return seed if isinstance(seed, Generator) else Generator(seed)


# The stream behind the functions below, new layers' weights, and dropout.
shared = Generator()

seed, random, uniform, integers = shared.seed, shared.random, shared.uniform, shared.integers
normal, standard_normal = shared.normal, shared.standard_normal
exponential, gumbel, categorical = shared.exponential, shared.gumbel, shared.categorical
permutation, shuffle, choice = shared.permutation, shared.shuffle, shared.choice


def get_state() -> int:
    """The position in the stream that `rb.random`'s functions, new layers and dropout draw from."""
    return shared.state


def set_state(state: Any) -> None:
    """Go on from a position that `get_state` gave."""
    shared.state = state
