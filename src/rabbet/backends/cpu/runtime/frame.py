"""The words at the start of a call's workspace, which all of its kernels can reach.

A message to the host is a handler's number followed by its arguments. The first three words are
such a message: the one that the call ends with, if STATUS is positive.
"""

from rabbet.base.dtypes import bool_, int32, int64
from rabbet.base.system import Abi
from rabbet.kernels.builder import Builder
from rabbet.kernels.ir import Reg

# STATUS is 0 while all is well, and RAISED once the calling thread has a Python exception.
STATUS, VALUE, SIZE, HOST, POOL, CALLER, POLLED, SCRATCH, SCRATCH_STRIDE, ARRAYS = range(10)
RAISED = -1


def word(builder: Builder, pointer: Reg, number: int) -> Reg:
    return builder.offset(pointer, 8 * number)


def atomic_load(builder: Builder, pointer: Reg) -> Reg:
    return builder.emit("atomic_load", (pointer,), (int64, 1))


def atomic_store(builder: Builder, pointer: Reg, value: Reg | int) -> None:
    builder.emit("atomic_store", (pointer, builder.index(value)))


def atomic_add(builder: Builder, pointer: Reg, value: Reg | int) -> Reg:
    return builder.emit("atomic_add", (pointer, builder.index(value)), (int64, 1))


def swap_if(builder: Builder, pointer: Reg, old: Reg | int, new: Reg | int) -> Reg:
    operands = (pointer, builder.index(old), builder.index(new))
    return builder.emit("swap_if", operands, (bool_, 1))


def return_if_failed(builder: Builder, frame: Reg) -> None:
    with builder.when(atomic_load(builder, frame).ne(0)):
        builder.emit("return")


def nanoseconds(builder: Builder, abi: Abi) -> Reg:
    time = builder.local(16)
    if abi.clock is not None:
        builder.call("clock_gettime", builder.literal(abi.clock, int32), time)
        return builder.load(time, 0, int64) * 10**9 + builder.load(time, 1, int64)
    builder.call("QueryPerformanceCounter", time)
    builder.call("QueryPerformanceFrequency", word(builder, time, 1))
    ticks, rate = builder.load(time, 0, int64), builder.load(time, 1, int64)
    # Whole seconds apart, since ticks * 10**9 would overflow within the hour.
    seconds, rest = builder.op("div", ticks, rate), builder.op("rem", ticks, rate)
    return seconds * 10**9 + builder.op("div", rest * 10**9, rate)
