"""Compiled code on disk, shared by processes. A cache that fails only costs time."""

import contextlib
import functools
import hashlib
import os
import re
import stat
from pathlib import Path

from rabbet.base import system
from rabbet.base.files import atomic_write
from rabbet.base.settings import config, report
from rabbet.base.version import __version__

_FORMAT = b"rabbet-code-1\n"
_CHECKSUM_BYTES = 32
_LAYERS = ("base", "graph", "primitives", "transforms", "passes", "schedule", "kernels", "backends")
# Whatever else the folder holds is not ours to count or delete.
_OURS = re.compile(r"[0-9a-f]{40}\.code|\.[0-9a-f]{40}\.code\.[0-9a-f]+\.partial")


def cache_folder() -> Path:
    """The folder that the settings select."""
    if config.cache_dir:
        return Path(os.path.expanduser(config.cache_dir))
    import platformdirs  # Here because it would slow `import rabbet`.

    return platformdirs.user_cache_path("rabbet", appauthor=False)


@functools.cache
def _build() -> bytes:
    """Names this version of the compiler, down to edits of its source files."""
    root, stamps = os.path.dirname(os.path.dirname(__file__)), [__version__]
    for layer in _LAYERS:
        for folder, _, names in os.walk(os.path.join(root, layer)):
            for name in names:
                if name.endswith(".py"):
                    status = os.stat(os.path.join(folder, name))
                    stamps.append(f"{name} {status.st_size} {status.st_mtime_ns}")
    return "\n".join(sorted(stamps)).encode()


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.blake2b(name.encode() + code, digest_size=_CHECKSUM_BYTES).digest()


class DiskStore:
    """A file for each key: the format's name, a checksum of its name and code, and the code."""

    def __init__(self) -> None:
        self._room: dict[tuple[Path, int], int] = {}  # bytes to write before the next trim

    def get(self, key: str) -> bytes | None:
        if not config.cache_size:
            return None
        path = self._path(key)
        try:
            if not self._trusted(path.parent):
                return None
            # Checked once it is open, so that the file checked is the file read.
            with open(path, "rb", opener=system.open_plain) as file:
                status = os.fstat(file.fileno())
                if not (stat.S_ISREG(status.st_mode) and system.is_ours_alone(file.fileno())):
                    return None
                if status.st_size > config.cache_size * 2**20:
                    return None
                header, code = file.read(len(_FORMAT) + _CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        if header != _FORMAT + _checksum(path.name, code):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return code

    def put(self, key: str, code: bytes) -> None:
        path, limit = self._path(key), config.cache_size * 2**20
        entry = _FORMAT + _checksum(path.name, code) + code
        if len(entry) > limit:
            return
        try:
            system.make_private(path.parent)
            if not self._trusted(path.parent):
                return
            if path.is_symlink():
                path.unlink()  # Or the file that it leads to would be overwritten.
            with atomic_write(path, durable=False) as file:
                os.chmod(file.name, 0o600)
                file.write(entry)
            room = self._room.get((path.parent, limit), 0) - len(entry)
            if room < 0:
                # Other processes write too, so the folder is measured again well before it fills.
                room = min(limit - _trim(path.parent, limit), limit // 16)
            self._room[path.parent, limit] = room
        except OSError as error:
            report(1, f"compiled code is not cached: {error}")

    def _path(self, key: str) -> Path:
        name = hashlib.blake2b(_build() + key.encode(), digest_size=20).hexdigest()
        return cache_folder() / f"{name}.code"

    def _trusted(self, folder: Path) -> bool:
        trusted = system.is_ours_alone(folder)
        if not trusted:
            report(1, f"the cache folder {folder} is not used: other users can write to it")
        return trusted


def _trim(folder: Path, limit: int) -> int:
    """Delete the entries used longest ago until the rest fit, and give their size."""
    entries = []
    for name in filter(_OURS.fullmatch, os.listdir(folder)):
        with contextlib.suppress(OSError):
            status = os.lstat(folder / name)
            entries.append((status.st_mtime_ns, status.st_size, name))
    total = sum(size for _, size, _ in entries)
    goal = limit if total <= limit else limit - limit // 8
    for _, size, name in sorted(entries):
        if total <= goal:
            break
        with contextlib.suppress(OSError):
            os.unlink(folder / name)
        total -= size
    return total


store = DiskStore()
