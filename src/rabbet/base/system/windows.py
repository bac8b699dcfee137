"""Windows, through its API. The constants and the layouts are those of winnt.h, for 64 bits.

The module imports on any system, so that tests there can build its code and decode its records.
"""

import contextlib
import ctypes
import os
import signal
import struct
import time
from collections.abc import Callable, Iterator
from ctypes import byref, c_size_t, c_uint32, c_void_p
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from rabbet.base.system.records import Abi, Processor

# llvmlite has no JITLink for Windows, and RuntimeDyld's COFF relocations overflow: hence ELF.
ABI = Abi("pc-windows-msvc-elf", None, "SwitchToThread", "uint32", jit_link=False, plain_arm=True)
_SIGBREAK = 21  # Ctrl-Break
STOP_SIGNALS = (int(signal.SIGINT), int(signal.SIGTERM), _SIGBREAK)

_ctypes: Any = ctypes  # Its stubs hide what only Windows has.
_CURRENT_PROCESS, _CURRENT_TOKEN, _INVALID_HANDLE = c_void_p(-1), c_void_p(-4), c_void_p(-1).value
_ACCESS_DENIED, _SHARING_VIOLATION = 5, 32
_PAGE_NOACCESS = 1
_GENERIC_WRITE, _OPEN_ALWAYS, _DELETE_ON_CLOSE = 0x4000_0000, 4, 0x0400_0000
_RELATION_CORE, _RELATION_CACHE, _INSTRUCTION_CACHE = 0, 2, 1
_FILE_OBJECT, _OWNER_AND_DACL, _TOKEN_USER, _DENYING_ACE, _INHERIT_ONLY = 1, 1 | 4, 1, 1, 8
# Writing, appending, deleting a child; deleting, changing the list or the owner; generic forms.
_WRITING = 0x2 | 0x4 | 0x40 | 0x1_0000 | 0x4_0000 | 0x8_0000 | 0x1000_0000 | _GENERIC_WRITE
_PRIVILEGED = {"S-1-5-18", "S-1-5-32-544", "S-1-3-4"}  # the system, administrators, the owner
_SDDL_REVISION, _SECURITY_ATTRIBUTES = 1, struct.Struct("IPi4x")
_PROCESSOR_KEY = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
_RETRY_SECONDS = 0.02


@cache
def _dll(name: str) -> Any:
    return _ctypes.WinDLL(name, use_last_error=True)


def _error(path: Path | None = None, code: int | None = None) -> OSError:
    error: OSError = _ctypes.WinError(code or _ctypes.get_last_error())
    error.filename = path and str(path)
    return error


def _check(succeeded: int) -> None:
    if not succeeded:
        raise _error()


def at_fork(**actions: Callable[[], object]) -> None:
    """Windows cannot fork."""


def offer_core() -> None:
    _dll("kernel32").SwitchToThread()


def libraries() -> list[ctypes.CDLL]:
    """Where generated code finds the functions of Python and of C, and the stack's probe."""
    return [ctypes.pythonapi, *map(_dll, ("kernel32", "ucrtbase", "ntdll"))]


def forbid(address: int, nbytes: int) -> None:
    """Make any access to these pages stop the process."""
    protect, before = _dll("kernel32").VirtualProtect, c_uint32()
    _check(protect(c_void_p(address), c_size_t(nbytes), _PAGE_NOACCESS, byref(before)))


# The processor.


class _Core(NamedTuple):
    speed: int  # Windows' "efficiency class", which is highest for the fastest
    cpus: set[int]


def _records(relation: int) -> bytes:
    read, size = _dll("kernel32").GetLogicalProcessorInformationEx, c_uint32()
    read(relation, None, byref(size))
    records = ctypes.create_string_buffer(size.value)
    # A virtual machine may have no records of caches.
    return records.raw if read(relation, records, byref(size)) else b""


def _each(relation: int) -> Iterator[bytes]:
    """The records without their headers."""
    records, start = _records(relation), 0
    while start < len(records):
        _, size = struct.unpack_from("II", records, start)
        yield records[start + 8 : start + size]
        start += size


def _cpus(mask: int, group: int = 0) -> set[int]:
    return {64 * group + bit for bit in range(64) if mask >> bit & 1}


@cache
def _cores() -> list[_Core]:
    fields = [struct.unpack_from("xB22xQH", record) for record in _each(_RELATION_CORE)]
    return [_Core(speed, _cpus(mask, group)) for speed, mask, group in fields]


def affinity() -> set[int]:
    """The logical processors that this process may run on."""
    every = {cpu for core in _cores() for cpu in core.cpus}
    own, system = c_size_t(), c_size_t()
    _check(_dll("kernel32").GetProcessAffinityMask(_CURRENT_PROCESS, byref(own), byref(system)))
    # The masks speak of one group of 64, and are both empty for a process that spans several.
    return every if own.value == system.value else _cpus(own.value)


def _performance_cores() -> list[_Core]:
    allowed = affinity()
    cores = [core for core in _cores() if core.cpus & allowed]
    return [core for core in cores if core.speed == max(each.speed for each in cores)]


def core_count() -> int:
    """The physical performance cores that affinity allows."""
    return max(len(_performance_cores()), 1)


def _caches() -> dict[int, int]:
    """A performance core's share of each level, in bytes."""
    shares, own = {}, {cpu for core in _performance_cores()[:1] for cpu in core.cpus}
    for record in _each(_RELATION_CACHE):
        level, size, kind, mask, group = struct.unpack_from("B3xII20xQH", record)
        if kind != _INSTRUCTION_CACHE and own & (cpus := _cpus(mask, group)):
            shares[level] = size // sum(bool(core.cpus & cpus) for core in _cores())
    return shares


@cache
def processor() -> Processor:
    registry, caches = import_module("winreg"), _caches()
    with registry.OpenKey(registry.HKEY_LOCAL_MACHINE, _PROCESSOR_KEY) as key:
        name, _ = registry.QueryValueEx(key, "ProcessorNameString")
        vendor, _ = registry.QueryValueEx(key, "VendorIdentifier")
    return Processor(name.strip(), vendor, frozenset(), caches.get(1, 0), caches.get(2, 0))


# Files.


def _sid_at(address: int) -> str:
    """A user or a group, in its usual spelling."""
    revision, count, *authority = ctypes.string_at(address, 8)
    parts = struct.unpack(f"{count}I", ctypes.string_at(address + 8, 4 * count))
    return "-".join(map(str, ("S", revision, int.from_bytes(bytes(authority)), *parts)))


@cache
def _user() -> str:
    read, answer = _dll("advapi32").GetTokenInformation, (c_size_t * 32)()
    _check(read(_CURRENT_TOKEN, _TOKEN_USER, answer, ctypes.sizeof(answer), byref(c_uint32())))
    return _sid_at(answer[0])


def _writers(acl: int) -> Iterator[str]:
    """Whom an access control list lets write. What it denies is not relied on."""
    (count,), entry = struct.unpack("4xH2x", ctypes.string_at(acl, 8)), acl + 8
    for _ in range(count):
        kind, flags, size, rights = struct.unpack("BBHI", ctypes.string_at(entry, 8))
        if kind != _DENYING_ACE and rights & _WRITING and not flags & _INHERIT_ONLY:
            yield _sid_at(entry + 8)
        entry += size


def make_private(folder: Path) -> None:
    """Make a folder for this user alone, unless there is one.

    `mkdir(0o700)` would not do. With an older Python the folder inherits whatever installers
    add to AppData's list. With a newer, one made "as administrator" shuts its own user out.
    """
    if folder.is_dir():
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Nothing is inherited, and these three have all rights to the folder and to what it holds.
    rules = "D:P" + "".join(f"(A;OICI;FA;;;{who})" for who in (_user(), "SY", "BA"))
    parse = _dll("advapi32").ConvertStringSecurityDescriptorToSecurityDescriptorW
    _check(parse(rules, _SDDL_REVISION, byref(descriptor := c_void_p()), None))
    try:
        attributes = _SECURITY_ATTRIBUTES.pack(_SECURITY_ATTRIBUTES.size, descriptor.value, False)
        if not (_dll("kernel32").CreateDirectoryW(str(folder), attributes) or folder.is_dir()):
            raise _error(folder)
    finally:
        _dll("kernel32").LocalFree(descriptor)


def is_ours_alone(file: Path | int) -> bool:
    """Whether no other user, administrators aside, can write to a folder or an open file."""
    owner, acl, descriptor = c_void_p(), c_void_p(), c_void_p()
    wanted = _FILE_OBJECT, _OWNER_AND_DACL, byref(owner), None, byref(acl), None, byref(descriptor)
    if isinstance(file, int):
        handle = c_void_p(import_module("msvcrt").get_osfhandle(file))
        failure = _dll("advapi32").GetSecurityInfo(handle, *wanted)
    else:
        failure = _dll("advapi32").GetNamedSecurityInfoW(str(file), *wanted)
    if failure:
        raise _error(None if isinstance(file, int) else file, failure)
    try:
        if not (owner.value and acl.value):  # With no list, as on FAT, anyone may write.
            return False
        return {_sid_at(owner.value), *_writers(acl.value)} <= {_user(), *_PRIVILEGED}
    finally:
        _dll("kernel32").LocalFree(descriptor)


def open_plain(path: str, flags: int) -> int:
    """An opener that does not follow a link."""
    if os.path.islink(path):
        raise OSError(f"{path} is a link")
    return os.open(path, flags)


def replace(source: Path, target: Path, patience: float) -> None:
    """An open file cannot be replaced, so wait some seconds for a reader or a virus scanner."""
    deadline = time.monotonic() + patience
    while True:
        try:
            return os.replace(source, target)
        except PermissionError as error:
            if not target.is_file() and getattr(error, "winerror", 0) == _ACCESS_DENIED:
                raise
            if time.monotonic() >= deadline:
                cause = "is open in another program, or read-only, and so was not replaced"
                raise PermissionError(error.errno, cause, str(target)) from None
        time.sleep(_RETRY_SECONDS)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[bool]:
    """Lock a folder until the block or the process ends. Gives False if another has the lock.

    The lock is a file that is shared with nobody, and that Windows deletes when it is closed.
    """
    create, path = _dll("kernel32").CreateFileW, folder / ".rabbet.lock"
    create.restype = c_void_p
    handle = create(str(path), _GENERIC_WRITE, 0, None, _OPEN_ALWAYS, _DELETE_ON_CLOSE, None)
    if handle == _INVALID_HANDLE:
        if _ctypes.get_last_error() != _SHARING_VIOLATION:
            raise _error(path)
        yield False
        return
    try:
        yield True
    finally:
        _dll("kernel32").CloseHandle(c_void_p(handle))
