"""Each family of generated kernel: its results, and what a simulator finds in it."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.comparing import assert_rounded
from support.device_programs import PROGRAMS, below, floats
from support.devices import on

import rabbet as rb
import rabbet.nn.functional as F


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_family_of_kernel_gives_numpys_results(device, name):
    PROGRAMS[name].check(device)


def simulated(tmp_path, code, *options):
    """What Oclgrind logs while Python runs the code. It exits with 0 whatever it finds."""
    log, folder = tmp_path / "log", str(Path(__file__).parents[2])
    # Without the pool's rounding, the first byte past an array is past its buffer too.
    exact = "from rabbet.backends.gpu import memory\nmemory.size_class = lambda n: max(n, 1)\n"
    command = ["oclgrind", "--data-races", "--uniform-writes", "--log", log, *options]
    done = subprocess.run(
        [*command, sys.executable, "-c", exact + code],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([folder, *sys.path])},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return log.read_text() if log.exists() else ""


@pytest.mark.full
@pytest.mark.parametrize(
    "limit", ["", "--max-wgsize 1", "--max-wgsize 40", "--local-mem-size 4096"]
)
def test_no_family_has_a_race_or_a_stray_access_even_on_a_small_device(opencl, tmp_path, limit):
    code = "from support.device_programs import PROGRAMS\n"
    code += "for program in PROGRAMS.values():\n    program.check('opencl')"
    assert simulated(tmp_path, code, *limit.split()) == ""


@pytest.mark.full
def test_nor_has_one_that_is_shaped_for_warps_and_tensor_cores(opencl, tmp_path):
    code = """if True:
    from rabbet.backends.gpu.discovery import runtime_for
    from support.device_programs import PROGRAMS
    from support.warps import pretend_warps
    pretend_warps(runtime_for("opencl"))
    for name in ("rows_reduced", "columns_reduced", "half_attention", "loop_in_one_block"):
        PROGRAMS[name].check("opencl")"""
    assert simulated(tmp_path, code) == ""


@pytest.mark.full
def test_the_simulator_does_find_a_race_and_a_stray_access(opencl, tmp_path):
    source = "__kernel void f(__global int *x) { x[0] += 1; x[1] = 0; }"
    call = f"rb.Kernel({source!r}, 'f')(1, 4, rb.zeros(1, rb.int32, device='opencl'))"
    log = simulated(tmp_path, f"import rabbet as rb\n{call}")
    assert "data race" in log and "Invalid write" in log


def test_float_updates_of_one_element_are_made_in_order(device):
    ids, values = below(3, 9000), floats(9000) * np.float32(10) ** below(8, 9000).astype("float32")
    expected = np.zeros(3, "float32")
    np.add.at(expected, ids, values)
    add = rb.jit(lambda ids, values: rb.zeros(3, rb.float32).at[ids].add(values))
    np.testing.assert_array_equal(add(*on(device, ids, values)), expected)


def test_a_long_float32_sum_keeps_its_precision(device):
    total = rb.jit(lambda x: rb.broadcast_to(x, (1 << 20, 3)).sum())(
        on(device, np.float32([0.1] * 3))
    )
    assert float(total) == pytest.approx(0.3 * 2**20, rel=4e-6)


@pytest.mark.parametrize("name", ["loop_over_independent_rows", "loop_in_one_block"])
def test_a_scan_of_small_steps_is_one_kernel(device, name):
    function, operands = PROGRAMS[name]
    rows = rb.profile(function, *on(device, *operands))
    assert any(row.name.startswith("scan") for row in rows) and {row.runs for row in rows} == {1}


@pytest.mark.parametrize("name", ["product", "convolution_with_bias"])
def test_bias_and_activation_take_no_kernel_of_their_own(opencl, name):
    function, operands = PROGRAMS[name]
    lines = rb.explain(function, *on(opencl, *operands)).splitlines()
    (step,) = [line for line in lines if " opencl " in line and "relu" in line]
    assert {"add", "conv" if "conv" in name else "matmul"} <= set(step.split())


def recurrent(xs, w):
    h, hs = rb.scan(lambda h, x: (rb.tanh(h @ w + x), h), rb.zeros(xs.shape[1:], xs.dtype), xs)
    return h, hs.sum(), rb.cumulative_sum(hs, axis=0)


def test_named_sizes_are_arguments_of_the_kernels(device):
    w = on(device, floats(5, 5) / 3)
    program = rb.jit(lambda xs: recurrent(xs, w)).compile(rb.Spec(("t", "n", 5), rb.float32))
    for shape in ((3, 70, 5), (0, 2, 5), (2, 0, 5), (300, 1, 5)):
        with rb.config.override(backend="interpreter"):
            expected = recurrent(rb.asarray(floats(*shape)), floats(5, 5) / 3)
        assert_rounded(program(on(device, floats(*shape))), expected)


@pytest.mark.full
def test_updates_convolution_and_attention_take_named_sizes(device):
    def work(x, ids, w):
        q = x.reshape(1, 1, -1, 6)
        y = F.max_pool1d(F.conv1d(x, w, padding=1), 2)
        return y, w.at[ids].add(x), F.scaled_dot_product_attention(q, q, q, is_causal=True)

    def gradients(x, ids, w):
        return rb.grad(lambda x, w: sum(rb.sin(y).sum() for y in work(x, ids, w)), (0, 1))(x, w)

    w = floats(4, 2, 3)
    there = on(device, w)
    specs = rb.Spec(("n", 2, 3), rb.float32), rb.Spec(("n",), rb.int64)
    program = rb.jit(lambda x, ids: gradients(x, ids, there)).compile(*specs)
    for count in (0, 1, 37, 700):
        x, ids = floats(count, 2, 3) / 4, below(4, count)
        with rb.config.override(backend="interpreter"):
            expected = rb.jit(gradients)(x, ids, w)
        for ours, theirs in zip(program(*on(device, x, ids)), expected):
            np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-3)


def test_empty_arrays_launch_nothing_and_give_neutral_results(device):
    def work(x, w):
        return x.sum(0), x.T @ x, x @ w, x[rb.zeros(0, rb.int32)], rb.sort(x)

    operands = floats(0, 6), floats(6, 7)
    assert_rounded(rb.jit(work)(*on(device, *operands)), work(*map(rb.asarray, operands)))
