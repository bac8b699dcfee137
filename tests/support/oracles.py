"""What each elementwise primitive must give, from NumPy and mpmath alone.

One that has a NumPy namesake is held to that, and needs no line here: bit for bit if it is in
EXACT, and otherwise within 4 ULP.
"""

import mpmath
import numpy as np
import scipy.special
from support import special
from support.edges import widened

from rabbet.base import dtypes

EXACT = {
    *("add", "subtract", "multiply", "divide", "sqrt", "floor_divide", "remainder", "chain"),
    *("negative", "abs", "sign", "maximum", "minimum", "relu", "copysign", "nextafter", "where"),
    *("floor", "ceil", "trunc", "round", "real", "imag", "conj", "make_complex"),
}


_IN_MPMATH = {
    "log2": lambda x: mpmath.log(x, 2),
    "logaddexp": lambda a, b: max(a, b) + mpmath.log1p(mpmath.exp(-abs(a - b))),
    "power": lambda a, b: mpmath.exp(b * mpmath.log(abs(a))) * (-1 if a < 0 and b % 2 else 1),
}


def by_mpmath(name, *operands):
    """A real function's values. At zeros, infinities and NaNs, and outside its domain, NumPy's."""
    operands = [x.astype(float) for x in operands]
    rough, function = oracle(name)(*operands), _IN_MPMATH.get(name) or getattr(mpmath, name)
    usual = np.isfinite(operands) & (np.not_equal(operands, 0) | (name == "logaddexp"))
    usual, truth = usual.all(0) & ~np.isnan(rough), rough.astype(object)
    with mpmath.workdps(30):
        rows = zip(*[map(mpmath.mpf, x[usual].tolist()) for x in operands])
        truth[usual] = [function(*row) for row in rows]
    return truth


def _threefry(key, counter):
    """The cipher as its paper gives it, on Python's integers."""

    def one(key, counter):
        words = [key % 2**32, key >> 32]
        words.append(0x1BD11BDA ^ words[0] ^ words[1])
        x, y = counter % 2**32 + words[0], ((counter >> 32) + words[1]) % 2**32
        for step in range(20):
            turn = (13, 15, 26, 6, 17, 29, 16, 24)[step % 8]
            x = (x + y) % 2**32
            y = (y << turn | y >> 32 - turn) % 2**32 ^ x
            if step % 4 == 3:
                k = step // 4 + 1
                x, y = (x + words[k % 3]) % 2**32, (y + words[(k + 1) % 3] + k) % 2**32
        return x | y << 32

    return np.array(list(map(one, key.tolist(), counter.tolist())), np.uint64)


@np.errstate(all="ignore")
def cast(x, dtype):
    """NumPy's cast, but that a float saturates as an integer, and NaN gives 0."""
    if x.dtype in dtypes.COMPLEX and dtype in dtypes.REAL:
        x = x.real
    if x.dtype in dtypes.FLOAT and dtype in dtypes.INTEGER:
        info = np.iinfo(dtype)
        numbers = x.astype(np.float64).tolist()
        return np.array(
            [int(min(max(n, info.min), info.max)) if n == n else 0 for n in numbers], dtype
        )
    if dtype == dtypes.bfloat16:
        # ml_dtypes 0.6 goes through float32, and so rounds twice.
        wide = (x.astype(np.float32) if x.dtype in dtypes.HALF else x).astype(np.float64)
        if x.dtype in dtypes.INTEGER:  # of which float64 would round the longest
            wide = np.array([float(mpmath.mpf(n, prec=8)) for n in x.tolist()])
        exponent = np.maximum(np.frexp(wide)[1], -125) - 8
        x = np.ldexp(np.rint(np.ldexp(wide, -exponent)), exponent).astype(np.float32)
    # ml_dtypes has no cast between the two half types.
    return (x.astype(np.float32) if x.dtype in dtypes.HALF else x).astype(dtype)


def _through_float32(function):
    """bfloat16 behaves as NumPy's float16 does, and ml_dtypes differs in a few corners."""

    def compute(*arrays):
        if arrays[0].dtype != dtypes.bfloat16:
            return function(*arrays)
        return function(*[x.astype(np.float32) for x in arrays]).astype(dtypes.bfloat16)

    return compute


_OWN = {
    "relu": lambda x: np.where(x <= 0, np.zeros_like(x), x),
    "chain": lambda g, d: np.where(g == 0, g, g * d),
    "make_complex": lambda a, b: np.stack([a, b], axis=1).view(f"c{2 * a.itemsize}").ravel(),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": lambda x: scipy.special.erf(x),
    **{name: special.oracle(name) for name in special.TRUTHS},
    "threefry": _threefry,
    "round": np.rint,
    # C's and the standard's rule for two zeros, which NumPy follows for float16 only from 2.5.
    "nextafter": lambda a, b: np.where((a == 0) & (b == 0), b, np.nextafter(a, b)),
    **{name: _through_float32(getattr(np, name)) for name in ("sign", "floor_divide", "remainder")},
}


def oracle(name):
    """The function, or None where nobody has said what the primitive should give."""
    return _OWN.get(name) or getattr(np, name, None)


@np.errstate(all="ignore")
def floor(name, x):
    """The magnitude below which the unit of error stops shrinking, at each first operand.

    Left of 0, gammaln and digamma have zeros, at which the two terms of their reflection cancel.
    """
    if name not in ("gammaln", "digamma"):
        return int(name == "logaddexp")
    x = x.astype(float)
    terms = np.nan_to_num(2 * abs(getattr(scipy.special, name)(1 - x)), nan=0, posinf=0)
    return np.where(x < 0, np.maximum(terms, 1), 0)


def arity(name):
    function = getattr(np, name, None) if name != "round" else np.rint
    if isinstance(function, np.ufunc):
        return function.nin
    return 1 if name in ("real", "imag") else _OWN[name].__code__.co_argcount


@np.errstate(all="ignore")
def true_values(name, *operands):
    """An inexact function, with more bits than its operands have."""
    wide, is_double = [widened(x) for x in operands], operands[0].dtype == dtypes.float64
    if name in special.TRUTHS:
        return oracle(name)(*operands).astype(object if is_double else float)
    if name == "erf" or (is_double and np.finfo(wide[0].dtype).nmant == 52):
        return by_mpmath(name, *operands).astype(object if is_double else float)
    if name == "log1p" and wide[0].dtype.kind == "c":
        z = wide[0]  # NumPy's rounds 1 + z
        return np.where(abs(z) < 0.25, 2 * np.arctanh(z / (2 + z)), np.log1p(z))
    if name == "expm1" and wide[0].dtype.kind == "c":
        z, truth = wide[0], np.expm1(wide[0])  # NumPy's multiplies an overflow by sin(0)
        np.copyto(truth.imag, z.imag, where=np.isfinite(z) & (z.imag == 0))
        return truth
    if name == "power" and wide[0].dtype.kind == "f":
        # glibc's long double pow takes -2**63 for a positive number beside an infinite base.
        return np.where(
            np.isinf(wide[0]), np.power(*[x.astype(float) for x in wide]), np.power(*wide)
        )
    return oracle(name)(*wide)
