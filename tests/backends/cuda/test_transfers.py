"""Arrays on their way to a GPU, and from there to other libraries."""

import gc

import numpy as np
import pytest
from support.devices import normal, on, require

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import nn, optim
from rabbet.arrays import capsules
from rabbet.backends.gpu.discovery import runtime_for


@pytest.mark.parametrize("count", [3, 100_000, 9_000_001], ids=["small", "large", "past the ring"])
def test_an_upload_keeps_its_values_when_the_source_changes_at_once(cuda, count):
    source = np.arange(count, dtype=np.int32)
    uploads = []
    for _ in range(20 if count < 10**6 else 2):
        uploads.append(on(cuda, source))
        source += 1
    for n, upload in enumerate(uploads):
        np.testing.assert_array_equal(upload, np.arange(n, count + n))


def test_a_step_on_host_data_and_labels_never_waits_for_the_device(stand_in):
    table = on("cuda", normal(5, 4))

    @rb.jit
    def step(x, ids):
        table[...] += x.mean() * table[ids].sum() * rb.random.random(dtype=rb.float32)

    for _ in range(3):
        step(normal(100_000), np.array([0, 4]))
    stand_in.calls.clear()
    step(normal(100_000), np.array([0, 4]))
    assert stand_in.count("cuGraphLaunch") == stand_in.count("cuStreamWaitEvent") == 1
    assert not stand_in.count("cuStreamSynchronize")


@pytest.mark.full
def test_nor_does_one_that_advances_a_generator_and_a_schedule(stand_in):
    def stepped(device):
        rb.random.seed(0)
        weight = nn.Parameter(on(device, normal(3)))
        schedule = optim.lr_scheduler.StepLR(optim.SGD([weight], 0.1), 2)
        step = rb.jit(lambda: (F.dropout(weight), schedule.step()))
        for _ in range(3):
            stand_in.calls.clear()
            step()
        return schedule.last_epoch, float(rb.random.random())

    found = stepped("cuda")
    assert not stand_in.count("cuStreamSynchronize")
    assert found == stepped("cpu") and found[0] == 3


@pytest.mark.gpu
def test_an_upload_does_not_overtake_the_kernels_that_use_its_memory():
    w = on(require("cuda"), np.eye(2048, dtype=np.float32))
    step = rb.jit(lambda x: (w @ w @ w @ x).sum() + x.sum())
    sums = [step(np.full((2048, 64), n, np.float32)) for n in range(40)]
    assert [float(total) for total in sums] == [2 * 2048 * 64 * n for n in range(40)]


@pytest.mark.parametrize("copy", [None, False])
def test_a_consumer_with_a_stream_gets_the_devices_memory(stand_in, copy):
    x = on("cuda:1", normal(2, 3))
    capsule = x.__dlpack__(stream=1, max_version=(1, 0), copy=copy)
    tensor, versioned = capsules._contents(capsule)
    assert x.__dlpack_device__() == (tensor.device_type, tensor.device_id) == (2, 1)
    assert versioned.flags == (1 if copy is False else 2)  # read-only, or copied
    assert (tensor.data == x._value.data.block.handle) == (copy is False)
    rb.jit(lambda x: x.__iadd__(1))(x)
    np.testing.assert_array_equal(stand_in.view(tensor.data, (2, 3), "f4"), normal(2, 3))
    assert stand_in.count("cuStreamWaitEvent") == 1 and not stand_in.count("cuMemcpyDtoHAsync")


def test_a_consumer_that_names_a_stream_may_still_ask_for_the_host(cuda):
    class Streamed:
        def __dlpack__(self, **options):
            return on(cuda, normal(2, 3)).__dlpack__(**options | {"stream": 1})

    np.testing.assert_array_equal(np.from_dlpack(Streamed(), device="cpu"), normal(2, 3))


def test_lent_memory_is_used_again_only_after_the_consumers_work(stand_in):
    x, pool = on("cuda", normal(2, 3)), runtime_for("cuda").pool
    x.__dlpack__(stream=1)
    gc.collect()
    assert not pool.cached
    x.__dlpack__(stream=1)
    assert pool.cached and stand_in.count("cuCtxSynchronize") == 1


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool", "int64", "complex64"])
@pytest.mark.parametrize("shape", [(), (0, 3), (700, 900)], ids=str)
def test_pytorch_takes_an_array_on_the_gpu_after_the_work_that_makes_it(dtype, shape):
    import torch

    x = on(require("cuda"), np.ones(shape, np.float32))
    y = rb.jit(lambda x: (x * 3).astype(dtype))(x)
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.from_dlpack(y)
        expected = torch.full(shape, 3, device="cuda").to(getattr(torch, dtype))
        assert tensor.dtype == expected.dtype and torch.equal(tensor, expected)
        tensor.zero_()
    torch.cuda.synchronize()
    assert np.asarray(y).all()
