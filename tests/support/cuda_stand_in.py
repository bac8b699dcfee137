"""A stand-in for the CUDA driver, which records each call and holds the driver's rules.

Device memory is host memory. NVRTC is the real one. Rabbet's own kernels, whose text is the same
in both dialects, run on OpenCL, so whole programs give real numbers.
"""

import collections
import ctypes
import functools
import itertools
import re
import struct
from contextlib import contextmanager

import numpy as np
import pyopencl as cl
import pytest
from cuda.bindings import driver
from support.warps import with_warps

from rabbet.backends.cuda import calls, compiler
from rabbet.backends.cuda.dialect import PRELUDE as CUDA_PRELUDE
from rabbet.backends.gpu import discovery
from rabbet.backends.opencl.dialect import PRELUDE as OPENCL_PRELUDE
from rabbet.jit import executor, programs

OK = driver.CUresult.CUDA_SUCCESS
ATTRIBUTES = {
    "MAX_THREADS_PER_BLOCK": 1024,
    "MAX_BLOCK_DIM_X": 1024,
    "MAX_BLOCK_DIM_Y": 1024,
    "MAX_BLOCK_DIM_Z": 64,
    "MAX_GRID_DIM_X": 2**31 - 1,
    "MAX_GRID_DIM_Y": 65535,
    "MAX_GRID_DIM_Z": 65535,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 166912,
    "MAX_SHARED_MEMORY_PER_BLOCK": 48 << 10,
    "MULTIPROCESSOR_COUNT": 108,
    "WARP_SIZE": 32,
    "COMPUTE_CAPABILITY_MAJOR": 8,
    "COMPUTE_CAPABILITY_MINOR": 0,
}
NEED_NO_CONTEXT = re.compile("cuInit|cuDriver|cuDevice|cuCtxPush")
ALLOWED_IN_CAPTURE = re.compile(
    "cuCtxP|cuLaunchKernel|cuMemcpyDtoD|cuMemset|cuStream[EGU].*Capture"
)
Launched = collections.namedtuple("Launched", "name grid block shared arguments")
_tried = set()


@functools.cache
def has_real_driver():
    try:
        driver.cuInit(0)
    except RuntimeError:
        return False
    return True


@functools.cache
def _queue():
    return cl.CommandQueue(cl.Context([discovery.runtime_for("opencl")._device]))


def try_real_binding(name, arguments):
    """The binding converts its arguments before it looks for the driver, which is not there."""
    if name not in _tried and not has_real_driver():
        _tried.add(name)
        with pytest.raises(RuntimeError, match=r"(?i)driver|libcuda|not found"):
            getattr(driver, name)(*arguments)


class Driver:
    def __init__(self, memory=1 << 30, gpus=2, runs=True):
        self.memory, self.gpus, self.runs = memory, gpus, runs
        self.version, self.most_threads = 13000, 1024
        self.calls, self.launches = [], []
        self.allocations, self.objects, self.sources = {}, {}, {}
        self.pinned = []
        self.formats = {}  # a user's kernel's parameters, as `struct` writes them
        self.failures = {}  # a status for the next call of a function
        self.contexts, self.capture, self._numbers = [], None, itertools.count(1)

    def __getattr__(self, name):
        if not name.startswith("cu"):
            return getattr(driver, name)
        function = getattr(self, f"_{name[2:]}")

        def call(*arguments):
            try_real_binding(name, arguments)
            self.calls.append(name)
            assert self.contexts or NEED_NO_CONTEXT.match(name), f"{name} has no current context"
            assert self.capture is None or ALLOWED_IN_CAPTURE.match(name), f"{name} in a capture"
            if name in self.failures:
                return self.failures.pop(name), None
            result = function(*arguments)
            if isinstance(result, driver.CUresult):
                return result, None
            return (
                (OK,)
                if result is None
                else (OK, *result)
                if type(result) is tuple
                else (OK, result)
            )

        return call

    def count(self, name):
        return self.calls.count(name)

    def enqueue(self, work):
        if self.capture is None:
            work()
        else:
            self.capture.append((work, self.last))
            self.last = [len(self.capture)]

    def view(self, address, shape, dtype, strides=None):
        """Device memory, all of which must be inside one live allocation."""
        base = max(start for start in self.allocations if start <= address)
        steps = strides and [step * np.dtype(dtype).itemsize for step in strides]
        return np.ndarray(shape, dtype, self.allocations[base], address - base, steps)

    def _made(self, kind, thing):
        number = next(self._numbers)
        self.objects[number] = thing
        return getattr(driver, kind)(number)

    def _Init(self, flags):
        return None if self.gpus else driver.CUresult.CUDA_ERROR_NO_DEVICE

    def _DriverGetVersion(self):
        return self.version

    def _DeviceGetCount(self):
        return self.gpus

    def _DeviceGet(self, index):
        return driver.CUdevice(index)

    def _DeviceGetAttribute(self, attribute, device):
        return ATTRIBUTES[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def _DeviceGetName(self, length, device):
        return b"Stand-in\0".ljust(length)

    def _DeviceTotalMem(self, device):
        return 1 << 32

    def _DevicePrimaryCtxRetain(self, device):
        return self._made("CUcontext", int(device))

    def _CtxPushCurrent(self, context):
        self.contexts.append(context)

    def _CtxPopCurrent(self):
        return self.contexts.pop()

    def _StreamCreate(self, flags):
        return self._made("CUstream", "stream")

    def _StreamSynchronize(self, stream):
        assert self.objects[int(stream)] == "stream"

    def _CtxSynchronize(self):
        pass

    def _EventCreate(self, flags):
        return self._made("CUevent", "event")

    def _EventRecord(self, event, stream):
        assert (self.objects[int(event)], self.objects[int(stream)]) == ("event", "stream")

    def _EventSynchronize(self, event):
        assert self.objects[int(event)] == "event"

    def _StreamWaitEvent(self, stream, event, flags):
        assert self.objects[int(event)] == "event"

    def _MemAllocHost(self, nbytes):
        self.pinned.append(np.empty(nbytes, np.uint8))
        return self.pinned[-1].ctypes.data

    def _MemAlloc(self, nbytes):
        if nbytes + sum(map(len, self.allocations.values())) > self.memory:
            return driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        raw = np.full(nbytes + 256, 0xFF, np.uint8)  # NaN in every float type
        aligned = raw[-raw.ctypes.data % 256 :][:nbytes]
        self.allocations[aligned.ctypes.data] = aligned
        return driver.CUdeviceptr(aligned.ctypes.data)

    def _MemFree(self, address):
        del self.allocations[address]

    def _MemcpyHtoDAsync(self, target, source, nbytes, stream):
        assert any(room.ctypes.data == source for room in self.pinned), "the source is pageable"
        ctypes.memmove(self.view(target, nbytes, np.uint8).ctypes.data, source, nbytes)

    def _MemcpyDtoHAsync(self, target, source, nbytes, stream):
        ctypes.memmove(target, self.view(source, nbytes, np.uint8).ctypes.data, nbytes)

    def _MemcpyDtoDAsync(self, target, source, nbytes, stream):
        assert abs(target - source) >= nbytes, "a copy's ends overlap"
        self.enqueue(lambda: np.copyto(*[self.view(a, nbytes, np.uint8) for a in (target, source)]))

    def _MemsetD8Async(self, target, value, nbytes, stream):
        self.enqueue(lambda: self.view(target, nbytes, np.uint8).fill(value))

    def _ModuleLoadData(self, cubin):
        assert cubin.startswith(b"\x7fELF")
        source, program = self.sources.get(cubin, ""), None
        if source and self.runs:
            text = OPENCL_PRELUDE + with_warps(source.removeprefix(CUDA_PRELUDE))
            program = cl.Program(_queue().context, text).build(cache_dir=False)
        return self._made("CUmodule", (cubin, source, program))

    def _ModuleGetFunction(self, module, symbol):
        cubin, source, program = self.objects[int(module)]
        assert symbol + b"\0" in cubin
        name = symbol.decode()
        if declared := re.search(rf"\) {name}\((.*?)\)", source):
            letters = ["P" if "*" in part else "q" for part in declared[1].split(",") if part]
            self.formats[name] = "".join(letters)
        return self._made("CUfunction", (int(module), name, program and cl.Kernel(program, name)))

    def _ModuleUnload(self, module):
        del self.objects[int(module)]

    def _FuncGetAttribute(self, attribute, function):
        return self.most_threads if attribute.name.endswith("MAX_THREADS_PER_BLOCK") else 0

    def _FuncSetAttribute(self, function, attribute, value):
        assert value <= ATTRIBUTES["MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"]

    def _LaunchKernel(self, function, *rest):
        grid, block, (shared, _, table, extra) = rest[:3], rest[3:6], rest[6:]
        module, name, kernel = self.objects[int(function)]
        assert min(grid) > 0 and np.prod(block) <= self.most_threads and not extra
        formats = self.formats[name]
        addresses = (ctypes.c_void_p * len(formats)).from_address(table)
        arguments = [
            struct.unpack(letter, ctypes.string_at(address, struct.calcsize(letter)))[0]
            for letter, address in zip(formats, addresses)
        ]

        def work():
            assert module in self.objects, "the kernel's module was unloaded"
            self.launches.append(Launched(name, grid, block, shared, arguments))
            arrays = {a: self.allocations[a] for a, f in zip(arguments, formats) if f == "P"}
            if kernel:
                flag, queue = cl.mem_flags.USE_HOST_PTR, _queue()
                buffers = {a: cl.Buffer(queue.context, flag, hostbuf=x) for a, x in arrays.items()}
                for n, (value, letter) in enumerate(zip(arguments, formats)):
                    kernel.set_arg(n, buffers[value] if letter == "P" else np.int64(value))
                cl.enqueue_nd_range_kernel(queue, kernel, (grid[0] * block[0],), block[:1])
                for address, buffer in buffers.items():
                    cl.enqueue_copy(queue, arrays[address], buffer)

        self.enqueue(work)

    def _StreamBeginCapture(self, stream, mode):
        self.capture, self.last = [], []

    def _StreamGetCaptureInfo(self, stream):
        return None, None, None, [driver.CUgraphNode(n) for n in self.last], None, len(self.last)

    def _StreamUpdateCaptureDependencies(self, stream, nodes, data, count, flags):
        assert len(set(map(int, nodes))) == count and flags == 1
        self.last = list(map(int, nodes))

    def _StreamEndCapture(self, stream):
        captured, self.capture = self.capture, None
        return self._made("CUgraph", captured)

    def _GraphInstantiate(self, graph, flags):
        return self._made("CUgraphExec", self.objects[int(graph)])

    def _GraphLaunch(self, graph, stream):
        """In the order least like the one captured, to show any dependency that is missing."""
        waiting = dict(enumerate(self.objects[int(graph)], 1))
        while waiting:
            ready = [n for n, (_, parents) in waiting.items() if waiting.keys().isdisjoint(parents)]
            waiting.pop(ready[-1])[0]()

    def _GraphDestroy(self, graph):
        del self.objects[int(graph)]

    _GraphExecDestroy = _GraphDestroy


@contextmanager
def standing_in(architectures=(), **settings):
    """The device "cuda" on a new Driver. Each module is compiled for `architectures` as well."""
    from support.cuda_libraries import Cublas, Cudnn

    stand_in, real_compile = Driver(**settings), compiler.compile_cubin

    def compile_cubin(source, architecture, *for_users):
        if for_users:
            return real_compile(source, architecture, *for_users)
        for other in architectures:
            assert real_compile(source, other)[0].startswith(b"\x7fELF")
        cubin, symbols = real_compile(source, architecture)
        stand_in.sources[cubin] = source
        return cubin, symbols

    def forget():
        discovery.device_names.cache_clear()
        executor._program.cache_clear()
        programs._programs.clear()

    with pytest.MonkeyPatch.context() as patch:
        opened = {name: device for name, device in discovery._open.items() if "cuda" not in name}
        patch.setattr(discovery, "_open", opened | {"opencl": discovery.runtime_for("opencl")})
        patch.setattr(calls, "driver", stand_in)
        patch.setattr(compiler, "compile_cubin", compile_cubin)
        patch.setattr(programs.store, "get", lambda key: None)
        stand_in.cublas, stand_in.cudnn = Cublas(stand_in, patch), Cudnn(stand_in, patch)
        forget()
        try:
            yield stand_in
        finally:
            forget()
