"""Random programs, compiled, against the interpreter. `support/programs.py` writes them."""

import numpy as np
import pytest
from support import programs

import rabbet as rb
from rabbet.backends.cpu import blocking, kernel, matmul
from rabbet.backends.cpu.target import host_targets
from rabbet.kernels import scalars
from rabbet.passes import blocks


def batches(quick, size):
    """A few seeds by default, and in full twenty batches of more."""
    yield pytest.param(range(quick), id="quick")
    for start in range(quick, quick + 20 * size, size):
        yield pytest.param(range(start, start + size), id=f"from{start}", marks=pytest.mark.full)


def check_on_the_cpu(seed):
    """The programs are small, so most are made to share work that would not pay for it."""
    targets = host_targets()
    settings = {"target": targets[seed % len(targets)], "threads": 1 + seed % 3, "cache_size": 0}
    with pytest.MonkeyPatch.context() as patch:
        if seed % 5:
            for module in (kernel, blocking):
                patch.setattr(module, "WORTH_SHARING", 20)
                patch.setattr(module, "EACH_THREAD", 1)
            patch.setattr(blocks, "_LEAST_WORK", 0)
            patch.setattr(matmul, "blocking", blocking.blocking.__wrapped__)
        with rb.config.override(**settings, guard_pages=seed % 7 < 2):
            programs.assert_compiles_rightly(seed)


@pytest.mark.parametrize("seeds", list(batches(24, 1000)))
def test_random_programs_give_the_interpreters_results_on_the_cpu(seeds):
    for seed in seeds:
        check_on_the_cpu(seed)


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
