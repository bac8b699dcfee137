"""Arrays and programs on a device: where they live, state, errors, and looking inside."""

import copy
import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.children import in_child
from support.device_programs import PROGRAMS
from support.devices import on

import rabbet as rb
from rabbet.backends.gpu.discovery import runtime_for

X = np.float32([1, 2, 3])


def test_an_array_moves_to_a_device_and_back(device):
    x = rb.asarray(X[::-1].astype(">f4")).to_device(device)
    assert device in rb.devices() and (x.device, x.to_device("cpu").device) == (device, "cpu")
    twins = x, copy.deepcopy(x), pickle.loads(pickle.dumps(x))
    assert [twin.device for twin in twins] == [device, device, "cpu"]
    assert [twin.tolist() for twin in twins] == [[3, 2, 1]] * 3
    assert rb.zeros_like(x).device == device


def test_an_array_on_a_device_cannot_be_lent_to_the_host(device):
    x = on(device, X)
    np.testing.assert_array_equal(np.from_dlpack(x), X)
    with pytest.raises(ValueError, match=f"on {device} needs a copy"):
        np.asarray(x, copy=False)
    with pytest.raises(BufferError, match=f"on {device}.*copy"):
        np.from_dlpack(x, copy=False)


def test_assignment_copies_between_devices(device):
    host, there = rb.zeros(X.shape, X.dtype), on(device, np.zeros_like(X))
    there[...] = rb.asarray(X)
    rb.copyto(host, there)
    assert (host.device, there.device) == ("cpu", device)
    np.testing.assert_array_equal(host, X)


def test_numpy_operands_and_numbers_follow_the_others(device):
    total = on(device, X) + X + 1
    assert (total.device, total.tolist()) == (device, [3, 5, 7])


@pytest.mark.parametrize("mode", [lambda f: f, rb.jit], ids=["eager", "jit"])
def test_mixing_devices_is_an_error_that_names_both(device, mode):
    with pytest.raises(rb.DeviceError, match=f"cpu and {device}"):
        mode(lambda x, y: x + y)(on(device, X), rb.asarray(X))


@pytest.mark.parametrize("name", ["gpu", "opencl:99", "cuda:x"])
def test_an_unknown_device_is_an_error_that_names_it(opencl, name):
    with pytest.raises(rb.DeviceError, match=name):
        rb.zeros(2, device=name)


def test_a_missing_extra_is_named():
    def attempt():
        import sys

        sys.modules["pyopencl"] = sys.modules["cuda"] = None
        messages = []
        for kind in ("opencl", "cuda"):
            try:
                rb.zeros(2, device=kind)
            except rb.DeviceError as error:
                messages.append(str(error))
        return messages, rb.devices(), int(rb.ones(2).sum())

    (for_opencl, for_cuda), devices, total = in_child(attempt)
    assert "rabbet[opencl]" in for_opencl and "rabbet[cuda]" in for_cuda
    assert (devices, total) == (["cpu"], 2)


def test_a_missing_opencl_driver_is_named(tmp_path):
    def attempt():
        try:
            rb.zeros(2, device="opencl")
        except rb.DeviceError as error:
            return str(error)

    assert "no OpenCL driver" in in_child(attempt, OCL_ICD_VENDORS=tmp_path)


def test_a_forked_child_is_told_to_spawn(opencl):
    def attempt():
        import os

        x = rb.asarray(np.ones(2), device="opencl")
        if (child := os.fork()) == 0:
            try:
                x.tolist()
            except rb.DeviceError as error:
                os._exit(7 if "spawn" in str(error) else 1)
            os._exit(2)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), x.tolist()

    assert in_child(attempt) == [7, [1, 1]]


def test_running_out_of_memory_names_the_shape_and_leaves_the_device_usable(device):
    x = on(device, X)
    with pytest.raises(MemoryError, match=rf"\(1099511627776, 3\).*13,194,139,533,312.*{device}"):
        rb.broadcast_to(x, (1 << 40, 3)) + X
    assert (x + X).tolist() == [2, 4, 6]


@pytest.fixture
def updating(device):
    """Two arrays, and a step that changes both in place after a lookup which may fail."""
    w, count = on(device, X, np.int32([0, 0]))

    @rb.jit
    def step(ids):
        w[...] -= w[ids].sum()
        count[...] += 1

    return w, count, step


def test_state_is_updated_in_place_unless_something_else_can_see_it(updating):
    w, _, step = updating
    step(np.array([0, 0]))
    address = w._value.data.block.handle
    step(np.array([1, 1]))
    assert w._value.data.block.handle is address
    before = w[:]
    step(np.array([0, 0]))
    assert (before.tolist(), w.tolist()) == ([-1, 0, 1], [1, 2, 3])


def test_an_index_out_of_range_raises_at_once_and_changes_no_state(updating):
    w, count, step = updating
    for _ in range(3):
        with pytest.raises(IndexError, match=r"index 1099511627776 .* size 3"):
            step(np.array([2**40, -4]))
    assert (w.tolist(), count.tolist()) == ([1, 2, 3], [0, 0])
    step(np.array([0, -1]))
    assert (w.tolist(), count.tolist()) == ([-3, -2, -1], [1, 1])


def test_ctrl_c_waits_until_all_state_is_written(updating, device, monkeypatch):
    w, count, step = updating
    step(np.array([0, 0]))
    runtime, homes = runtime_for(device), {x._value.data.block.handle for x in (count,)}
    launch = runtime.launch

    def interrupted(ready, blocks):
        if homes & {block.handle for block in blocks}:
            os.kill(os.getpid(), signal.SIGINT)
        launch(ready, blocks)

    monkeypatch.setattr(runtime, "launch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        step(np.array([0, 0]))
    assert (w.tolist(), count.tolist()) == ([1, 2, 3], [2, 2])


def test_a_failed_check_ends_a_loop_before_the_host_sees_what_follows(device):
    seen = []

    def step(i):
        rb.debug.callback(lambda x: seen.append(float(x)), table[i])
        return i + 1

    table = on(device, X)
    with pytest.raises(IndexError, match="index 3"):
        rb.jit(lambda: rb.while_loop(lambda i: i >= 0, step, rb.asarray(0)))()
    assert seen == [1, 2, 3]


def test_many_threads_may_call_one_program(updating, device):
    *_, step = updating
    add = rb.jit(lambda x, y: x + y)
    with ThreadPoolExecutor(4) as pool:
        sums = list(pool.map(lambda n: add(on(device, X), X * n).tolist(), range(40)))
        list(pool.map(step, [np.array([1, 1])] * 40))
    assert sums == [(X * (n + 1)).tolist() for n in range(40)]
    assert updating[1].tolist() == [40, 40]


def test_explain_and_profile_show_what_goes_through_the_host(device):
    function, operands = PROGRAMS["through_the_host"]
    moved = on(device, *operands)
    places = {row.name.rpartition("_")[0]: row.place for row in rb.profile(function, *moved)}
    assert (places["solve"], places["multiply"], places["loop"]) == ("host", "host", device)
    lines = rb.explain(function, *moved).splitlines()
    assert any(line.split()[1:3][-1:] == ["host"] and "solve_" in line for line in lines)


def test_profile_counts_the_runs_of_a_loops_kernels(device):
    function, operands = PROGRAMS["loops_and_branches"]
    rows = rb.profile(function, *on(device, *operands))
    assert 4 in [row.runs for row in rows] and all(row.seconds > 0 for row in rows if row.runs)


def test_debug_mode_names_a_kernel_that_differs_from_the_reference(device, monkeypatch):
    with rb.config.override(debug=True):
        PROGRAMS["loops_and_branches"].check(device)
        wrong = on(device, X * 9)
        monkeypatch.setattr(runtime_for(device), "launch", lambda *_: None)
        with pytest.raises(rb.KernelError, match="add"):
            rb.jit(lambda x, y: x + y)(wrong, X * 1234)


def test_a_device_without_float64_refuses_only_programs_that_use_it(opencl, monkeypatch):
    runtime = runtime_for(opencl)
    monkeypatch.setattr(type(runtime), "has_float64", False)
    source = "rb_kernel(1) map_0f64a(rb_global char *p0) { ((rb_global f32 *)p0)[0] = 1; }"
    assert runtime.load(source, {"map_0f64a": ()}, None)[0].name == "map_0f64a"
    with pytest.raises(TypeError, match="has no float64"):
        on(opencl, np.ones(77)) * 0.123
