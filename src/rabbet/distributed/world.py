"""The ranks of this run: joining them, meeting them, and ending with them.

Every exchange begins with a meeting, at which the ranks compare what they are about to do. A rank
that ends or fails comes to a meeting too. Where MPI would hang or mix up data, this raises.
"""

import atexit
import ctypes
import functools
import hashlib
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

import numpy as np

from rabbet.backends.cpu.target import thread_count
from rabbet.base import system
from rabbet.base.errors import RabbetError
from rabbet.base.interrupts import Interrupts
from rabbet.base.settings import config

T = TypeVar("T")
_EAGER_SECONDS = 0.05  # of waiting at a meeting, after which a rank sleeps between looks
_GRACE_SECONDS = 2.0  # that a failing rank gives the others to fail in the same way
_CUT_SHORT = "an exchange was cut short, so this rank is out of step with the others"


class RankError(RabbetError, RuntimeError):
    """Ranks that cannot join each other, or that do different things."""


def _launched() -> int:
    """How many ranks the launcher says there are: MPICH's and its kin, Open MPI's, or Slurm's."""
    names = ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE"]
    names += ["SLURM_STEP_NUM_TASKS"] * ("PMIX_RANK" in os.environ)
    return next((int(text) for name in names if (text := os.getenv(name, "")).isdecimal()), 1)


def _takes_cuda(mpi: Any) -> bool:
    """Whether MPI takes CUDA addresses. Open MPI, MPICH and MVAPICH can be asked; mpi4py cannot."""
    try:
        return ctypes.CDLL(mpi.__file__).MPIX_Query_cuda_support() == 1
    except (OSError, AttributeError):
        return False


class World:
    """This process's link to the others. Each method is called by all ranks, in the same order."""

    def __init__(self, mpi: Any) -> None:
        self.mpi, self._link = mpi, mpi.COMM_WORLD.Dup()
        self.rank: int = self._link.rank
        self.size: int = self._link.size
        host = self._link.Split_type(mpi.COMM_TYPE_SHARED)
        self.local_rank: int = host.rank
        self._share_cores(host)
        host.Free()
        self.takes_cuda = all(self._link.allgather(_takes_cuda(mpi)))
        self._process, self._midway = os.getpid(), False
        self._show, sys.excepthook = sys.excepthook, self._uncaught
        atexit.register(self._leave)

    def _share_cores(self, host: Any) -> None:
        own = system.affinity()
        rivals = sum(bool(own & other) for other in host.allgather(own))
        # The order of a sum follows the thread count, and replicas must keep the same bits.
        threads = min(self._link.allgather(max(1, thread_count() // rivals)))
        if not config.threads:
            config._set({"threads": (threads, "this rank's share of the cores")})

    def _meet(self, purpose: str, patience: float = float("inf")) -> bool:
        """Wait for all ranks, and say whether they came for the same purpose."""
        self._midway = True
        code = _code(purpose)
        extremes, start = np.array([code, -code], np.int64), time.monotonic()
        self._meeting = self._link.Iallreduce(self.mpi.IN_PLACE, extremes, self.mpi.MAX)
        while not self._meeting.Test():
            waited = time.monotonic() - start
            if waited > patience:
                return False
            if waited > _EAGER_SECONDS:
                time.sleep(min(waited / 100, 0.01))
            else:
                system.offer_core()
        return bool(extremes[0] == -extremes[1])

    @contextmanager
    def exchange(self, purpose: str) -> Iterator[Any]:
        """The communicator, once every rank has come for this purpose."""
        if self._midway:
            raise RankError(_CUT_SHORT)
        # MPI cannot take a call back, so a signal's handler runs once the exchange is over.
        with Interrupts(fatal=False) as interrupts:
            if not self._meet(purpose):
                purposes = self._link.allgather(purpose)
                self._midway = False
                interrupts.deliver()
                odd = next(n for n, other in enumerate(purposes) if other != purposes[0])
                raise RankError(
                    f"the ranks disagree: rank 0 {purposes[0]}, but rank {odd} {purposes[odd]}. "
                    "All must make the same collective calls, in the same order."
                )
            yield self._link
            self._midway = False

    def fail(self, cause: str, report: Callable[[], None], status: int) -> None:
        """Return if all ranks fail for this cause, which rank 0 reports. Otherwise end them all."""
        if self._midway or not self._meet(f"fails with {cause}", _GRACE_SECONDS):
            print(f"rank {self.rank} of {self.size}:", end=" ", file=sys.stderr)
            report()
            self._abort(status)
        self._midway = False
        if self.rank == 0:
            report()

    def _abort(self, status: int) -> NoReturn:
        _flush()
        self.mpi.COMM_WORLD.Abort(status)
        os._exit(status)

    def _is_open(self) -> bool:
        return os.getpid() == self._process and not self.mpi.Is_finalized()

    def _uncaught(self, kind: Any, error: BaseException, traceback: Any) -> None:
        show = functools.partial(self._show, kind, error, traceback)
        self.fail(repr(error), show, 1) if self._is_open() else show()

    def _leave(self) -> None:
        if self._is_open() and self._midway:
            print(f"rank {self.rank} of {self.size}: {_CUT_SHORT}", file=sys.stderr)
            self._abort(1)
        while self._is_open() and not self._meet("has ended"):
            self._link.allgather("has ended")


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(0.2)  # A launcher drops the output that it has not yet passed on.


@atexit.register
def _fail_before_joining() -> None:
    """After an uncaught error, end by a signal. Otherwise MPICH lets the others wait forever."""
    if hasattr(sys, "last_value") and _launched() > 1 and not joined():
        _flush()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


@functools.lru_cache(256)
def _code(purpose: str) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(purpose).encode(), digest_size=7).digest())


@functools.cache
def world() -> Any:
    """The World, joined at first use, or None where this process is alone."""
    expected = _launched()
    if expected == 1 and "mpi4py.MPI" not in sys.modules:
        return None
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise RankError(
            f"{expected} ranks were started, but MPI cannot be loaded ({error}). Run `pip install "
            "'rabbet[mpi]'`, and `pip install mpich` if the system has no MPI."
        ) from None
    found = MPI.COMM_WORLD.size if MPI.Is_initialized() and not MPI.Is_finalized() else 1
    if found < expected:
        raise RankError(
            f"{expected} ranks were started, but MPI sees {found}. Use the mpiexec of the MPI "
            "library that mpi4py loads."
        )
    return World(MPI) if found > 1 else None


def joined() -> Any:
    """The World if this process has joined one, and otherwise None."""
    return world() if world.cache_info().currsize else None


def rank() -> int:
    """This process's number, from 0."""
    return world().rank if world() else 0


def size() -> int:
    """How many ranks there are."""
    return world().size if world() else 1


def local_rank() -> int:
    """This process's number among those on its host, as for choosing a GPU."""
    return world().local_rank if world() else 0


def from_each(purpose: str, thing: T) -> list[T]:
    """Every rank's Python object, in the ranks' order."""
    if not world():
        return [thing]
    with world().exchange(purpose) as link:
        return link.allgather(thing)


def on_first(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function on rank 0 alone. Its result, or its error, is that of every rank."""
    if not world():
        return function(*arguments)
    result = error = None
    if rank() == 0:
        try:
            result = function(*arguments)
        except (RabbetError, OSError) as caught:
            error = caught
    with world().exchange("waits for rank 0's files") as link:
        told = link.bcast((result, error))
    outcome: Any = told if rank() else (result, error)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]
