"""What Linux and macOS have in common."""

import contextlib
import ctypes
import fcntl
import os
import signal
import stat
from collections.abc import Iterator
from pathlib import Path

STOP_SIGNALS = (int(signal.SIGINT), int(signal.SIGTERM))
at_fork, offer_core = os.register_at_fork, os.sched_yield


def affinity() -> set[int]:
    """The logical processors that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def libraries() -> list[ctypes.CDLL]:
    """Where generated code finds the functions of Python and of C."""
    return [ctypes.pythonapi]  # which is the whole process


def forbid(address: int, nbytes: int) -> None:
    """Make any access to these pages stop the process."""
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), 0):
        raise OSError(ctypes.get_errno(), "cannot protect a guard page")


def make_private(folder: Path) -> None:
    """Make a folder for this user alone, unless there is one."""
    folder.mkdir(0o700, parents=True, exist_ok=True)


def is_ours_alone(file: Path | int) -> bool:
    """Whether no other user, the administrator aside, can write to a folder or an open file."""
    status = os.stat(file)
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def open_plain(path: str, flags: int) -> int:
    """An opener that neither follows a link nor waits at a pipe."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def replace(source: Path, target: Path, patience: float) -> None:
    """Whoever has the target open goes on reading the old file, so there is nothing to wait for."""
    os.replace(source, target)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[bool]:
    """Lock a folder until the block or the process ends. Gives False if another has the lock."""
    descriptor, ours = os.open(folder, os.O_RDONLY), True
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Any other error is from a network file system that has no locks.
            ours = not isinstance(error, BlockingIOError)
        yield ours
    finally:
        os.close(descriptor)
