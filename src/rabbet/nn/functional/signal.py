"""The short-time Fourier transform, its inverse and their windows, with PyTorch's arguments."""

import math
from typing import Any

from rabbet import arrays as rb
from rabbet import fft
from rabbet.arrays import Array
from rabbet.arrays.convert import as_value, inexact
from rabbet.arrays.core import wrap
from rabbet.arrays.named import shown
from rabbet.base import dtypes
from rabbet.base.arguments import as_int, as_size
from rabbet.base.dtypes import DType
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.base.sizes import greatest, least
from rabbet.nn.functional.blocks import folded, unfolded
from rabbet.nn.functional.operands import check_option, fitting
from rabbet.nn.functional.padding import NUMPY_MODES, pad
from rabbet.nn.lazy import layer_dtype
from rabbet.primitives.checks import require
from rabbet.primitives.pointwise import widened
from rabbet.primitives.windows import Window

_LEAST_OVERLAP = 1e-11  # of the squared windows, as in PyTorch


def cosine_sum(size: Any, periodic: int, dtype: DType, *weights: float) -> Array:
    """The sum over k of weights[k] cos(k phase)."""
    phase = rb.arange(size, dtype=dtypes.float64) * math.tau / (size if periodic else size - 1)
    terms = (weight * rb.cos(k * phase) for k, weight in enumerate(weights[1:], 1))
    return rb.astype(sum(terms) + weights[0], dtype)


def hamming_window(
    window_length: Any,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    *,
    dtype: Any = None,
    device: Any = None,
) -> Array:
    """alpha - beta cos(phase) over one period. Unless `periodic`, both its ends are included."""
    size, chosen = shown(as_size(window_length, "window_length")), layer_dtype(dtype)
    if chosen not in dtypes.FLOAT:
        raise DTypeError(f"a window needs a real floating dtype, not {chosen}")
    window = rb.where(size == 1, 1, cosine_sum(size, periodic, chosen, alpha, -beta))
    return rb.asarray(window, device=device)


def hann_window(
    window_length: Any, periodic: bool = True, *, dtype: Any = None, device: Any = None
) -> Array:
    """`hamming_window` with alpha and beta of one half: the usual window for `stft`."""
    return hamming_window(window_length, periodic, 0.5, 0.5, dtype=dtype, device=device)


def _frames(name: str, n_fft: Any, hop_length: Any) -> Window:
    size = as_int(n_fft, f"{name}: n_fft", 1)
    hop = as_int(size // 4 if hop_length is None else hop_length, f"{name}: hop_length", 1)
    return Window.tiling((size,))._replace(stride=(hop,))


def _taper(name: str, window: Any, win_length: Any, size: int, signal: DType) -> Array:
    """The window in the middle of a frame, at the signal's precision."""
    length = size if win_length is None else as_int(win_length, f"{name}: win_length", 1)
    if length > size:
        raise ShapeError(f"{name}: win_length {length} is above n_fft {size}")
    dtype = dtypes.real_part(signal)
    given = as_value(rb.ones(length, dtype) if window is None else window)
    if given.dtype in dtypes.COMPLEX:
        dtype = dtypes.promote_pair(dtype, dtypes.complex64)
    taper = wrap(fitting(name, "the window", given, (length,), dtype))
    return rb.pad(taper, ((size - length) // 2, (size - length + 1) // 2))


def spectrum(signal: Array, length: Any, axis: int, onesided: int, norm: Any = None) -> Array:
    if onesided and signal.dtype in dtypes.COMPLEX:
        raise ShapeError("only a real signal has a one-sided spectrum. Turn onesided off.")
    return (fft.rfft if onesided else fft.fft)(signal, length, axis, norm)


def stft(
    input: Any,
    n_fft: Any,
    hop_length: Any = None,
    win_length: Any = None,
    window: Any = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
) -> Array:
    """The spectra (..., frequencies, frames) of frames of `n_fft` samples of signals (..., L).

    Frames start `hop_length` apart, by default n_fft // 4, and are multiplied by `window`. With
    `center`, the signal is first padded by half a frame. A real signal gives the frequencies that
    are not negative, unless `onesided` is False. The result is complex, or if `return_complex` is
    False has a last axis for the two parts.
    """
    x, frames = wrap(widened(inexact(as_value(input)))), _frames("stft", n_fft, hop_length)
    check_option("stft", "pad_mode", pad_mode, "constant", *NUMPY_MODES)
    if not x.ndim:
        raise ShapeError("stft: the input must have shape (..., samples), not ()")
    taper = _taper("stft", window, win_length, frames.taps, x.dtype)
    if center:
        x = pad(x, (frames.taps // 2,) * 2, pad_mode)
    if isinstance(x.shape[-1], int) and x.shape[-1] < frames.taps:
        raise ShapeError(f"stft: n_fft is {frames.taps}, but there are only {x.shape[-1]} samples")
    tapered = wrap(unfolded("stft", as_value(x), frames)).mT * taper
    half = tapered.dtype not in dtypes.COMPLEX if onesided is None else onesided
    y = spectrum(tapered, None, -1, half, "ortho" if normalized else None).mT
    return y if return_complex is None or return_complex else rb.stack([y.real, y.imag], axis=-1)


def istft(
    input: Any,
    n_fft: Any,
    hop_length: Any = None,
    win_length: Any = None,
    window: Any = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Array:
    """The signal whose `stft`, with the same arguments, is nearest to these complex spectra.

    It is cut to `length` samples, or filled with zeros. The windows must cover all of it.
    """
    x, frames = rb.asarray(input), _frames("istft", n_fft, hop_length)
    if x.dtype not in dtypes.COMPLEX:
        raise DTypeError(f"istft takes complex spectra, not {x.dtype}. Join the parts with 1j.")
    size, shape = frames.taps, as_value(x).shape
    half = shape[-2:-1] != (size,) if onesided is None else onesided
    bins = size // 2 + 1 if half else size
    if shape[-2:-1] != (bins,) or shape[-1] == 0:
        raise ShapeError(f"istft: n_fft {size} needs shape (..., {bins}, frames), not {shape}")
    taper = _taper("istft", window, win_length, size, x.dtype)
    if half if return_complex else taper.dtype in dtypes.COMPLEX:
        raise ShapeError(
            "istft: a one-sided spectrum gives a real signal, and a complex window a complex one. "
            "Set return_complex to match."
        )
    norm = "ortho" if normalized else None
    pieces = (fft.ifft if return_complex else fft.irfft)(x.mT, size, -1, norm) * taper
    weights = rb.broadcast_to((taper * taper)[:, None], (size, x.shape[-1]))
    whole, start = size + frames.stride[0] * (shape[-1] - 1), size // 2 if center else 0
    wanted = whole - 2 * start if length is None else as_size(length, "istft: length")
    count = least(wanted, whole - start)
    signal, overlap = (
        wrap(folded("istft", as_value(each), frames, (whole,)))[..., start : shown(start + count)]
        for each in (pieces.mT, weights)
    )
    message = "istft: the windows leave a gap. Use a smaller hop_length, or center=True."
    require(as_value(abs(overlap) >= _LEAST_OVERLAP), message=message)
    return rb.pad(signal / overlap, {-1: (0, shown(greatest(wanted - count, 0)))})
