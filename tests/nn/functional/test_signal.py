import numpy as np
import pytest
import torch
from support.comparing import assert_near
from support.modes import sample
from support.pytorch import assert_like_tensor

import rabbet as rb
import rabbet.nn.functional as F

pytestmark = pytest.mark.filterwarnings(
    "ignore:A window was not", "ignore:stft with return_complex", "ignore:The length of signal"
)
SETTINGS = [
    {"n_fft": 16},
    {"n_fft": 15, "hop_length": 4, "win_length": 10, "normalized": True},
    {"n_fft": 8, "hop_length": 8, "center": False, "onesided": False},
]


def windows(settings):
    window = torch.hamming_window(settings.get("win_length", settings["n_fft"]), dtype=float)
    return settings | {"window": window.numpy()}, settings | {"window": window}


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_the_transform_and_its_inverse_are_pytorchs(settings, dtype):
    x, (ours, theirs) = sample((2, 50), dtype), windows(settings)
    spectra = torch.stft(torch.tensor(x), **theirs, return_complex=True)
    assert_like_tensor(F.stft(x, **ours), spectra, tolerance=1e-12)
    other = sample(spectra.shape, "complex128")
    for length in None, 41, 70:
        more = {"length": length, "return_complex": dtype == "complex128"}
        if length != 70 or "win_length" not in settings:
            expected = torch.istft(torch.tensor(other), **theirs, **more)
            assert_like_tensor(F.istft(other, **ours, **more), expected, tolerance=1e-10)


@pytest.mark.usefixtures("references")
def test_a_compiled_gradient_serves_every_length_and_vmap():
    def loss(library, x):
        spectra = library.stft(x, 8, window=library.hann_window(8), return_complex=True)
        return (library.istft(spectra * abs(spectra), 8, window=library.hann_window(8)) ** 2).sum()

    slopes = rb.jit(rb.vmap(rb.grad(lambda x: loss(F, x))))
    slopes = slopes.compile(rb.Spec((2, "n"), rb.float32))
    for length in 20, 33:
        x = torch.tensor(sample((2, length), "float32"), requires_grad=True)
        loss(torch, x).backward()
        assert_like_tensor(slopes(x.detach().numpy()), x.grad)


def test_parts_padding_and_windows_are_pytorchs():
    x = sample(20, "float32")
    options = {"pad_mode": "constant", "return_complex": False}
    assert_like_tensor(F.stft(x, 8, **options), torch.stft(torch.tensor(x), 8, **options))
    for name in "hann_window", "hamming_window":
        for arguments in (0,), (1,), (1, False), (6,), (7, False):
            assert_near(getattr(F, name)(*arguments), getattr(torch, name)(*arguments), 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.stft(np.ones(4), 8, center=False), "only 4 samples"),
        (lambda: F.stft(np.ones(20), 8, window=np.ones(5)), r"window has shape \(5,\)"),
        (lambda: F.stft(np.ones(20), 8, win_length=9), "above n_fft"),
        (lambda: F.stft(np.ones(20, complex), 8, onesided=True), "only a real signal"),
        (lambda: F.istft(np.ones((5, 3)), 8), "complex spectra"),
        (lambda: F.istft(np.ones((4, 3), complex), 8), r"\(\.\.\., 5, frames\)"),
        (lambda: F.istft(np.ones((5, 3), complex), 8, 8, window=F.hann_window(8)), "leave a gap"),
    ],
)
def test_mistakes_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
