"""CUDA C++ to cubins, through NVRTC. It needs neither a GPU nor a driver."""

import functools
from collections.abc import Sequence
from typing import Any

from cuda.bindings import nvrtc

from rabbet.base.errors import DeviceError

# One rounding for each operation, and subnormals kept.
EXACT = ("--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")


def _call(name: str, *arguments: Any) -> Any:
    try:
        status, *results = getattr(nvrtc, name)(*arguments)
    except RuntimeError as error:
        raise DeviceError(f"NVRTC cannot be loaded; install the extra 'cuda': {error}") from None
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise DeviceError(f"{name} failed with {status.name}")
    return results[0] if len(results) == 1 else results


@functools.cache
def version() -> str:
    return "{}.{}".format(*_call("nvrtcVersion"))


def compile_cubin(
    source: str, architecture: int, options: Sequence[str] = (), expressions: Sequence[str] = ()
) -> tuple[bytes, list[str]]:
    """Machine code for an architecture such as 80, and the symbols that C++ expressions name."""
    chosen = {option.lstrip("-").partition("=")[0] for option in options}
    defaults = [option for option in EXACT if option[2:].partition("=")[0] not in chosen]
    flags = [
        flag.encode() for flag in (f"--gpu-architecture=sm_{architecture}", *defaults, *options)
    ]
    program = _call("nvrtcCreateProgram", source.encode(), b"kernel.cu", 0, [], [])
    try:
        for expression in expressions:
            _call("nvrtcAddNameExpression", program, expression.encode())
        try:
            _call("nvrtcCompileProgram", program, len(flags), flags)
        except DeviceError as error:
            log = _text(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise DeviceError(f"NVRTC refused the source ({error}):\n{log}") from None
        symbols = [_call("nvrtcGetLoweredName", program, e.encode()).decode() for e in expressions]
        return _text(program, "CUBIN"), symbols
    finally:
        _call("nvrtcDestroyProgram", program)


def _text(program: Any, what: str) -> bytes:
    room = bytearray(_call(f"nvrtcGet{what}Size", program))
    _call(f"nvrtcGet{what}", program, room)
    return bytes(room)
