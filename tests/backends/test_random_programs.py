"""Random programs, compiled, against the interpreter. `support/programs.py` writes them."""

import numpy as np
import pytest
from support import programs

import rabbet as rb
from rabbet.backends.cpu.target import host_targets
from rabbet.kernels import scalars


def batches(quick, size):
    """A few seeds by default, and in full twenty batches of more."""
    yield pytest.param(range(quick), id="quick")
    for start in range(quick, quick + 20 * size, size):
        yield pytest.param(range(start, start + size), id=f"from{start}", marks=pytest.mark.full)


@pytest.mark.parametrize("seeds", list(batches(24, 100)))
def test_random_programs_give_the_interpreters_results_on_the_cpu(seeds):
    targets = host_targets()
    for seed in seeds:
        with rb.config.override(target=targets[seed % len(targets)], threads=1 + seed % 3):
            programs.assert_compiles_rightly(seed)


@pytest.mark.parametrize("seeds", list(batches(2, 5)))
def test_random_programs_give_the_interpreters_results_on_a_device(seeds, device):
    for seed in seeds:
        programs.assert_compiles_rightly(seed, device)


def test_a_wrong_kernel_is_found_and_its_program_shrunk(monkeypatch, tmp_path):
    monkeypatch.setitem(scalars.RULES, "negative", scalars.RULES["abs"])
    x = np.arange(21, dtype=np.float32)
    lines = ["v1 = v0 * 2", "v2 = v0 + 1", "v3 = -(v1 * v1)", "v4 = v3.sum()"]
    program = programs.Program({"v0": x}, lines, ["v2", "v4"], None)
    with rb.config.override(cache_dir=str(tmp_path)):
        assert program.fault() == "v4 differs"
        assert programs.shrunk(program).lines == lines[2:]
