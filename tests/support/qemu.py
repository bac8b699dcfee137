"""Running programs that were compiled for Arm, under QEMU, from a Python for any processor.

Each call becomes an executable, whose data is a copy of all the call's memory. It runs the program
on one thread and writes that memory out. Needs Debian's qemu-user and binutils-aarch64-linux-gnu.
"""

import contextlib
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import rabbet as rb
from rabbet.backends.cpu import backend
from rabbet.backends.cpu.runtime import entry, frame, native
from rabbet.backends.cpu.runtime.program import Program
from rabbet.backends.cpu.target import TARGETS

_BASE = 0x1000_0000
_START = """
.global _start, rabbet_poll
_start:
    ldr x0, ={sizes}
    mov x1, 0
    ldr x2, ={scratch}
    ldr x3, ={frame}
    bl rabbet_main
    mov x0, 1
    ldr x1, ={frame}
    ldr x2, ={nbytes}
    mov x8, 64  // write
    svc 0
    mov x0, 0
    mov x8, 93  // exit
    svc 0
rabbet_poll:
    ret
.data
.incbin "memory"
"""


def run(code, items):
    """What `entry` does for a native call. `items` are as it takes them."""
    _, header, space, *arrays = items
    arrays = [space, header, *map(np.asarray, arrays)]
    starts = np.cumsum([0] + [-(-x.nbytes // 64) * 64 for x in arrays])
    memory = np.zeros(starts[-1], np.uint8)
    for x, start in zip(arrays, starts):
        memory[start : start + x.nbytes] = np.frombuffer(x.tobytes(), np.uint8)
    words, scratch = memory.view(np.int64), _BASE + header[entry.SCRATCH]
    words[: frame.ARRAYS] = 0
    words[frame.SCRATCH] = scratch
    addresses = _BASE + np.array([header[entry.ARENA], *starts[2:-1]])
    words[frame.ARRAYS : frame.ARRAYS + len(addresses)] = addresses
    sizes = _BASE + starts[1] + 8 * entry.SIZES
    start = _START.format(sizes=sizes, scratch=scratch, frame=_BASE, nbytes=memory.size)
    with tempfile.TemporaryDirectory() as folder:
        for name, data in {"memory": memory, "main.o": code, "start.s": start.encode()}.items():
            Path(folder, name).write_bytes(data)
        for command in (
            "aarch64-linux-gnu-as start.s -o start.o",
            f"aarch64-linux-gnu-ld start.o main.o -Tdata={_BASE:#x} -o program",
            "qemu-aarch64 -cpu max program",
        ):
            output = subprocess.check_output(command.split(), cwd=folder)
    assert len(output) == memory.size
    for x, start in zip(arrays[2:], starts[2:]):
        if (after := output[start : start + x.nbytes]) != x.tobytes():
            x[...] = np.frombuffer(after, x.dtype).reshape(x.shape)


class _Emulated(Program):
    def __init__(self, image, graph, reusable, threads, _):
        runtime = SimpleNamespace(symbols={}, pool=lambda _: 0, enter=partial(run, image.code))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(native, "load", lambda *_: {"rabbet_main": 0})
            super().__init__(image, graph, reusable, threads, runtime)


@contextlib.contextmanager
def on_arm(*features):
    """Whatever is compiled in here is for Arm with these features, and runs under QEMU."""
    with pytest.MonkeyPatch.context() as patch, rb.config.override(features=()):
        patch.setattr(backend, "selected_target", lambda: TARGETS["neon"].with_features(features))
        patch.setattr(backend, "thread_count", lambda: 1)
        patch.setattr(backend, "runtime", lambda *_: None)
        patch.setattr(backend, "Program", _Emulated)
        yield
