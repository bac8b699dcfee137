"""An OpenCL device."""

import functools
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyopencl

from rabbet.backends.gpu.launch import Entry, Launch, Limits, Parameter, Traits
from rabbet.backends.gpu.runtime import Runtime
from rabbet.backends.opencl.dialect import PRELUDE
from rabbet.backends.opencl.signature import read_parameters
from rabbet.backends.protocol import CodeStore
from rabbet.base.errors import AllocationError, DeviceError, DTypeError

cl: Any = pyopencl
_MOST_BLOCKS = 2**31 - 1
_MOST_THREADS = 256  # more are often allowed, but then with few registers for each


@functools.cache
def _devices() -> list[Any]:
    """Every platform's devices, GPUs first."""
    found = []
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    for platform in platforms:
        try:
            found += [d for d in platform.get_devices() if d.available and d.compiler_available]
        except cl.Error:
            continue
    return sorted(found, key=lambda device: not device.type & cl.device_type.GPU)


def count_devices() -> int:
    if not _devices():
        raise DeviceError(
            "no OpenCL driver offers a device. Install your GPU's driver, or for the CPU, PoCL "
            "(Debian's pocl-opencl-icd)."
        )
    return len(_devices())


def open_device(name: str, index: int) -> "OpenCL":
    return OpenCL(name, _devices()[index])


class OpenCL(Runtime):
    def __init__(self, name: str, device: Any) -> None:
        x, y, z = device.max_work_item_sizes[:3]
        grid = (_MOST_BLOCKS, _MOST_BLOCKS, _MOST_BLOCKS)
        shared = device.local_mem_size
        limits = Limits(device.max_work_group_size, (x, y, z), grid, shared, shared)
        traits = Traits(min(limits.threads, x, _MOST_THREADS), device.max_compute_units)
        super().__init__(name, device.name.strip(), limits, traits, device.global_mem_size)
        self._device, self._largest = device, device.max_mem_alloc_size
        exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = ["-cl-fp32-correctly-rounded-divide-sqrt"] if exact else []
        with self.active():
            self._context = cl.Context([device])
            self._queue = cl.CommandQueue(self._context)

    @property
    def has_float64(self) -> bool:
        return "cl_khr_fp64" in self._device.extensions

    def load(
        self, source: str, kernels: Mapping[str, tuple[Parameter, ...]], store: CodeStore
    ) -> list[Entry]:
        # Drivers keep their own caches of compiled source, so the store is not used.
        if not self.has_float64 and re.search(r"\bf64\b", source):
            raise DTypeError(
                f"{self.name} ({self.description}) has no float64, which this program uses. Python "
                "floats that are arguments of a jitted function are float64 too."
            )
        program = self._build(PRELUDE + source, [])
        with self.active():
            return [self._entry(cl.Kernel(program, name), name, p) for name, p in kernels.items()]

    def load_user_kernel(self, source: str, name: str, options: Sequence[str]) -> Entry:
        def build(text: str) -> Any:
            exact = "#pragma OPENCL FP_CONTRACT OFF\n#line 1\n"
            return self._build(exact + text, ["-cl-kernel-arg-info", *options])

        def ask(question: str) -> int:
            probe = f"\n__kernel void rabbet_probe(__global int *answer) {{\n{question}}}\n"
            kernel = cl.Kernel(build(source + probe), "rabbet_probe")
            answer = self.upload(np.zeros((), np.int32))
            entry = self._entry(kernel, name, (Parameter("answer", "int*", "output", None),))
            self.launch(Launch(self.limits, entry, 1, 1, [answer]), [answer.block])
            return int(answer.to_host())

        program = build(source)
        with self.active():
            # PoCL's headers rename whatever shares a name with a built-in function.
            symbols = {s.removeprefix("_cl_"): s for s in program.kernel_names.split(";") if s}
            if name not in symbols:
                raise DeviceError(
                    f"the source has no kernel {name!r}. Its kernels are {list(symbols)}."
                )
            kernel = cl.Kernel(program, symbols[name])
            return self._entry(kernel, name, read_parameters(kernel, ask))

    def _build(self, source: str, options: list[str]) -> Any:
        with self.active(), warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            try:
                program = cl.Program(self._context, source)
                return program.build([*self._options, *options], cache_dir=False)
            except cl.Error as error:
                raise DeviceError(f"the OpenCL compiler refused the source:\n{error}") from None

    def _entry(self, kernel: Any, name: str, parameters: tuple[Parameter, ...]) -> Entry:
        keys = cl.kernel_work_group_info
        threads, shared, (x, y, z) = (
            kernel.get_work_group_info(key, self._device)
            for key in (keys.WORK_GROUP_SIZE, keys.LOCAL_MEM_SIZE, keys.COMPILE_WORK_GROUP_SIZE)
        )
        return Entry(name, kernel, parameters, threads, shared, (x, y, z) if x else None)

    @contextmanager
    def _driving(self) -> Iterator[None]:
        try:
            yield
        except cl.MemoryError as error:
            raise AllocationError(f"{self.name} is out of memory: {error}") from None
        except cl.Error as error:
            raise DeviceError(f"{self.name}: {error}") from None

    def _reserve(self, nbytes: int) -> Any:
        if nbytes > self._largest:
            return None
        try:
            return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, nbytes)
        except cl.Error:
            return None

    def _release(self, handle: Any) -> None:
        handle.release()

    def _write(self, handle: Any, offset: int, data: np.ndarray) -> None:
        cl.enqueue_copy(self._queue, handle, data, dst_offset=offset)

    def _read(self, data: np.ndarray, handle: Any, offset: int) -> None:
        cl.enqueue_copy(self._queue, data, handle, src_offset=offset)

    def _copy(self, target: Any, to: int, source: Any, start: int, nbytes: int) -> None:
        cl.enqueue_copy(
            self._queue, target, source, byte_count=nbytes, src_offset=start, dst_offset=to
        )

    def _clear(self, handle: Any, nbytes: int) -> None:
        cl.enqueue_fill_buffer(self._queue, handle, np.uint8(0), 0, nbytes)

    def _launch(self, launch: Launch, handles: list[Any]) -> None:
        if launch.shared:
            raise DeviceError(
                f"{launch.entry.name}: OpenCL takes no shared=. Declare a __local pointer "
                "parameter, and pass its size in bytes."
            )
        kernel, arrays = launch.entry.handle, iter(handles)
        for position, value in enumerate(launch.values):
            if value is None:
                value = next(arrays)
            kernel.set_arg(position, cl.LocalMemory(value) if type(value) is int else value)
        items = [blocks * threads for blocks, threads in zip(launch.grid, launch.block)]
        cl.enqueue_nd_range_kernel(self._queue, kernel, items, launch.block)

    def _synchronize(self) -> None:
        self._queue.finish()
