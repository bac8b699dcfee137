"""Programs whose matmuls and convolutions go to cuBLAS and cuDNN."""

import gc
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from cuda import pathfinder
from support.comparing import assert_rounded
from support.device_programs import PROGRAMS, Program, floats, with_gradients
from support.devices import on

import rabbet as rb
import rabbet.nn.functional as F
from rabbet.backends.cuda import cublas
from rabbet.backends.cuda.cudnn import library


@pytest.fixture(autouse=True)
def small_work_goes_to_libraries(monkeypatch):
    monkeypatch.setattr(cublas, "_MOST_OURS", dict.fromkeys(cublas._MOST_OURS, -1))


def places(program):
    text = rb.explain(program.function, *on("cuda", *program.operands))
    return re.findall(r"(?:matmul|conv\w*)_\d+ +(cuda(?: \(\w+\))?)", text)


def test_the_data_types_are_the_headers():
    header = Path(pathfinder.find_nvidia_header_directory("cudart"), "library_types.h").read_text()
    values = dict(re.findall(r"CUDA_R_(\w+)\s*=\s*(\d+)", header))
    names = {rb.float16: "16F", rb.bfloat16: "16BF", rb.float32: "32F", rb.float64: "64F"}
    assert {dtype: int(values[name]) for dtype, name in names.items()} == cublas.DATA_TYPES


@pytest.mark.parametrize("dtype", [rb.float16, rb.bfloat16, rb.float32, rb.float64], ids=str)
def test_cublas_reads_transposed_sliced_and_repeated_matrices_where_they_lie(cuda, dtype):
    def products(a, b, c):
        return a @ b, a[1].T @ c[:, 1:7], b[1:6] @ a.mT[:, 1:], c.T @ a[0]

    shapes = (2, 5, 7), (7, 6), (5, 9)
    program = Program(products, [floats(*shape, dtype=dtype) for shape in shapes])
    assert places(program) == ["cuda (cuBLAS)"] * 4
    program.check("cuda")


def test_work_that_follows_a_product_is_one_more_kernel(stand_in):
    PROGRAMS["product"].check("cuda")
    assert stand_in.cublas.products == [(35, 21, 19, 2, 1, 0)] and len(stand_in.launches) == 1
    assert stand_in.cublas.calls == ["set_stream", "set_workspace", "set_math_mode"]


def test_a_product_over_a_named_size_may_have_no_terms(cuda):
    program = rb.jit(lambda x: (x.to_device("cuda")).T @ x).compile(rb.Spec(("n", 5), rb.float32))
    for rows in (7, 0):
        x = floats(rows, 5)
        assert_rounded(program(x), x.T @ x)


def test_matrices_with_no_dense_axis_go_to_our_own_kernel(cuda):
    program = Program(lambda a, b: a[::2, ::2] @ b[::-1], (floats(10, 12), floats(6, 7)))
    assert places(program) == ["cuda"]
    program.check("cuda")


def test_a_library_does_not_write_state_after_a_failed_check(cuda):
    state, a = on("cuda", floats(5, 5), floats(6, 5))

    @rb.jit
    def step(ids):
        state[...] = a[ids] @ a[:5]

    with pytest.raises(IndexError):
        step(np.arange(2, 7))
    np.testing.assert_array_equal(state, floats(5, 5))


def convolving(*shapes, dtype="float32", **options):
    convolve = getattr(F, f"conv{len(shapes[0]) - 2}d")
    return Program(
        lambda x, w: with_gradients(lambda x, w: convolve(x, w, **options), x, w),
        [floats(*shape, dtype=dtype) for shape in shapes],
    )


@pytest.mark.parametrize(
    "program",
    [
        PROGRAMS["convolution"],
        convolving((2, 3, 9), (4, 3, 2), dtype="float16", stride=2),
        pytest.param(
            convolving((1, 2, 4, 5, 3), (3, 2, 2, 3, 1), padding=1), marks=pytest.mark.full
        ),
    ],
    ids=["2d", "1d", "3d"],
)
def test_all_three_passes_of_a_convolution_go_to_cudnn(cuda, program):
    assert places(program) == ["cuda (cuDNN)"] * 3
    function = rb.jit(program.function)
    for _ in range(3):  # the last is a replay
        program.check("cuda", function)


@pytest.mark.full
def test_what_follows_a_convolution_is_done_on_cudnns_result(cuda):
    assert places(PROGRAMS["convolution_with_bias"]) == ["cuda (cuDNN)"]
    PROGRAMS["convolution_with_bias"].check("cuda")


def test_our_own_kernels_convolve_where_cudnn_declines(stand_in):
    assert places(convolving((1, 2, 8), (3, 2, 4), padding="same")) == ["cuda"] * 3
    assert places(convolving((1, 2, 8), (3, 2, 3), dtype="float64")) == ["cuda"] * 3
    stand_in.cudnn.ranking = [(1, 0, 1, 1 << 30)]
    with pytest.warns(rb.RabbetWarning, match="falls back.*cuDNN has no repeatable") as notes:
        assert places(PROGRAMS["convolution"]) == ["cuda"] * 3
        PROGRAMS["convolution"].check("cuda")
    assert len(notes) == 1
    assert not stand_in.cudnn.calls


def test_our_own_kernels_convolve_where_cudnn_is_absent(stand_in, monkeypatch):
    def absent():
        raise rb.DeviceError("cuDNN 9 cannot be loaded")

    gc.collect()  # Other tests' descriptors need the library to free themselves.
    monkeypatch.setattr(library, "shared_library", absent)
    with pytest.warns(rb.RabbetWarning, match="falls back.*cuDNN 9 cannot be loaded"):
        assert places(PROGRAMS["convolution"]) == ["cuda"] * 3


def test_our_own_kernels_multiply_where_cublas_is_absent(stand_in, monkeypatch):
    monkeypatch.setitem(sys.modules, "nvmath.bindings.cublas", None)
    with pytest.warns(rb.RabbetWarning, match="falls back.*cuBLAS.*extra 'cuda'"):
        PROGRAMS["product"].check("cuda")
