import numpy as np
import pytest
import torch
from support.pytorch import assert_like_tensor
from support.torch_backend import Applying, assert_as_eager, compiled, leaf

import rabbet as rb
from rabbet import nn

pytestmark = pytest.mark.filterwarnings("ignore:A window was not", "ignore:stft with return_compl")


def spectra(x):
    return torch.stft(x, 8, 2, window=torch.hamming_window(8), return_complex=True)


def masked(x):
    y = spectra(x)
    return torch.istft(y * y.abs().sigmoid() + y / 2, 8, 2, window=torch.hamming_window(8))


def rebuilt(x):
    y = spectra(x)[..., 1:].transpose(1, 2)
    z = torch.polar(y.real**2, (y + 9j).angle()) - torch.complex(y.imag, y.real)
    parts = torch.view_as_real(z.transpose(1, 2)).tanh().contiguous()
    return torch.istft(torch.view_as_complex(parts), 8, 2, length=11)


def in_parts(x):
    return torch.stft(x[0], 6, 3, 4, center=False, normalized=True, return_complex=False)


@pytest.mark.parametrize(
    "program", [masked, *(pytest.param(f, marks=pytest.mark.full) for f in (rebuilt, in_parts))]
)
def test_a_converted_model_works_on_spectra(program):
    x, ours = leaf(2, 20), nn.from_torch(Applying(program))
    loss = program(x).square().sum()
    loss.backward()
    value, slopes = rb.value_and_grad(lambda x: (ours(x) ** 2).sum())(x.detach().numpy())
    assert_like_tensor(value, loss)
    assert_like_tensor(slopes, x.grad)


def test_joined_parts_keep_infinities_and_the_side_of_the_cut():
    def program(x):
        return torch.view_as_complex(x).angle()

    x = np.array([[1, np.inf], [-1, -0.0]], np.float32)
    assert_like_tensor(nn.from_torch(Applying(program))(x), program(torch.tensor(x)))


@pytest.mark.full
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("program", [lambda x: spectra(x).abs(), masked, rebuilt, in_parts])
def test_the_back_end_works_on_spectra(program, dynamic):
    assert_as_eager(program, leaf(2, 20), dynamic=dynamic)


def written(x):
    y = spectra(x)
    y.real.mul_(2)
    return y.abs()


@pytest.mark.full
@pytest.mark.parametrize(
    "program",
    [written, lambda x: spectra(x).conj().imag, lambda x: spectra(x).exp().abs()],
)
def test_other_work_on_complex_tensors_is_left_to_pytorch(program):
    assert_as_eager(program, leaf(2, 20), falls_back="complex")


@pytest.mark.full
def test_a_complex_result_is_left_to_pytorch():
    x = leaf(2, 20)
    with pytest.warns(rb.RabbetWarning, match="complex64"):
        y = compiled(spectra)(x)
    torch.testing.assert_close(*(torch.autograd.grad(z.imag.sum(), x) for z in (y, spectra(x))))
