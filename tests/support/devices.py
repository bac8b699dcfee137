"""The devices that a test runs on. `pytest -m gpu` runs every such test on CUDA."""

import warnings

import numpy as np
import pytest

import rabbet as rb


def require(device):
    """CUDA tests are skipped without a GPU, and OpenCL's without a driver, which CI installs.

    For the rest of the test, a device that falls back to a slower way raises.
    """
    warnings.filterwarnings("error", r"\S+ falls back", rb.RabbetWarning)
    try:
        rb.zeros((), device=device)
    except rb.DeviceError as error:
        pytest.skip(str(error))
    return device


@pytest.fixture(params=["opencl", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return require(request.param)


@pytest.fixture
def opencl():
    return require("opencl")


def require_cuda_extra():
    """PyTorch's CUDA build brings the extra's other packages, so they prove nothing."""
    pytest.importorskip("nvmath")


@pytest.fixture
def stand_in(opencl, monkeypatch):
    """The device "cuda", on a stand-in for the driver."""
    require_cuda_extra()
    from support.cuda_stand_in import standing_in

    with standing_in() as driver:
        yield driver
        monkeypatch.undo()  # Any later, it would put back what a test has patched of the stand-in.


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def cuda(request):
    if request.param == "stand-in":
        request.getfixturevalue("stand_in")
    return require("cuda")


def on(device, *arrays):
    moved = [rb.asarray(x, device=device) for x in arrays]
    return moved[0] if len(moved) == 1 else moved


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)
