import functools

import numpy as np
import pytest
from support.devices import on

import rabbet as rb

SOURCE = """
typedef double real;
KERNEL mix(GLOBAL real *out, GLOBAL const float *x, real alpha, unsigned n, char shift, float2 v) {
  if (INDEX < n) out[INDEX] = alpha * x[INDEX] + shift + v.y;
}
KERNEL place(GLOBAL int *out) { out[INDEX + 6 * ROW] = 10 * BLOCK + THREAD; }
"""
WORDS = {
    "opencl": ("__kernel void", "__global", "get_global_id(0)", "get_global_id(1)"),
    "cuda": ("__global__ void", "", "(blockIdx.x * blockDim.x + threadIdx.x)", "blockIdx.y"),
}
WORDS["opencl"] += ("get_group_id(0)", "get_local_id(0)")
WORDS["cuda"] += ("blockIdx.x", "threadIdx.x")


@functools.cache
def kernel(name, device):
    macros = zip(("KERNEL", "GLOBAL", "INDEX", "ROW", "BLOCK", "THREAD"), WORDS[device])
    return rb.Kernel("".join(f"#define {a} {b}\n" for a, b in macros) + SOURCE, name, device=device)


def mix(device, grid=1, block=4, **changes):
    out, x = on(device, np.zeros(4), np.arange(4, dtype=np.float32))
    arguments = {"out": out, "x": x, "alpha": 0.1, "n": 3, "shift": -2, "v": (0, 5)} | changes
    kernel("mix", device)(grid, block, *arguments.values())
    return np.asarray(arguments["out"])


def test_each_argument_becomes_its_parameters_type(device):
    expected = np.array([*(0.1 * np.arange(3) - 2 + 5), 0])
    np.testing.assert_array_equal(mix(device), expected)
    from_numpy = {"n": np.int64(3), "shift": np.int64(-2), "x": np.arange(4, dtype=">f4")}
    np.testing.assert_array_equal(mix(device, np.uint8(2), np.array([2]), **from_numpy), expected)
    assert mix(device, alpha=np.float32(2))[1] == mix(device, alpha=2)[1] == 5


def test_the_grid_counts_blocks(device):
    out = rb.zeros((2, 6), rb.int32, device=device)
    kernel("place", device)((2, 2), 3, out)
    assert np.asarray(out).tolist() == [[0, 1, 2, 10, 11, 12]] * 2
    assert not mix(device, grid=0).any()


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"n": -1}, OverflowError, "'n'.* is -1"),
        ({"n": np.int64(2**32)}, OverflowError, "'n'"),
        ({"shift": 300}, OverflowError, r"'shift' \(char\) is 300"),
        ({"n": 3.0}, TypeError, "'n'.* must be an integer"),
        ({"alpha": "1"}, TypeError, "'alpha'"),
        ({"v": (1, 2, 3)}, ValueError, "'v'.* takes 2 numbers"),
        ({"v": (1, 1e60)}, OverflowError, "'v'"),
        ({"x": 3}, TypeError, "'x'.* needs an array"),
        ({"x": np.ones(4)}, TypeError, "'x'.* needs a float32 array, not a float64"),
        ({"out": np.zeros(4)}, TypeError, "'out'.* is written"),
        ({"out": rb.zeros(4)}, rb.DeviceError, "'out'.* on (opencl|cuda), and this one is on cpu"),
        ({"extra": 1}, TypeError, "takes 6 arguments"),
        ({"grid": -1}, OverflowError, "grid is -1"),
        ({"grid": 2**32 + 1}, OverflowError, "grid"),
        ({"grid": 1.0}, TypeError, "grid must be an integer"),
        ({"grid": (1, 1, 1, 1)}, ValueError, "grid must have"),
        ({"block": 0}, OverflowError, "block is 0"),
        ({"block": (512, 512)}, OverflowError, "block .* at most"),
    ],
)
def test_a_bad_argument_gets_an_error_that_names_it(device, change, error, words):
    with pytest.raises(error, match=words):
        mix(device, **change)
    assert mix(device)[0] == 3


def test_a_float32_array_is_refused_for_a_pointer_to_double(device):
    with pytest.raises(TypeError, match=r"'out'.* needs a float64 array, not a float32"):
        mix(device, out=rb.zeros(4, rb.float32, device=device))


def test_an_output_is_unshared_before_it_is_written(device):
    out = rb.zeros(4, device=device)
    before, other = np.asarray(out), rb.stop_gradient(out)
    assert mix(device, out=out)[0] == 3
    assert not before.any() and not np.asarray(other).any()
    block = out._value.data.block
    mix(device, out=out)
    assert out._value.data.block is block


def test_a_slice_is_refused_as_an_output(device):
    with pytest.raises(rb.StateError, match="slice"):
        mix(device, out=rb.zeros(8, device=device)[:4])


def test_a_kernel_is_refused_under_a_transform(device):
    with pytest.raises(rb.TraceError, match="outside"):
        rb.jit(lambda out: kernel("place", device)(1, 1, out))(rb.zeros(6, rb.int32, device=device))


def test_a_compilers_complaint_is_passed_on(device):
    with pytest.raises(rb.DeviceError, match="missing_name"):
        rb.Kernel(f"{WORDS[device][0]} k() {{ missing_name = 1; }}", "k", device=device)
    with pytest.raises(rb.DeviceError, match="absent"):
        kernel("absent", device)


def test_opencl_takes_local_memory_as_a_count_of_bytes(opencl):
    source = """
    typedef struct { int a; } pair;
    __kernel __attribute__((reqd_work_group_size(4, 1, 1)))
    void turn(__global int *x, __local int *held) {
      held[get_local_id(0)] = x[get_local_id(0)];
      barrier(CLK_LOCAL_MEM_FENCE);
      x[get_local_id(0)] = held[3 - get_local_id(0)];
    }
    __kernel void by_value(pair p) {}"""
    turn, x = rb.Kernel(source, "turn"), on(opencl, np.arange(4, dtype=np.int32))
    turn(1, 4, x, np.int16(16))
    assert np.asarray(x).tolist() == [3, 2, 1, 0]
    with pytest.raises(OverflowError, match="shared memory"):
        turn(1, 4, x, 2**30)
    with pytest.raises(OverflowError, match="shared is -1"):
        turn(1, 4, x, 16, shared=-1)
    with pytest.raises(ValueError, match=r"block must be \(4, 1, 1\)"):
        turn(1, 2, x, 16)
    with pytest.raises(TypeError, match="'p' is a pair"):
        rb.Kernel(source, "by_value")


def test_cuda_gets_the_bytes_of_each_declared_type(stand_in):
    source = """
    #include <cuda_fp16.h>
    using real = double;
    extern "C" __global__ void k(const half *x, real a, float b, unsigned n, char c, size_t m) {}
    """
    stand_in.formats["k"], stand_in.most_threads = "PdfIbN", 256
    k, x = rb.Kernel(source, "k"), on("cuda", np.ones(2, np.float16))
    k((np.int64(2), 3), 256, x, np.float32(0.5), 0.25, np.int64(7), -3, 2**40, shared=np.int8(64))
    arguments = [x._value.data.block.handle, 0.5, 0.25, 7, -3, 2**40]
    assert stand_in.launches == [("k", (2, 3, 1), (256, 1, 1), 64, arguments)]
    with pytest.raises(OverflowError, match=r"'n' \(unsigned\) is -1"):
        k(1, 1, x, 0, 0, -1, 0, 0)
    with pytest.raises(OverflowError, match="allows at most 256"):
        k(1, 512, x, 0, 0, 0, 0, 0)
    with pytest.raises(OverflowError, match="grid is 70000 along y"):
        k((1, 70000), 1, x, 0, 0, 0, 0, 0)
    assert len(stand_in.launches) == 1


def test_a_cuda_template_is_named_with_its_arguments(stand_in):
    source = "namespace n { template <class T> __global__ void fill(T *out, T value) {} }"
    assert "fill<short>(short* out, short value)" in repr(rb.Kernel(source, "n::fill<short>"))


def test_a_cuda_sources_macros_may_have_any_common_name(stand_in):
    source = "#define T float\n#define report 1\n__global__ void k(T *x) { *x = element; }"
    kernel = rb.Kernel(source, "k", options=["-Delement=3"])
    assert "k(float* x)" in repr(kernel)
    with pytest.raises(rb.DeviceError, match=r'kernel.cu\(3\).*"element" is undefined'):
        rb.Kernel(source, "k")


@pytest.mark.parametrize(
    ("element", "dtype"),
    [("half2", "float16"), ("nv_bfloat162", "bfloat16"), ("longlong2", "int64")],
)
def test_a_pointer_to_cuda_vectors_takes_only_their_elements(stand_in, element, dtype):
    headers = "#include <cuda_fp16.h>\n#include <cuda_bf16.h>\n" * (dtype != "int64")
    kernel = rb.Kernel(f"{headers}__global__ void k(const {element} *x) {{}}", "k")
    with pytest.raises(TypeError, match=f"'x'.*needs a {dtype} array"):
        kernel(1, 1, on("cuda", np.ones(2, np.float32)))
