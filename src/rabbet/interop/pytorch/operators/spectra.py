"""The short-time Fourier transform, and what models do to its complex results.

No other operator may take or give a complex tensor, and none crosses to or from PyTorch. So lazy
conjugates never arise, and nor does the question of how a complex gradient is stored.
"""

from typing import Any

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.interop.pytorch.operators import creation, shapes
from rabbet.interop.pytorch.operators.table import Scalar, Table
from rabbet.nn import functional as F
from rabbet.primitives.elementwise import make_complex

FROM_REAL = {"stft", "complex", "polar", "view_as_complex"}
_MOVING = "view.default reshape _unsafe_view flatten unflatten squeeze unsqueeze expand permute"
_MOVING += " transpose t slice select unbind clone contiguous alias detach"
_BOTH = shapes.table | creation.table
table = Table({name: _BOTH[name] for name in _MOVING.split()})


@table("stft")
def _stft(
    x: Array,
    n_fft: int,
    hop_length: int | None,
    win_length: int | None,
    window: Array | None,
    normalized: bool,
    onesided: bool | None,
    return_complex: bool | None,
    center: bool = False,
    pad_mode: str = "reflect",
) -> Array:
    frames = n_fft, hop_length, win_length, window
    return F.stft(x, *frames, center, pad_mode, normalized, onesided, return_complex)


def _fake_signal(arguments: dict[str, Any]) -> Any:
    x, size, length = arguments["self"], arguments["n_fft"], arguments["length"]
    if length is None:
        hop = arguments["hop_length"] or size // 4
        length = hop * (x.shape[-1] - 1) + (size % 2 if arguments["center"] else size)
    dtype = x.dtype if arguments["return_complex"] else x.dtype.to_real()
    return x.new_empty((*x.shape[:-2], length), dtype=dtype)


@table("istft", fake=_fake_signal)
def _istft(
    x: Array,
    n_fft: int,
    hop_length: int | None,
    win_length: int | None,
    window: Array | None,
    center: bool,
    normalized: bool,
    onesided: bool | None,
    length: Scalar,
    return_complex: bool,
) -> Array:
    frames = n_fft, hop_length, win_length, window
    return F.istft(x, *frames, center, normalized, onesided, length, return_complex)


@table("complex")
def _complex(real: Array, imag: Array) -> Array:
    """`1j * imag` would make NaN of an infinity, and lose the sign of a zero."""
    return wrap(make_complex(*map(as_value, rb.broadcast_arrays(real, imag))))


@table("polar")
def _polar(size: Array, angle: Array) -> Array:
    return size * rb.exp(1j * angle)


@table("view_as_complex")
def _joined(x: Array) -> Array:
    return _complex(x[..., 0], x[..., 1])


@table("view_as_real")
def _parts(x: Array) -> Array:
    return rb.stack([x.real, x.imag], axis=-1)


@table("abs")
def _magnitude(x: Array) -> Array:
    return abs(x)


@table("angle")
def _angle(x: Array) -> Array:
    return rb.angle(x)


@table("mul")
def _multiply(x: Array, other: Array | Scalar) -> Array:
    return x * other


@table("div.Tensor div.Scalar")
def _divide(x: Array, other: Array | Scalar) -> Array:
    return x / other


@table("add")
def _add(x: Array, other: Array | Scalar) -> Array:
    return x + other


@table("sub")
def _subtract(x: Array, other: Array | Scalar) -> Array:
    return x - other
