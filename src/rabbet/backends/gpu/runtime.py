"""What a kind of device must provide, and what is built on that alone."""

import gc
import os
import threading
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from rabbet.backends.gpu.launch import Entry, Launch, Limits, Parameter, Traits
from rabbet.backends.gpu.memory import Block, DeviceBuffer, Pool
from rabbet.backends.protocol import CodeStore
from rabbet.base.errors import AllocationError, DeviceError, RabbetWarning
from rabbet.base.memory import dense_copy

if TYPE_CHECKING:
    from rabbet.backends.gpu.kernel import Job
    from rabbet.schedule.steps import Step


class Span(NamedTuple):
    """Memory that starts `offset` bytes into a block."""

    block: Block
    offset: int = 0


class Hoarder(Protocol):
    def let_go(self) -> None:
        """Drop the memory that is only kept for speed."""


class Runtime(ABC):
    """One device and its one queue. Any thread may call any public method."""

    replays = False  # whether `record` works
    dlpack_device: tuple[int, int] | None = None  # its kind and number, if `lend` works

    def __init__(
        self, name: str, description: str, limits: Limits, traits: Traits, capacity: int
    ) -> None:
        self.name, self.description, self.limits, self.traits = name, description, limits, traits
        self.pool = Pool(self._reserve, self._release, capacity)
        self.hoarders: weakref.WeakSet[Hoarder] = weakref.WeakSet()
        self.entries: weakref.WeakValueDictionary[str, Entry] = weakref.WeakValueDictionary()
        self.lock, self._process = threading.RLock(), os.getpid()
        self._holder: int | None = None  # the thread that is inside `active`
        self._warned: set[str] = set()

    @property
    def has_float64(self) -> bool:
        return True

    def fall_back(self, wanted: str, instead: str, error: Exception) -> None:
        """Say, once for each thing that was `wanted`, that work takes a slower way."""
        if wanted not in self._warned:
            message = f"{self.name} falls back: it cannot use {wanted}, and {instead}. {error}"
            warnings.warn(message, RabbetWarning, stacklevel=2)
            self._warned.add(wanted)

    def give_up_recording(self, error: Exception) -> None:
        self.fall_back("a CUDA graph", "launches its kernels one by one", error)

    def active(self) -> AbstractContextManager[Any]:
        """The device, for this thread alone."""
        if os.getpid() != self._process:
            raise DeviceError(
                f"{self.name} was opened before this process was forked, and its driver does not "
                "survive that. Start workers with multiprocessing's 'spawn' method."
            )
        return self.lock if self._holder == threading.get_ident() else self._taken()

    @contextmanager
    def _taken(self) -> Iterator[None]:
        with self.lock, self._driving():
            try:
                self._holder = threading.get_ident()
                yield
            finally:
                self._holder = None

    def allocate(self, nbytes: int) -> Block:
        with self.active():
            block = self.pool.take(nbytes)
            if block is None:
                self._make_room()
                block = self.pool.take(nbytes)
            if block is None:
                raise AllocationError(
                    f"cannot allocate {nbytes:,} bytes on {self.name}, which has "
                    f"{self.pool.capacity:,}, of which Rabbet holds {self.pool.reserved:,}"
                )
            return block

    def _make_room(self) -> None:
        """Give the driver back all memory that no array needs. The caller holds the device."""
        for hoarder in list(self.hoarders):
            hoarder.let_go()
        gc.collect()
        self.pool.trim()

    def upload(self, data: np.ndarray) -> DeviceBuffer:
        buffer = DeviceBuffer(self, data.shape, data.dtype)
        self.write(buffer.block, data)
        return buffer

    def write(self, block: Block, data: np.ndarray, offset: int = 0) -> None:
        """Once this returns, `data` may change."""
        if data.size:
            dense = data if data.flags.c_contiguous else dense_copy(data, data.dtype)
            with self.active():
                self._write(block.handle, offset, dense.reshape(-1).view(np.uint8))

    def read(self, data: np.ndarray, block: Block, offset: int = 0) -> None:
        """Fill dense `data`, when all earlier work is done."""
        if data.size:
            with self.active():
                self._read(data.reshape(-1).view(np.uint8), block.handle, offset)

    def copy(self, target: Block, source: Block, nbytes: int, to: int = 0, start: int = 0) -> None:
        if nbytes:
            with self.active():
                self._copy(target.handle, to, source.handle, start, nbytes)

    def clear(self, block: Block, nbytes: int) -> None:
        with self.active():
            self._clear(block.handle, nbytes)

    def launch(self, launch: Launch, arrays: Sequence[Block]) -> None:
        if all(launch.grid):
            with self.active():
                self._launch(launch, [block.handle for block in arrays])

    def synchronize(self) -> None:
        with self.active():
            self._synchronize()

    def address(self, span: Span) -> int:
        """The number by which other libraries know this memory."""
        raise DeviceError(f"memory on {self.name} has no addresses")

    def lend(self, buffer: DeviceBuffer, stream: int, borrower: object) -> int:
        """An address for another library to use on its stream, while `borrower` lives."""
        raise DeviceError(f"memory on {self.name} cannot be lent")

    def offload(self, job: "Job", step: "Step") -> bool:
        """Give a step to a vendor's library, if there is one that takes it."""
        return False

    def record(self, work: Callable[[], None]) -> Callable[[], None] | None:
        """What queues again all that `work` would queue, or None if that cannot be recorded."""
        return None

    def recorded_last(self) -> list[Any]:
        """While recording, the nodes that the next work will wait for."""
        return []

    def record_after(self, nodes: list[Any]) -> None:
        """While recording, let the next work wait for just these nodes."""
        raise DeviceError(f"{self.name} makes no recordings")

    @abstractmethod
    def load(
        self, source: str, kernels: Mapping[str, tuple[Parameter, ...]], store: CodeStore
    ) -> list[Entry]:
        """Compile the printer's text, whose kernels have these names and parameters."""

    @abstractmethod
    def load_user_kernel(self, source: str, name: str, options: Sequence[str]) -> Entry:
        """Compile a user's text, and ask the compiler for a kernel's parameters."""

    @abstractmethod
    def _driving(self) -> Any:
        """A context in which the driver may be called, and its errors become Rabbet's."""

    @abstractmethod
    def _reserve(self, nbytes: int) -> Any: ...

    @abstractmethod
    def _release(self, handle: Any) -> None: ...

    @abstractmethod
    def _write(self, handle: Any, offset: int, data: np.ndarray) -> None: ...

    @abstractmethod
    def _read(self, data: np.ndarray, handle: Any, offset: int) -> None: ...

    @abstractmethod
    def _copy(self, target: Any, to: int, source: Any, start: int, nbytes: int) -> None: ...

    @abstractmethod
    def _clear(self, handle: Any, nbytes: int) -> None: ...

    @abstractmethod
    def _launch(self, launch: Launch, handles: list[Any]) -> None: ...

    @abstractmethod
    def _synchronize(self) -> None: ...
