"""NVRTC needs no GPU, so every generated kernel is compiled here to machine code."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from support import sweep, sweep_cases
from support.device_programs import PROGRAMS, floats
from support.devices import on
from support.edges import DTYPES

import rabbet as rb
import rabbet.nn.functional as F
from rabbet.backends.cuda import compiler
from rabbet.backends.cuda.runtime import Cuda
from rabbet.jit.inspecting import _staged
from rabbet.jit.programs import compiled

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"
RACE = runpy.run_path(BENCHMARKS / "workloads.py")["ALL"]


@pytest.fixture
def compiling(opencl):
    """A device of sm_80 that runs nothing, and whose every module is compiled for sm_90 too."""
    from support.cuda_stand_in import standing_in  # which needs PyOpenCL, as a GPU's tests do not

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


@pytest.fixture
def words_of(compiling, monkeypatch):
    """The words of the PTX for a function of arrays."""
    text, code = compiler._text, []
    monkeypatch.setattr(compiler, "_text", lambda p, x: code.append(text(p, "PTX")) or text(p, x))

    def words(function, *arrays):
        compile_only(function, *[on("cuda", x) for x in arrays])
        return set(code[-1].decode().split())

    return words


def test_a_large_reduction_loads_vectors_and_joins_threads_without_shared_memory(words_of):
    words = " ".join(words_of(lambda x: x.sum(1), floats(1024, 128)))
    assert re.search(r"ld\.global\S*\.v4\.[fb]32", words) and "shfl.sync.bfly.b32" in words
    assert "shared" not in words


@pytest.mark.parametrize(("dtype", "name"), [(rb.float16, "f16"), (rb.bfloat16, "bf16")])
def test_attention_of_a_half_type_runs_on_tensor_cores(words_of, dtype, name):
    words = words_of(F.scaled_dot_product_attention, *[floats(1, 1, 64, 16, dtype=dtype)] * 3)
    assert f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32" in words
    assert not [word for word in words if ".local" in word]


def test_float32_operations_are_not_contracted_flushed_or_widened(words_of):
    words = words_of(lambda x: rb.round(rb.sqrt(abs(x * x + x)) / x), floats(5))
    assert {"mul.rn.f32", "add.rn.f32", "div.rn.f32", "sqrt.rn.f32"} <= words
    assert not [word for word in words if re.search(r"fma|ftz|f64", word)]
