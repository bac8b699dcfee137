"""Launches, the pool and graphs, against a stand-in for the driver that records each call."""

import gc
import re
import signal

import numpy as np
import pytest
from cuda.bindings.driver import CUresult
from support.comparing import assert_rounded
from support.device_programs import PROGRAMS, below, floats
from support.devices import on

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import nn, optim
from rabbet.backends.gpu.discovery import runtime_for

XS = floats(6, 4)


@pytest.mark.parametrize(
    ("fault", "words"),
    [({"gpus": 0}, "no usable CUDA driver.*NO_DEVICE"), ({"version": 12040}, "CUDA 12.4")],
)
def test_a_driver_that_will_not_do_is_named(stand_in, fault, words):
    vars(stand_in).update(fault)
    with pytest.raises(rb.DeviceError, match=words):
        rb.zeros(2, device="cuda")
    assert "cuda" not in rb.devices()


def test_two_gpus_are_two_devices(stand_in):
    assert rb.devices()[:3] == ("cpu", "cuda", "cuda:1")
    x, y = on("cuda:0", XS), on("cuda:1", XS)
    with pytest.raises(rb.DeviceError, match="cuda and cuda:1"):
        x + y
    np.testing.assert_array_equal(x.to_device("cuda:1") + y, 2 * XS)
    assert not stand_in.contexts


def test_a_kernel_that_allows_few_threads_gets_small_blocks(stand_in):
    stand_in.most_threads = 96
    PROGRAMS["rows_reduced"].check("cuda")
    assert {launch.block for launch in stand_in.launches} == {(64, 1, 1)}


def test_static_shared_memory_is_held_to_the_limit_that_needs_no_opting_in(stand_in, monkeypatch):
    from support.cuda_stand_in import ATTRIBUTES  # which needs PyOpenCL, as a GPU's tests do not

    monkeypatch.setitem(ATTRIBUTES, "MAX_SHARED_MEMORY_PER_BLOCK", 2048)
    stand_in.runs = False
    rb.jit(rb.matmul)(*on("cuda", floats(40, 40), floats(40, 40)))
    (source,) = stand_in.sources.values()
    assert 0 < int(re.search(r"rb_shared .* char \w+\[(\d+)\]", source)[1]) <= 2048


def test_freed_memory_is_used_again_without_the_driver(stand_in):
    for _ in range(5):
        on("cuda", XS)
    assert (stand_in.count("cuMemAlloc"), stand_in.count("cuMemFree")) == (1, 0)


def test_a_full_device_gets_back_the_pools_spare_memory_before_an_error(stand_in):
    stand_in.memory = 1 << 20
    on("cuda", np.arange(100_000))
    kept = on("cuda", np.arange(70_000))
    assert stand_in.count("cuMemFree") == 1
    with pytest.raises(
        MemoryError, match=r"int64 array of shape \(70000,\).*560,000 bytes on cuda"
    ):
        on("cuda", np.arange(70_000))
    assert np.asarray(kept)[-1] == 69_999 and np.asarray(on("cuda", XS)).shape == XS.shape


@pytest.mark.parametrize("call", ["cuModuleLoadData", "cuModuleGetFunction"])
def test_the_pools_spare_memory_makes_room_for_new_code(stand_in, call):
    x = on("cuda", XS)
    on("cuda", np.arange(100_000))
    stand_in.failures[call] = CUresult.CUDA_ERROR_OUT_OF_MEMORY
    np.testing.assert_array_equal(x + x, 2 * XS)
    assert stand_in.count("cuMemFree") == 1


class Stepper:
    """A step of several launches that changes `total` in place, and NumPy doing the same."""

    def __init__(self):
        self.total = total = on("cuda", np.zeros(4, "float32"))
        self.expected, self.held = np.zeros(4, "float32"), []

        @rb.jit
        def step(xs, row):
            last, _ = rb.scan(lambda h, x: (h / 2 + x, None), xs[row], xs)
            total[...] += last
            return last

        self.step = step

    def __call__(self, scale=1, row=0):
        self.held.append(on("cuda", XS * scale))  # so that each call's input is somewhere new
        with rb.config.override(disabled_passes=["blocks"]):
            result, h = self.step(self.held[-1], on("cuda", np.array(row))), XS[row] * scale
        for x in XS * scale:
            h = h / 2 + x
        self.expected += h
        assert_rounded((result, self.total), (h, self.expected))
        return result, h


def test_a_step_is_recorded_once_and_then_replayed_on_new_inputs(stand_in):
    step = Stepper()
    results = [step(1), step(2), step(3)]
    stand_in.calls.clear()
    results += [step(scale, -scale) for scale in range(1, 5)]
    assert (stand_in.count("cuGraphLaunch"), stand_in.count("cuLaunchKernel")) == (4, 0)
    assert stand_in.count("cuGraphInstantiate") == 0
    assert stand_in.count("cuMemcpyDtoDAsync") <= 4 * 3  # two inputs and the result, not the state
    assert_rounded(*zip(*results))


def test_a_replayed_step_raises_and_changes_no_state(stand_in):
    step = Stepper()
    for _ in range(3):
        step()
    stand_in.calls.clear()
    with pytest.raises(IndexError, match="index 6"):
        step(row=6)
    assert stand_in.count("cuGraphLaunch") == 1
    step()


def test_state_that_moves_is_followed_and_its_old_copy_is_left_alone(stand_in):
    step = Stepper()
    for _ in range(3):
        step()
    before, expected = rb.asarray(step.total, copy=True), step.expected.copy()
    alias = step.total[...]
    step(), step()
    assert_rounded((before, alias), (expected, expected))


@pytest.mark.parametrize("spare", [0, 1 << 20], ids=["memory reused", "memory to spare"])
def test_a_recording_runs_independent_kernels_side_by_side_and_others_in_order(
    cuda, spare, monkeypatch
):
    def trained(device):
        rb.random.seed(0)
        layers = nn.Conv1d(2, 4, 3), nn.Flatten(), nn.Linear(16, 9), nn.Tanh(), nn.Linear(9, 3)
        model = nn.Sequential(*layers).to(device)
        sgd, (x, y) = optim.SGD(model, 0.1, 0.9), on(device, floats(8, 2, 6), below(3, 8))
        step = rb.jit(lambda: sgd.step(rb.grad(lambda m: F.cross_entropy(m(x), y))(model)))
        for _ in range(4):
            step()
        return list(model.parameters())

    runtime, branches = runtime_for(cuda), []
    after = runtime.record_after
    monkeypatch.setattr(runtime, "traits", runtime.traits._replace(spare_bytes=spare))
    monkeypatch.setattr(
        runtime, "record_after", lambda nodes: branches.extend(nodes) or after(nodes)
    )
    with rb.config.override(cache_size=0):
        assert_rounded(trained(cuda), trained("cpu"))
    assert len(branches) > len(set(branches))


def test_a_capture_that_fails_warns_and_leaves_plain_launches(stand_in):
    stand_in.failures["cuGraphInstantiate"] = CUresult.CUDA_ERROR_NOT_SUPPORTED
    step = Stepper()
    with pytest.warns(rb.RabbetWarning, match="cuda falls back.*CUDA graph.*NOT_SUPPORTED"):
        for _ in range(4):
            step()
    assert (stand_in.count("cuStreamBeginCapture"), stand_in.count("cuGraphLaunch")) == (1, 0)


def called_once():
    """A function of several launches, whose next call is recorded, and its result."""
    x = on("cuda", XS)
    chain = rb.jit(lambda: x.T @ (x @ (x.T @ (x @ x.T))))
    return chain, np.asarray(chain())


def test_a_spoilt_capture_is_blamed_on_the_call_that_spoilt_it(stand_in):
    (chain, expected), end = called_once(), stand_in._StreamEndCapture
    stand_in.failures["cuLaunchKernel"] = CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
    stand_in._StreamEndCapture = lambda x: end(x) and CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
    with pytest.warns(rb.RabbetWarning, match="CUDA graph.*cuLaunchKernel.*UNSUPPORTED"):
        np.testing.assert_array_equal(chain(), expected)


def test_a_recording_that_finds_no_memory_warns(stand_in):
    chain, expected = called_once()
    stand_in.memory = runtime_for("cuda").pool.reserved
    with pytest.warns(rb.RabbetWarning, match="CUDA graph.*cannot allocate"):
        np.testing.assert_array_equal(chain(), expected)


def test_ctrl_c_as_a_capture_begins_leaves_the_device_usable(stand_in):
    (chain, expected), begin = called_once(), stand_in._StreamBeginCapture
    stand_in._StreamBeginCapture = lambda *xs: begin(*xs) or signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        chain()
    np.testing.assert_array_equal(chain(), expected)


def test_a_program_that_needs_the_host_is_not_recorded(stand_in):
    program = PROGRAMS["loops_and_branches"]
    function = rb.jit(program.function)
    for _ in range(3):
        program.check("cuda", function)
    assert not stand_in.count("cuStreamBeginCapture")


def test_a_recordings_memory_is_given_up_when_the_device_is_full(stand_in):
    step = Stepper()
    for _ in range(3):
        step()
    pool = runtime_for("cuda").pool
    stand_in.memory = in_use = pool.reserved - pool.cached
    with pytest.raises(MemoryError):
        on("cuda", np.arange(100_000))
    assert pool.reserved < in_use
    stand_in.memory = 1 << 30
    step(), step()


def test_a_dropped_programs_graph_and_module_are_destroyed(stand_in):
    step = Stepper()
    for _ in range(3):
        step()
    del step
    gc.collect()
    on("cuda", XS) + XS
    assert stand_in.count("cuGraphExecDestroy") == stand_in.count("cuGraphInstantiate") > 0
    assert stand_in.count("cuModuleUnload") == 1


def test_a_small_product_and_what_follows_it_are_one_kernel(stand_in):
    PROGRAMS["product"].check("cuda")
    assert not stand_in.cublas.products and len(stand_in.launches) == 1


def test_a_kernel_may_have_no_parameters(cuda):
    def run(xs):
        return rb.scan(lambda h, x: (h * x, h), xs[0], xs)[1]

    assert rb.jit(run)(on(cuda, floats(5, 0))).shape == (5, 0)
