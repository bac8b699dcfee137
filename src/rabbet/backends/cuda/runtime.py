"""A CUDA device: its primary context, one stream, modules and graphs."""

import functools
import hashlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from cuda.bindings import driver

from rabbet.backends.cuda import compiler, convolution, cublas
from rabbet.backends.cuda.calls import call, new_event, new_stream
from rabbet.backends.cuda.dialect import PRELUDE
from rabbet.backends.cuda.signature import compile_user_kernel
from rabbet.backends.cuda.uploads import Uploads
from rabbet.backends.gpu.kernel import Job
from rabbet.backends.gpu.launch import Entry, Launch, Limits, Parameter, Traits
from rabbet.backends.gpu.memory import DeviceBuffer
from rabbet.backends.gpu.runtime import Runtime, Span
from rabbet.backends.protocol import CodeStore
from rabbet.base import native
from rabbet.base.errors import AllocationError, DeviceError
from rabbet.schedule.steps import Call, Matmul, Product, Step

_OLDEST_DRIVER = 13000
_DLPACK_CUDA = 2
_SPARE_BYTES = 64 << 20


def count_devices() -> int:
    try:
        call("cuInit", 0)
        version, count = call("cuDriverGetVersion"), call("cuDeviceGetCount")
    except (RuntimeError, OSError) as error:
        cause = error if isinstance(error, DeviceError) else "libcuda cannot be loaded"
        raise DeviceError(
            f"there is no usable CUDA driver and GPU ({cause}). Check that nvidia-smi works."
        ) from None
    if version < _OLDEST_DRIVER:
        raise DeviceError(
            f"the NVIDIA driver is for CUDA {version // 1000}.{version % 1000 // 10}, and Rabbet "
            f"needs one for CUDA {_OLDEST_DRIVER // 1000} or later."
        )
    if not count:
        raise DeviceError("the CUDA driver finds no GPU. Check CUDA_VISIBLE_DEVICES.")
    return count


def open_device(name: str, index: int) -> "Cuda":
    return Cuda(name, index)


class _Owned:
    """A driver object, which is destroyed at a safe time after this has gone."""

    def __init__(self, runtime: "Cuda", handle: Any, destroy: str) -> None:
        self.handle = handle
        weakref.finalize(self, runtime.garbage.append, (destroy, handle))


class Cuda(Runtime):
    replays = True

    def __init__(self, name: str, index: int) -> None:
        device = call("cuDeviceGet", index)

        def attribute(key: str) -> int:
            number = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{key}")
            return call("cuDeviceGetAttribute", number, device)

        block: Any = tuple(attribute(f"MAX_BLOCK_DIM_{axis}") for axis in "XYZ")
        grid: Any = tuple(attribute(f"MAX_GRID_DIM_{axis}") for axis in "XYZ")
        shared = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        declared = attribute("MAX_SHARED_MEMORY_PER_BLOCK")
        limits = Limits(attribute("MAX_THREADS_PER_BLOCK"), block, grid, shared, declared)
        description = call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode()
        major, minor = (attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self.architecture = 10 * major + minor
        units, warp = attribute("MULTIPROCESSOR_COUNT"), attribute("WARP_SIZE")
        traits = Traits(limits.threads, units, warp, major >= 8, _SPARE_BYTES)
        super().__init__(name, description, limits, traits, call("cuDeviceTotalMem", device))
        self.garbage: list[tuple[str, Any]] = []
        self.libraries: dict[str, Any] = {}  # the handles of cuBLAS and cuDNN
        self.dlpack_device = (_DLPACK_CUDA, index)
        # What other libraries have given back, though their work on it may still be queued.
        self._returned: list[DeviceBuffer] = []
        self._context = call("cuDevicePrimaryCtxRetain", device)
        with self.active():
            self.stream, self._lent = new_stream(), new_event()
            self._uploads = Uploads(self.stream, self._reserve)

    def load(
        self, source: str, kernels: Mapping[str, tuple[Parameter, ...]], store: CodeStore
    ) -> list[Entry]:
        text = PRELUDE + source
        digest = hashlib.blake2b(text.encode()).hexdigest()
        key = f"cubin sm_{self.architecture} nvrtc {compiler.version()} {digest}"
        cubin = store.get(key)
        if cubin is None:
            cubin = compiler.compile_cubin(text, self.architecture)[0]
            store.put(key, cubin)
        module = self._module(cubin)
        return [self._entry(module, name, name, params) for name, params in kernels.items()]

    def load_user_kernel(self, source: str, name: str, options: Sequence[str]) -> Entry:
        cubin, symbol, parameters = compile_user_kernel(source, name, self.architecture, options)
        entry = self._entry(self._module(cubin), symbol, name, parameters)
        # Without this a launch may ask for 48 KiB at most.
        key = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with self.active():
            call("cuFuncSetAttribute", entry.handle, key, self.limits.shared - entry.shared)
        return entry

    def address(self, span: Span) -> int:
        return native.c_integer(span.block.handle + span.offset, native.ADDRESS, "a device address")

    def lend(self, buffer: DeviceBuffer, stream: int, borrower: object) -> int:
        with self.active():
            self._take_back()
            call("cuEventRecord", self._lent, self.stream)
            if stream != -1:
                waiting = native.c_integer(stream, native.ADDRESS, "a CUDA stream")
                call("cuStreamWaitEvent", waiting, self._lent, 0)
        weakref.finalize(borrower, self._returned.append, buffer)
        return self.address(Span(buffer.block))

    def _take_back(self) -> None:
        if count := len(self._returned):
            call("cuCtxSynchronize")
            del self._returned[:count]

    def _make_room(self) -> None:
        self._take_back()
        super()._make_room()

    def offload(self, job: Job, step: Step) -> bool:
        if isinstance(step, Call | Product) and step.node.primitive.name in convolution.PASSES:
            return convolution.offload(self, job, step)
        return isinstance(step, Matmul) and cublas.offload(self, job, step)

    def record(self, work: Callable[[], None]) -> Callable[[], None] | None:
        with self.active():
            self._collect()
            try:
                graph = self._capture(work)
                ready = call("cuGraphInstantiate", graph.handle, 0)
            except (DeviceError, AllocationError) as error:
                self.give_up_recording(error)
                return None
        return functools.partial(self._replay, _Owned(self, ready, "cuGraphExecDestroy"))

    def _capture(self, work: Callable[[], None]) -> _Owned:
        def end() -> _Owned:
            return _Owned(self, call("cuStreamEndCapture", self.stream), "cuGraphDestroy")

        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        call("cuStreamBeginCapture", self.stream, mode)
        try:
            work()
        except BaseException:
            # The stream takes no other work until the end, whose own error would hide the cause.
            with suppress(DeviceError):
                end()
            raise
        return end()

    def recorded_last(self) -> list[Any]:
        # The driver's array is only good until the next call.
        return [int(node) for node in call("cuStreamGetCaptureInfo", self.stream)[3]]

    def record_after(self, nodes: list[Any]) -> None:
        flags = driver.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
        parents = [driver.CUgraphNode(node) for node in dict.fromkeys(nodes)]
        call("cuStreamUpdateCaptureDependencies", self.stream, parents, None, len(parents), flags)

    def _replay(self, graph: _Owned) -> None:
        with self.active():
            call("cuGraphLaunch", graph.handle, self.stream)

    def _load_code(self, name: str, *arguments: Any) -> Any:
        """Code takes device memory too, which the pool may be keeping from the driver."""
        try:
            return call(name, *arguments)
        except AllocationError:
            self._make_room()
            return call(name, *arguments)

    def _module(self, cubin: bytes) -> _Owned:
        with self.active():
            self._collect()
            return _Owned(self, self._load_code("cuModuleLoadData", cubin), "cuModuleUnload")

    def _entry(
        self, module: _Owned, symbol: str, name: str, parameters: tuple[Parameter, ...]
    ) -> Entry:
        keys = driver.CUfunction_attribute
        with self.active():
            function = self._load_code("cuModuleGetFunction", module.handle, symbol.encode())
            most = call(
                "cuFuncGetAttribute", keys.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function
            )
            shared = call("cuFuncGetAttribute", keys.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
        return Entry(name, function, parameters, most, shared, None, module)

    def _collect(self) -> None:
        if self.garbage:
            self._synchronize()
        while self.garbage:
            call(*self.garbage.pop())

    @contextmanager
    def _driving(self) -> Iterator[None]:
        # Pushed and popped, so that another library on this thread keeps its own current device.
        call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent")

    def _reserve(self, nbytes: int) -> int | None:
        try:
            return int(call("cuMemAlloc", native.c_integer(nbytes, native.SIZE, "a size")))
        except AllocationError:
            return None

    def _release(self, handle: int) -> None:
        self._synchronize()
        call("cuMemFree", handle)

    def _write(self, handle: int, offset: int, data: np.ndarray) -> None:
        self._uploads.write(handle + offset, data)

    def _read(self, data: np.ndarray, handle: int, offset: int) -> None:
        call("cuMemcpyDtoHAsync", data.ctypes.data, handle + offset, data.nbytes, self.stream)
        self._synchronize()

    def _copy(self, target: int, to: int, source: int, start: int, nbytes: int) -> None:
        call("cuMemcpyDtoDAsync", target + to, source + start, nbytes, self.stream)

    def _clear(self, handle: int, nbytes: int) -> None:
        call("cuMemsetD8Async", handle, 0, nbytes, self.stream)

    def _launch(self, launch: Launch, handles: list[int]) -> None:
        arrays = iter(handles)
        values = [
            native.c_value(next(arrays), native.ADDRESS, "a device address") if v is None else v
            for v in launch.values
        ]
        table = np.array([value.ctypes.data for value in values], native.ADDRESS)
        sizes = (*launch.grid, *launch.block, launch.shared)
        pointers = table.ctypes.data if values else 0
        call("cuLaunchKernel", launch.entry.handle, *sizes, self.stream, pointers, 0)

    def _synchronize(self) -> None:
        call("cuStreamSynchronize", self.stream)
