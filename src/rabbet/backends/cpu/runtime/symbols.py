"""The functions that an object file calls but does not define, and where the process has them.

LLVM adds calls of its own, such as to `memcpy`, so only the object itself can tell.
"""

import ctypes
import struct
from collections.abc import Iterator

from rabbet.base import system

_ELF_SYMBOLS = _MACH_O_SYMBOLS = 2  # SHT_SYMTAB, LC_SYMTAB
_UNDEFINED_EXTERNAL = 1  # Mach-O's N_UNDF | N_EXT
_LINKERS_OWN = {"", "_GLOBAL_OFFSET_TABLE_"}


def _name_at(code: bytes, start: int) -> str:
    return code[start : code.index(0, start)].decode()


def _of_elf(code: bytes) -> Iterator[str]:
    start, size, count = struct.unpack_from("<40xQ10xHH", code)
    sections = [struct.unpack_from("<4xI16xQQI", code, start + n * size) for n in range(count)]
    for kind, first, nbytes, link in sections:
        if kind == _ELF_SYMBOLS:
            for name, section in struct.iter_unpack("<I2xH16x", code[first : first + nbytes]):
                if section == 0:
                    yield _name_at(code, sections[link][1] + name)


def _of_mach_o(code: bytes) -> Iterator[str]:
    (commands,), start = struct.unpack_from("<16xI", code), 32
    for _ in range(commands):
        kind, size, first, count, names = struct.unpack_from("<5I", code, start)
        if kind == _MACH_O_SYMBOLS:
            for name, type in struct.iter_unpack("<IB11x", code[first : first + 16 * count]):
                if type == _UNDEFINED_EXTERNAL:
                    yield _name_at(code, names + name).removeprefix("_")
        start += size


def needed_by(code: bytes) -> set[str]:
    """By their names in C."""
    return set(_of_elf(code) if code.startswith(b"\x7fELF") else _of_mach_o(code)) - _LINKERS_OWN


def address_of(name: str) -> int | None:
    for library in system.libraries():
        if (function := getattr(library, name, None)) is not None:
            return ctypes.cast(function, ctypes.c_void_p).value
    return None
