"""LLVM text to machine code, and machine code into the process. llvmlite is imported on use."""

import itertools
import mmap
import sys
from functools import cache, lru_cache
from typing import Any

from rabbet.backends.cpu.codegen.printer import Module
from rabbet.backends.cpu.runtime.symbols import address_of, needed_by
from rabbet.backends.cpu.target import Target
from rabbet.base import forks, system
from rabbet.base.errors import AllocationError, DeviceError

_library_numbers = itertools.count()
# A linker keeps some 10 kB for each library that it ever loaded, until the last of them is dropped.
_LIBRARIES_PER_LINKER = 32
_LLVM_BYTES = 200 << 20  # libllvmlite 0.50 maps about 160 MB
_LLVM_WORKING_BYTES = 4 << 20  # to set it up and compile a small program


def _has_room(nbytes: int) -> bool:
    try:
        mmap.mmap(-1, nbytes).close()
    except (OSError, MemoryError):
        return False
    return True


def _no_room() -> AllocationError:
    """llvmlite blames a missing file, and the loader's own words fit a `noexec` mount too."""
    return AllocationError(
        "this process has run out of address space or memory while loading LLVM, which needs "
        f"about {_LLVM_BYTES >> 20} MB. Raise the limit (`ulimit -v`, or your job's), or do "
        "without compiling: RABBET_BACKEND=interpreter."
    )


@cache
@forks.delaying_fork()
def _llvm() -> Any:
    try:
        llvm = forks.import_whole("llvmlite.binding")
    except (OSError, ImportError, MemoryError) as error:
        if not _has_room(_LLVM_BYTES):
            raise _no_room() from error
        raise
    if not _has_room(_LLVM_WORKING_BYTES):
        raise _no_room()  # LLVM would abort the process
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # A child forked while another thread is inside LLVM would find this lock held for ever.
    forks.held_across.append(lambda: llvm.ffi.lib._lock)
    return llvm


def _is_plain_arm(target: Target) -> bool:
    return target.architecture == "aarch64" and target.abi.plain_arm


@cache
def _machine(target: Target) -> Any:
    triple = f"{target.architecture}-{target.abi.triple}"
    reloc, model = ("pic", "small") if target.abi.jit_link else ("static", "large")
    names = ["prfchw"] * (target.architecture == "x86_64") + target.features
    if _is_plain_arm(target):
        triple, names = "aarch64-none-elf", [*names, "reserve-x18"]
    features = ",".join(f"+{name}" for name in names)
    return (
        _llvm()
        .Target.from_triple(triple)
        .create_target_machine(
            cpu=target.processor, features=features, opt=2, reloc=reloc, codemodel=model
        )
    )


@lru_cache(1)
def _linker(generation: int) -> Any:
    """A new one for each `generation`, which is only the key of this cache."""
    return _llvm().create_lljit_compiler(use_jit_link=system.ABI.jit_link, suppress_errors=True)


def new_module(target: Target) -> Module:
    bits = 8 * target.vector_bytes
    vectors = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
    probes = ' "probe-stack"="inline-asm"' * _is_plain_arm(target)
    return Module(f'{vectors} "no-builtins"{probes}')


def assemble(text: str, target: Target, readable: bool = False) -> Any:
    """An object file, or with `readable` its assembly."""
    llvm, machine = _llvm(), _machine(target)
    # A context of its own, since one keeps every constant and type that it has ever seen.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        return machine.emit_assembly(module) if readable else machine.emit_object(module)


def load(code: bytes, *symbols: str, **imports: int) -> Any:
    """A mapping from symbols to addresses. The code is unloaded when the mapping is dropped."""
    library = _llvm().JITLibraryBuilder().add_object_img(code)
    for symbol in symbols:
        library.export_symbol(symbol)
    for symbol in needed_by(code):
        if (address := imports.get(symbol) or address_of(symbol)) is None:
            raise DeviceError(
                f"compiled code calls {symbol}, which this process does not have. To do without "
                "compiling, set RABBET_BACKEND=interpreter."
            )
        library.import_symbol(symbol, address)
    number = next(_library_numbers)
    return library.link(_linker(number // _LIBRARIES_PER_LINKER), f"rabbet{number}")


def versions() -> str:
    """What machine code depends on, besides its source and its target."""
    return f"{forks.import_whole('llvmlite').__version__} {sys.platform} {sys.version}"
