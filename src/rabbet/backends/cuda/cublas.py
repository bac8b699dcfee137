"""Matmuls that cuBLAS can read where they lie."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rabbet.backends.cuda.scalars import scalar_dtype, scaling_factor
from rabbet.backends.gpu.discovery import import_extra
from rabbet.backends.gpu.epilogue import finish_from, plain_result
from rabbet.backends.gpu.kernel import Job, LibraryCall
from rabbet.backends.gpu.matmul import stack_shape
from rabbet.base import dtypes, native
from rabbet.base.errors import AllocationError, DeviceError
from rabbet.base.sizes import Dim, at_most, estimate, product, substitute
from rabbet.schedule.buffers import StridedView
from rabbet.schedule.steps import Matmul

DATA_TYPES = {dtypes.float32: 0, dtypes.float64: 1, dtypes.float16: 2, dtypes.bfloat16: 14}
_MOST_OURS = {2: 1 << 22, 4: 1 << 27, 8: 1 << 22}  # multiplications, by the size of an element
_WORKSPACE = 32 << 20  # what NVIDIA advises for its newest GPUs


class _Stack(NamedTuple):
    """Matrices whose rows are dense and `leading` apart, or if `transposed`, whose columns are."""

    transposed: bool
    leading: Dim
    stride: Dim


def _stack(view: StridedView) -> _Stack | None:
    flat = view.reshaped((product(view.shape[:-2]), *view.shape[-2:]))
    if flat is None or not at_most(0, flat.strides[0]):
        return None
    for transposed, (outer, inner) in ((False, (1, 2)), (True, (2, 1))):
        width = flat.shape[inner]
        leading = width if flat.shape[outer] == 1 else flat.strides[outer]
        fits = estimate(leading) < 2**31 and max(map(estimate, flat.shape)) < 2**31
        if fits and (width == 1 or flat.strides[inner] == 1) and at_most(width, leading):
            return _Stack(transposed, leading, flat.strides[0])
    return None


def _binding() -> Any:
    return import_extra("cuda", "nvmath.bindings.cublas")


def _call(name: str, *arguments: Any) -> Any:
    cublas = _binding()
    try:
        return getattr(cublas, name)(*arguments)
    except cublas.cuBLASError as error:
        kind = AllocationError if error.status == cublas.Status.ALLOC_FAILED else DeviceError
        raise kind(f"cuBLAS's {name} failed with {error}") from None
    except RuntimeError as error:
        raise DeviceError(f"cuBLAS cannot be loaded; install the extra 'cuda': {error}") from None


def _handle(runtime: Any) -> int:
    with runtime.active():
        if "cublas" not in runtime.libraries:
            # With a workspace of ours it allocates nothing while a graph is being recorded.
            handle, workspace = _call("create"), runtime.allocate(_WORKSPACE)
            _call("set_stream", handle, int(runtime.stream))
            _call("set_workspace", handle, workspace.handle, _WORKSPACE)
            _call("set_math_mode", handle, _binding().Math.DISALLOW_REDUCED_PRECISION_REDUCTION)
            runtime.libraries["cublas"] = handle, workspace
        return runtime.libraries["cublas"][0]


def _direct(job: Job, step: Matmul) -> StridedView | None:
    """The view of the result, if nothing follows the product and cuBLAS can write there."""
    view = plain_result(job, step)
    stack = view and _stack(view)
    return view if stack and not stack.transposed else None


def _ours_is_faster(step: Matmul) -> bool:
    """A small product takes little longer than a launch, and ours needs none for fused work."""
    work = estimate(product(stack_shape(step)) * step.a.shape[-1])
    return work <= _MOST_OURS[step.a.dtype.itemsize]


def offload(runtime: Any, job: Job, step: Matmul) -> bool:
    dtype, shape, depth = step.a.dtype, stack_shape(step), step.a.shape[-1]
    a, b = _stack(step.a), _stack(step.b)
    if a is None or b is None or _ours_is_faster(step):
        return False
    try:
        handle, cublas = _handle(runtime), _binding()
    except DeviceError as error:
        runtime.fall_back("cuBLAS", "multiplies matrices in its own kernels", error)
        return False
    # What cuBLAS does with no terms is not documented, so a named depth of 0 is handled here.
    direct = _direct(job, step) if at_most(1, depth) else None
    result = direct or job.scratch(dtype, *shape)
    c = _stack(result)
    assert c is not None
    wide = scalar_dtype(dtype) == dtypes.float64
    compute = cublas.ComputeType.COMPUTE_64F if wide else cublas.ComputeType.COMPUTE_32F
    alpha, beta = scaling_factor(1, dtype, "alpha"), scaling_factor(0, dtype, "beta")
    operations = [cublas.Operation.T if side.transposed else cublas.Operation.N for side in (b, a)]

    def run(spans: Sequence[Any], sizes: Mapping[str, int]) -> None:
        def c_int(size: Dim, least: int = 0) -> int:
            return native.c_integer(
                max(least, substitute(size, sizes)), native.INT, "a matmul's size"
            )

        # cuBLAS stores by columns, so it sees each matrix transposed, and is asked for c' = b'a'.
        right, left, target = [
            (runtime.address(span), DATA_TYPES[dtype], c_int(leading, 1), substitute(stride, sizes))
            for span, (_, leading, stride) in zip(spans, (b, a, c))
        ]
        count, m, n, k = map(c_int, (*shape, depth))
        if count and m and n and k:
            problem = (
                *operations,
                n,
                m,
                k,
                alpha.ctypes.data,
                *right,
                *left,
                beta.ctypes.data,
                *target,
            )
            with runtime.active():
                _call(
                    "gemm_strided_batched_ex",
                    handle,
                    *problem,
                    count,
                    compute,
                    cublas.GemmAlgo.DFALT,
                )

    job.parts.append(LibraryCall("cuBLAS", (step.b, step.a, result), run))
    if direct is None:
        finish_from(job, step, result, depth)
    return True
