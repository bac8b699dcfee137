"""Faults that array libraries have had, and others of the same kinds, with the right values."""

import operator

import numpy as np

import rabbet as rb
import rabbet.nn.functional as F

inf, nan = np.inf, np.nan


def maker(dtype):
    return lambda *numbers: np.array(numbers, dtype)


f16, bf16, f32, f64, c64 = map(maker, ["float16", rb.bfloat16, "float32", "float64", "complex64"])
b, i8, i32, i64, u8, u64 = map(maker, ["bool", "int8", "int32", "int64", "uint8", "uint64"])


def shifted(x):
    x[1:] = x[:-1]
    return x


def sliced_by_numpy_integers(x):
    return x[np.int64(1) :].reshape(np.uint8(2), np.int32(2)).sum(np.int64(0))


# A function, its operands, and its result.
ROWS = {
    "numpy integers as sizes": (sliced_by_numpy_integers, f32(0, 1, 2, 3, 4), f32(4, 6)),
    "narrow sizes do not wrap": (
        lambda x: rb.broadcast_to(x, u8(200, 200)).sum(i8(0, 1))[None],
        i32(1),
        i64(40000),
    ),
    "float64 constant": (lambda x: x * 0.7, f64(3), f64(2.0999999999999996)),
    "float32 constant": (lambda x: x * (2 / 3), f32(1), f32(0.6666666865348816)),
    "wide product": (lambda: rb.arange(3) * 2_000_000_000, i64(0, 2 * 10**9, 4 * 10**9)),
    "largest uint64": (lambda x: x.at[0].set(2**64 - 1), u64(0), u64(2**64 - 1)),
    "large uint64 in a list": (lambda: rb.asarray([1, 2**64 - 1], rb.uint64), u64(1, 2**64 - 1)),
    "uint8 wraps before dividing": (lambda x: (x + x) // 2, u8(200), u8(72)),
    "int8 wraps before comparing": (lambda x: x + 1 > x, i8(127), b(False)),
    "bounds beyond uint8": (lambda x: rb.concat([x < 300, x > -1]), u8(100), b(True, True)),
    "bounds beyond int64": (lambda x: rb.concat([x < 2**70, x == 2**63]), i64(1), b(True, False)),
    "signed against uint64": (operator.lt, i64(-1, 2**63 - 1), u64(0, 2**63), b(True, True)),
    "negative to uint8": (lambda x: x.astype(rb.uint8), f32(-3), u8(0)),
    "nan and large to int32": (lambda x: x.astype(rb.int32), f32(nan, 3e9), i32(0, 2**31 - 1)),
    "infinities to int64": (lambda x: x.astype(int), f16(inf, -inf), i64(2**63 - 1, -(2**63))),
    "floor division": (operator.floordiv, i32(-9, 9), i32(4, -4), i32(-3, -3)),
    "remainder": (operator.mod, i32(-9, 9), i32(4, -4), i32(3, -3)),
    "division by zero": (operator.floordiv, i32(5, 0), i32(0, 0), i32(0, 0)),
    "least integer by -1": (
        lambda x: rb.concat([x // -1, x % -1]),
        i32(-(2**31)),
        i32(-(2**31), 0),
    ),
    "float floor division": (operator.floordiv, f32(2), f32(0.2), f32(9)),
    "long shifts": (lambda x: rb.concat([x << 33, x >> 33]), i32(-5), i32(0, -1)),
    "relu keeps nan": (F.relu, f32(nan, -2), f32(nan, 0)),
    "clip keeps nan": (lambda x: rb.clip(x, 0, 1), f32(nan, -2), f32(nan, 0)),
    "max keeps nan": (lambda x: rb.stack([x.max(), x.min()]), f32(1, nan, 9), f32(nan, nan)),
    "first nan": (lambda x: rb.stack([x.argmax(), x.argmin()]), f32(1, nan, 9, nan), i64(1, 1)),
    "times zero": (lambda x: x * 0, f32(inf, nan, -2), f32(nan, nan, -0.0)),
    "matmul by zero": (lambda x, y: x[None] @ y[None], f32(0), f32(inf, 1), f32([nan, 0])),
    "plus zero": (lambda x: 1 / (x + 0.0), f32(-0.0), f32(inf)),
    "minus itself": (lambda x: x - x, f32(inf, 1), f32(nan, 0)),
    "true division": (lambda x: x / 41, f32(41, 82), f32(1, 2)),
    "subnormal compares": (lambda x: x > 0, f32(1e-41), b(True)),
    "subnormal logarithm": (lambda x: abs(rb.log(x) + 94.40602) < 4e-5, f32(1e-41), b(True)),
    "one rounding": (lambda x: x.astype("float16"), f64(1 + 2**-11 + 2**-30), f16(1.0009765625)),
    "narrowing is kept": (lambda x: x.astype("float16").astype("float32"), f32(2049), f32(2048)),
    "float16 sum": (lambda x: x.sum(keepdims=True), np.ones(3000, "float16"), f16(3000)),
    "bfloat16 sum": (lambda x: x.sum(keepdims=True), np.ones(1000, rb.bfloat16), bf16(1000)),
    "float16 mean": (lambda x: x.mean(keepdims=True), np.full(300, 1000, "float16"), f16(1000)),
    "running half sum": (lambda x: x.cumsum()[-1:], np.ones(1000, rb.bfloat16), bf16(1000)),
    "half product": (lambda x: x[None] @ x, np.ones(3000, "float16"), f16(3000)),
    "big-endian": (lambda x: x + 1, np.array([1, 258], ">i4"), i32(2, 259)),
    "overlap": (shifted, i32(1, 2, 3, 4, 5), i32(1, 1, 2, 3, 4)),
    "repeated adds": (lambda x, y: x.at[[1, 1, 1]].add(y), i8(0, 0), i8(100, 100, 100), i8(0, 44)),
    "branch not taken": (
        rb.grad(lambda x: rb.where(x > 0, rb.sqrt(x), 2 * x).sum()),
        f32(-9, 4),
        f32(2, 0.25),
    ),
    "norm at zero": (rb.grad(lambda x: rb.linalg.vector_norm(x) ** 2), f32(0, 0), f32(0, 0)),
    "gradient's dtype": (rb.grad(lambda x: (x * np.float64(3)).sum()), f16(1), f16(3)),
    "numpy scalars are not weak": (lambda x: np.float64(2) * x, f32(1), f64(2)),
    "python complex is weak": (lambda x: x * 1j, f32(1), c64(1j)),
    "the two halves": (operator.add, f16(1), bf16(1), f32(2)),
    "bfloat16 stays": (lambda x, y: x * 0.5 + y, bf16(1), i8(1), bf16(1.5)),
    "every key masked": (
        lambda ones, v, mask: F.scaled_dot_product_attention(ones, ones, v, mask),
        f32([1], [1]),
        f32([2], [4]),
        b([True, True], [False, False]),
        f32([3], [0]),
    ),
    "integer ceil": (rb.ceil, i64(2**62 + 1), i64(2**62 + 1)),
}
