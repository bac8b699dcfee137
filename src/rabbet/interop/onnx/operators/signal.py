"""Fourier transforms and their windows. A last axis holds the real and any imaginary part."""

from rabbet import arrays as rb
from rabbet import fft
from rabbet.arrays import Array
from rabbet.base import dtypes
from rabbet.base.arguments import as_axis, as_int
from rabbet.base.dtypes import DType
from rabbet.base.errors import ShapeError
from rabbet.interop.arithmetic import cast, widened
from rabbet.interop.onnx.operators.table import Buffer, Int, Table
from rabbet.nn.functional.signal import cosine_sum, spectrum, stft

table = Table()


def _signal(x: Array) -> Array:
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise ShapeError(f"a signal's last axis must have 1 or 2 parts, but its shape is {x.shape}")
    parts = widened(x)
    return parts[..., 0] if x.shape[-1] == 1 else parts[..., 0] + 1j * parts[..., 1]


def _parts(y: Array, dtype: DType) -> Array:
    return cast(rb.stack([y.real, y.imag] if y.dtype in dtypes.COMPLEX else [y], -1), dtype)


@table("DFT")
def _dft(
    x: Array,
    dft_length: Int | None = None,
    axis: Int | None = None,
    *,
    opset: int,
    inverse: int = 0,
    onesided: int = 0,
) -> Array:
    along = as_axis((1 if opset < 20 else -2) if axis is None else axis, x.ndim)
    if inverse:
        return _parts((fft.irfft if onesided else fft.ifft)(_signal(x), dft_length, along), x.dtype)
    return _parts(spectrum(_signal(x), dft_length, along, onesided), x.dtype)


@table("STFT")
def _stft(
    x: Array,
    frame_step: Int,
    window: Buffer | None = None,
    frame_length: Int | None = None,
    *,
    onesided: int = 1,
) -> Array:
    if x.ndim not in (2, 3):
        raise ShapeError(f"a signal's axes are batch, time and perhaps parts, not {x.shape}")
    signal, step = _signal(x if x.ndim > 2 else x[..., None]), as_int(frame_step, "frame_step", 1)
    if frame_length is None:
        frame_length = signal.shape[1] if window is None else window.shape[0]
    y = stft(signal, frame_length, step, window=window, center=False, onesided=bool(onesided))
    return _parts(y.mT, x.dtype)


@table("HannWindow")
def _hann(size: Int, *, output_datatype: DType = dtypes.float32, periodic: int = 1) -> Array:
    return cosine_sum(size, periodic, output_datatype, 0.5, -0.5)


@table("BlackmanWindow")
def _blackman(size: Int, *, output_datatype: DType = dtypes.float32, periodic: int = 1) -> Array:
    return cosine_sum(size, periodic, output_datatype, 0.42, -0.5, 0.08)


@table("HammingWindow")
def _old_hamming(size: Int, *, output_datatype: DType = dtypes.float32, periodic: int = 1) -> Array:
    return cosine_sum(size, periodic, output_datatype, 25 / 46, -21 / 46)


@table("HammingWindow", since=29)
def _hamming(
    size: Int,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: DType = dtypes.float32,
    periodic: int = 1,
) -> Array:
    return cosine_sum(size, periodic, output_datatype, alpha, -beta)


@table("MelWeightMatrix")
def _mel_weights(
    bands: Int,
    dft_length: Int,
    sample_rate: Int,
    lowest: Buffer,
    highest: Buffer,
    *,
    output_datatype: DType = dtypes.float32,
) -> Array:
    """Triangles whose corners are evenly spaced in mels, and rounded down to whole bins."""
    low, high = (rb.log1p(cast(hertz, dtypes.float64) / 700) for hertz in (lowest, highest))
    hertz = 700 * rb.expm1(low + rb.arange(bands + 2) * (high - low) / (bands + 2))
    corners = (dft_length + 1) * hertz // sample_rate
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    bins = rb.arange(dft_length // 2 + 1)[:, None]
    slopes = rb.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return cast(rb.where(bins == peak, 1, rb.maximum(slopes, 0)), output_datatype)
