"""NVRTC needs no GPU, so every generated kernel is compiled here to machine code."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from support import sweep, sweep_cases
from support.cuda_stand_in import standing_in
from support.device_programs import PROGRAMS, floats
from support.devices import on
from support.edges import DTYPES

import rabbet as rb
from rabbet.backends.cuda import compiler
from rabbet.backends.cuda.runtime import Cuda
from rabbet.jit.inspecting import _staged
from rabbet.jit.programs import compiled

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"
RACE = runpy.run_path(BENCHMARKS / "workloads.py")["ALL"]


@pytest.fixture
def compiling(opencl):
    """A device of sm_80 that runs nothing, and whose every module is compiled for sm_90 too."""
    with standing_in(architectures=[90], runs=False) as driver:
        yield driver
    assert driver.count("cuModuleLoadData")


def compile_only(function, *arguments):
    """Tracing, planning and NVRTC, without the first run."""
    staged, _ = _staged(function, arguments, {})
    assert staged.device == "cuda"
    compiled(staged.graph, staged.reusable(), "cuda", "test")


@pytest.mark.full
def test_every_family_of_kernel_compiles(compiling, monkeypatch):
    monkeypatch.setattr(Cuda, "offload", lambda *_: False)
    operands = [[on("cuda", x) for x in program.operands] for program in PROGRAMS.values()]
    compile_only(
        lambda given: [p.function(*xs) for p, xs in zip(PROGRAMS.values(), given)], operands
    )


@pytest.mark.full
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_kernel_of_the_sweep_compiles(compiling, dtype):
    cases = sweep_cases.device_cases(dtype)
    operands = [sweep.placed(case, "cuda") for case in cases]
    compile_only(lambda given: list(map(sweep.applied, cases, given)), operands)


@pytest.mark.full
@pytest.mark.parametrize("libraries", [True, False], ids=["libraries", "own kernels"])
@pytest.mark.parametrize("name", RACE)
def test_every_kernel_of_the_race_compiles(compiling, monkeypatch, name, libraries):
    monkeypatch.setattr(sys, "path", [str(BENCHMARKS), *sys.path])
    if not libraries:
        monkeypatch.setattr(Cuda, "offload", lambda *_: False)
    contender = runpy.run_path(BENCHMARKS / "contenders.py")["Rabbet"]("cuda")
    contender.jit = lambda f, **options: (
        lambda state, batch: (compile_only(rb.jit(f, **options), state, batch), 0)
    )
    step, _ = contender.trainer(RACE[name]())
    step()


def test_float32_operations_are_not_contracted_flushed_or_widened(compiling, monkeypatch):
    text, code = compiler._text, []
    monkeypatch.setattr(compiler, "_text", lambda p, x: code.append(text(p, "PTX")) or text(p, x))
    compile_only(lambda x: rb.round(rb.sqrt(abs(x * x + x)) / x), on("cuda", floats(5)))
    words = set(code[0].decode().split())
    assert {"mul.rn.f32", "add.rn.f32", "div.rn.f32", "sqrt.rn.f32"} <= words
    assert not [word for word in words if re.search(r"fma|ftz|f64", word)]
