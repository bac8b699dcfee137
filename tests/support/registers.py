"""One elementwise primitive compiled alone, at a chosen lane count."""

import ctypes
from functools import cache

import numpy as np

from rabbet.backends.cpu.runtime import native
from rabbet.backends.cpu.target import TARGETS
from rabbet.base import dtypes
from rabbet.kernels import scalars
from rabbet.kernels.builder import Builder


def module_text(name, operands, result, target, lanes=None):
    """LLVM text of `loop(*operands, result, count)`. One lane is the form that devices get."""
    b = Builder("loop", frozenset({target}))
    lanes = lanes or min(map(TARGETS[target].lanes, (*operands, result)))
    *sources, destination = (b.parameter(None) for _ in range(len(operands) + 1))
    with b.loop(b.name(b.parameter(dtypes.int64)), 0, lanes) as i:
        regs = [
            scalars.after_load(b.load(source, i, scalars.stored_as(dtype), lanes), dtype)
            for source, dtype in zip(sources, operands)
        ]
        value = scalars.apply(name, regs, operands, result)
        b.store(destination, i, scalars.before_store(value, result))
    return native.new_module(TARGETS[target]).text({"loop": b.function})


@cache
def _library(name, operands, result, target, lanes):
    text = module_text(name, operands, result, target, lanes)
    return native.load(native.assemble(text, TARGETS[target]), "loop")


def computed(name, *arrays, target, lanes=None, result=None):
    operands, count = tuple(x.dtype for x in arrays), len(arrays[0])
    padded = [np.resize(x, -(-count // 16) * 16) for x in arrays]
    out = np.empty(len(padded[0]), operands[-1] if result is None else result)
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * (len(arrays) + 1), ctypes.c_int64)
    loop = signature(_library(name, operands, out.dtype, target, lanes)["loop"])
    loop(*[x.ctypes.data for x in (*padded, out)], count)
    return out[:count]
