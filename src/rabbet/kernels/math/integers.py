"""Integer operations with NumPy's results, for operands at which the machine's are undefined."""

from rabbet.base import dtypes
from rabbet.kernels.ir import Reg
from rabbet.kernels.math.floats import bits_of, like, select
from rabbet.primitives.random import KEY_PARITY, ROTATIONS


def absolute(x: Reg) -> Reg:
    return select(x < 0, -x, x) if x.dtype in dtypes.SIGNED else x


def floor_divmod(a: Reg, b: Reg) -> tuple[Reg, Reg]:
    """Both are 0 where b is."""
    signed = a.dtype in dtypes.SIGNED
    # x86 traps on x / 0 and on INT_MIN / -1, so neither divisor reaches the divide.
    avoided = b.eq(0) | b.eq(-1) if signed else b.eq(0)
    divisor = b if b.number is not None and b.number > 0 else select(avoided, 1, b)
    quotient = a.builder.op("div", a, divisor)
    rest = a - quotient * divisor
    if signed:
        short = rest.ne(0) & ((rest ^ b) < 0)
        quotient, rest = select(short, quotient - 1, quotient), select(short, rest + b, rest)
    return select(avoided, a * b, quotient), rest


def _shift_count(count: Reg) -> tuple[Reg, Reg]:
    """Whether any bit is kept, and a count that is safe to shift by."""
    width = 8 * count.dtype.itemsize
    kept = bits_of(count) < width
    return kept, select(kept, count, width - 1)


def left_shift(x: Reg, count: Reg) -> Reg:
    kept, safe = _shift_count(count)
    return select(kept, x << safe, 0)


def right_shift(x: Reg, count: Reg) -> Reg:
    kept, safe = _shift_count(count)
    return x >> safe if x.dtype in dtypes.SIGNED else select(kept, x >> safe, 0)


def power(x: Reg, y: Reg) -> Reg:
    """By repeated squaring. The exponent is read as unsigned."""
    b = x.builder
    if y.number is not None:
        result = like(x, 1)
        for bit in f"{y.number % (1 << 8 * y.dtype.itemsize):b}":
            result = result * result * (x if bit == "1" else 1)
        return result
    lanes = max(x.lanes, y.lanes)
    total, square, rest = (b.variable(b.splat(r, lanes)) for r in (like(x, 1), x, bits_of(y)))
    with b.repeat():
        bits, factor = b.get(rest), b.get(square)
        b.leave_unless(b.any(bits.ne(0)))
        b.set(total, b.get(total) * select((bits & 1).ne(0), factor, 1))
        b.set(square, factor * factor)
        b.set(rest, bits >> 1)
    return b.get(total)


def _words(x: Reg) -> tuple[Reg, Reg]:
    return x.convert(dtypes.uint32), (x >> 32).convert(dtypes.uint32)


def threefry(key: Reg, counter: Reg) -> Reg:
    (low, high), (x, y) = _words(key), _words(counter)
    schedule = (low, high, low ^ high ^ KEY_PARITY)
    x, y = x + low, y + high
    for group in range(1, 6):
        for rotation in ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = (y << rotation | y >> 32 - rotation) ^ x
        x, y = x + schedule[group % 3], y + (schedule[(group + 1) % 3] + group)
    return x.convert(dtypes.uint64) | y.convert(dtypes.uint64) << 32
