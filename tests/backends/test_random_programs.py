"""Random programs, compiled, against eager code. `support/programs/` writes them."""

import numpy as np
import pytest
from support.programs.inference import inference_program
from support.programs.machines import machine
from support.programs.program import Program
from support.programs.shrinking import assert_compiles_rightly, shrunk

import rabbet as rb
from rabbet.backends.gpu import kernel, products
from rabbet.jit import prepacking
from rabbet.kernels import scalars

_FOR_LARGE_ARRAYS = [
    (kernel, "_BUSY_PER_UNIT", 0),
    (products, "_DEEP", 4),
    (products, "_LEAST_PART", 2),
]


def batches(quick, size):
    """A few seeds by default, and in full twenty batches of more."""
    yield pytest.param(range(quick), id="quick")
    for start in range(quick, quick + 20 * size, size):
        yield pytest.param(range(start, start + size), id=f"from{start}", marks=pytest.mark.full)


@pytest.mark.parametrize("seeds", list(batches(20, 1000)))
def test_random_programs_give_eager_results_on_the_cpu(seeds):
    for seed in seeds:
        with machine(seed):
            assert_compiles_rightly(seed)


@pytest.mark.parametrize("seeds", list(batches(4, 100)))
def test_random_programs_give_eager_results_from_prepacked_weights(seeds, monkeypatch):
    monkeypatch.setattr(prepacking, "_LEAST_BYTES", 0)
    for seed in seeds:
        with machine(seed):
            assert_compiles_rightly(seed, generate=inference_program)


@pytest.mark.parametrize("seeds", list(batches(2, 5)))
def test_random_programs_give_eager_results_on_a_device(seeds, device, monkeypatch):
    for seed in seeds:
        # On odd seeds small arrays get the vectors and the split products of large ones.
        for module, name, small in _FOR_LARGE_ARRAYS if seed % 2 else ():
            monkeypatch.setattr(module, name, small)
        with machine(seed):
            assert_compiles_rightly(seed, device)
        monkeypatch.undo()


@pytest.mark.parametrize("exact", [True, False])
def test_a_wrong_kernel_is_found_and_its_program_shrunk(exact, monkeypatch):
    monkeypatch.setitem(scalars.RULES, "negative", scalars.RULES["abs"])
    lines = ["v1 = v0 * 2", "v2 = v0 + 1", "def f3(v1):", "    v4 = v1 + 1", "    v5 = -v4"]
    lines += ["    return v5", "v6 = rb.checkpoint(f3)(v1)"]
    program = Program({"v0": np.arange(21, dtype=np.float32)}, lines, ["v2", "v6"], exact)
    with rb.config.override(cache_size=0):
        assert program.fault() == "v6 differs"
        small = shrunk(program)
    assert small.lines == [lines[2], "    v4 = v1", *lines[4:]]
    assert [*small.inputs, *small.outputs] == ["v1", "v6"]
