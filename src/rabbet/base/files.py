"""Writing a file so that a crash or a full disk never leaves half of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from rabbet.base import system

_PATIENCE = 3.0  # seconds for which a durable file waits, where an open one cannot be replaced


@contextmanager
def atomic_write(path: str | os.PathLike[str], durable: bool = True) -> Iterator[BinaryIO]:
    """A binary file that takes the place of `path` once it is whole, and not before."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{target.name[:64]}.{os.urandom(6).hex()}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        system.replace(partial, target, _PATIENCE * durable)
    except OSError as error:
        if error.filename in (None, partial, str(partial)) and error.errno:
            raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
        raise
    finally:
        if os.path.lexists(partial):
            partial.unlink()
