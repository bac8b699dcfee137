"""The native code that all programs share: the way in from Python, and the ways back to it."""

import ctypes
from typing import Any

import numpy as np

from rabbet.backends.cpu.runtime import frame, native, pool
from rabbet.backends.cpu.target import Target
from rabbet.backends.protocol import CodeStore
from rabbet.base import forks
from rabbet.base.dtypes import BY_NAME, int32, int64
from rabbet.base.memory import allocate
from rabbet.base.system import Abi
from rabbet.kernels.builder import Builder
from rabbet.kernels.ir import Function, Reg

# A header's words. The values of the named sizes follow them.
MAIN, POOL, UNLOCKS, ARENA, SCRATCH, SCRATCH_STRIDE, SIZES = range(7)
_NAMES = ("rabbet_dispatch", "rabbet_poll", "rabbet_host", "rabbet_enter")
_POLL_EVERY = 50_000_000  # nanoseconds
_DATA = object.__basicsize__ // 8  # the word of a NumPy array that points to its elements


def _object(k: Builder, function: str, *arguments: Any) -> Reg:
    return k.emit("call", list(map(k.index, arguments)), (None, 1), function)


def _thread_id(k: Builder, abi: Abi) -> Reg:
    return k.call("PyThread_get_thread_ident", returns=BY_NAME[abi.thread_id]).convert(int64)


def _host() -> Function:
    """(frame, message): have the host handle a message."""
    k = Builder("host")
    call, message = k.parameter(None), k.parameter(None)
    state = k.call("PyGILState_Ensure", returns=int32)
    address = _object(k, "PyLong_FromVoidPtr", message)
    result = k.call("PyObject_CallOneArg", k.load(call, frame.HOST, None), address, returns=int64)
    with k.when(result.eq(0)):
        frame.atomic_store(k, call, frame.RAISED)
    k.call("Py_DecRef", address)
    k.call("Py_DecRef", result)
    k.call("PyGILState_Release", state)
    return k.function


def _poll(abi: Abi) -> Function:
    """(frame): on the calling thread, now and then, let Python handle Ctrl-C and other signals."""
    k = Builder("poll")
    call = k.parameter(None)
    caller = _thread_id(k, abi).eq(k.load(call, frame.CALLER, int64))
    with k.when(caller & frame.atomic_load(k, call).eq(0)):
        now, before = frame.nanoseconds(k, abi), k.load(call, frame.POLLED, int64)
        with k.when(now - before > _POLL_EVERY):
            k.store(call, frame.POLLED, now)
            with k.when(before.ne(0)):
                state = k.call("PyGILState_Ensure", returns=int32)
                with k.when(k.call("PyErr_CheckSignals", returns=int32).ne(0)):
                    frame.atomic_store(k, call, frame.RAISED)
                k.call("PyGILState_Release", state)
    return k.function


def _enter(host: Function, abi: Abi) -> Function:
    """Takes one tuple: the host's handler, the header, the workspace, and the other arrays."""
    k = Builder("enter")
    items = k.parameter(None)

    def data(number: Any) -> Reg:
        return k.load(_object(k, "PyTuple_GetItem", items, number), _DATA, None)

    header, call = data(1), data(2)
    with k.loop(k.name(k.call("PyTuple_Size", items, returns=int64)), start=3) as number:
        k.store(call, number - 2 + frame.ARRAYS, data(number))
    scratch = k.offset(call, k.load(header, SCRATCH, int64))
    words = {
        frame.STATUS: k.index(0),
        frame.POLLED: k.index(0),
        frame.ARRAYS: k.offset(call, k.load(header, ARENA, int64)),
        frame.HOST: _object(k, "PyTuple_GetItem", items, 0),
        frame.POOL: k.load(header, POOL, None),
        frame.CALLER: _thread_id(k, abi),
        frame.SCRATCH: scratch,
        frame.SCRATCH_STRIDE: k.load(header, SCRATCH_STRIDE, int64),
    }
    for number, value in words.items():
        k.store(call, number, value)
    run = k.load(header, MAIN, None), frame.word(k, header, SIZES), 0, scratch, call
    with k.when(k.load(header, UNLOCKS, int64).ne(0)):
        thread = _object(k, "PyEval_SaveThread")
        k.call(*run)
        k.call("PyEval_RestoreThread", thread)
    with k.otherwise():
        k.call(*run)
    with k.when(k.load(call, frame.STATUS, int64) > 0):
        k.call(host, call, call)
    return k.function


def shared_text(target: Target) -> str:
    host, poll = _host(), _poll(target.abi)
    functions = (pool.dispatch(target, poll), poll, host, _enter(host, target.abi))
    return native.new_module(target).text(dict(zip(_NAMES, functions)))


class Runtime:
    """It is never unloaded, since its workers may be running it when Python exits."""

    def __init__(self, target: Target, store: CodeStore) -> None:
        code = store.get(key := f"cpu runtime {target.name} {native.versions()}")
        if code is None:
            store.put(key, code := native.assemble(shared_text(target), target))
        self.library = native.load(code, *_NAMES)
        self.symbols = {name: self.library[name] for name in _NAMES}
        # This kind of function is called with the GIL held, and raises what the code leaves set.
        self.enter = ctypes.PYFUNCTYPE(None, ctypes.py_object)(self.symbols["rabbet_enter"])
        self.pools: dict[int, np.ndarray] = {}
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        forks.in_child(self._forget_workers)

    def pool(self, threads: int) -> int:
        """The address of a pool. Its workers start when it is first given tasks."""
        words = allocate((max(512, pool.pool_words(threads)),), int64)
        words[:] = 0
        words[pool.THREADS] = threads
        return self.pools.setdefault(threads, words).ctypes.data

    def _forget_workers(self) -> None:
        for words in self.pools.values():
            words[pool.THREADS + 1 :] = 0


_runtimes: list[Runtime] = []


def runtime(target: Target, store: CodeStore) -> Runtime:
    """The process's one runtime, which serves every target that the processor can run."""
    if not _runtimes:
        _runtimes.append(Runtime(target._replace(dots=()), store))
    return _runtimes[0]
