"""Claims: how a thread changes arrays so that every other sees them as before, or as after.

A writer takes the values out of the handles that it will write, and leaves one `Claim` in them all.
Nobody can then get a new reference to those values, so it may count the old ones, and overwrite
what nothing else sees. It ends by giving every handle a value at once. Whoever finds a Claim:

- to write, waits for it to end;
- to read, waits if it overwrites, and otherwise takes the old value.

Reading a handle that holds no Claim needs no lock. Claims are placed under `lock`, all or none, so
writers cannot deadlock. One that overwrites waits for nothing, and ends without the lock.

Python looks for signals, and lets other threads run, only at calls and loops. Ending a claim has
neither, so Ctrl-C cannot leave one behind. `jit/callpath.py` writes the same steps out in line.
"""

import functools
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat
from threading import get_ident
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import numpy as np

from rabbet.base import forks
from rabbet.base.errors import RabbetWarning
from rabbet.base.memory import dense_copy
from rabbet.base.ownership import only_in
from rabbet.base.versions import watched
from rabbet.graph.builder import thread, warn
from rabbet.graph.values import Const

if TYPE_CHECKING:
    from rabbet.arrays.handle import Handle

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_RECHECK_SECONDS = 0.05  # in case Ctrl-C kept a writer from waking those who wait for it
_FORK_PATIENCE_SECONDS = 10.0

lock = threading.RLock()
# `for _ in acquisitions: break` takes the lock with no call. After a call, and on Python 3.14 after
# that of `with` too, Ctrl-C can land before the block that would release it has begun.
acquisitions = iter(lock.acquire, None)
_changed = threading.Condition(lock)
live: dict["Claim", int] = {}  # each one's thread
awaited: list["Claim"] = []  # an item for each thread that is waiting
_paused: set["Claim"] = set()  # those whose thread is in a callback, and not yet overwriting
_standstills: list[None] = []  # an item for each `at_standstill` that the lock's holder is in


def locked(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The function, run under `lock`."""

    @functools.wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        for _ in acquisitions:
            break
        try:
            return function(*args, **kwargs)
        finally:
            lock.release()

    return run


class Claim:
    """What handles hold while a thread writes them. An `__init__` would cost a call."""

    __slots__ = ("_places", "handles", "overwrites", "staged", "undo", "values")
    handles: Sequence["Handle"]
    values: Sequence[Any]  # what they held
    overwrites: bool  # the values' memory may be changing
    # Under `exclusively` alone: what they are to hold, and what gives them their values back.
    staged: list[Any]
    undo: Iterator[None]
    _places: dict[int, int]

    def place_of(self, handle: "Handle") -> int:
        if not hasattr(self, "_places"):
            self._places = {id(each): n for n, each in enumerate(self.handles)}
        return self._places[id(handle)]

    def value_of(self, handle: "Handle") -> Any:
        value = (self.staged if self.stages_writes() else self.values)[self.place_of(handle)]
        if not self.overwrites or type(value) is not Const:
            return value
        data = value.data
        copy = dense_copy(data, data.dtype) if isinstance(data, np.ndarray) else data.copy()
        return Const(copy, value.weak)

    def is_foreign(self) -> bool:
        me = get_ident()
        return live.get(self, me) != me

    def stages_writes(self) -> bool:
        return hasattr(self, "staged") and live.get(self) == get_ident()

    def hides_values(self) -> bool:
        """Whether a reader in this thread has to wait."""
        return self.overwrites and self not in _paused and self.is_foreign()

    def wait(self) -> None:
        """Give up the lock, which is held, until this claim may have ended or paused."""
        try:
            awaited.append(self)
            if self in live:
                _changed.wait(_RECHECK_SECONDS)
        finally:
            awaited.remove(self)
            if self not in live:
                _changed.notify_all()

    @locked
    def hand_over(self) -> None:
        """Let those who waited go first. Otherwise a loop of calls would starve them."""
        _changed.notify_all()
        _changed.wait_for(lambda: self not in awaited, _RECHECK_SECONDS)


@locked
def values_of(handles: Sequence["Handle"], writes: int = 0) -> list[Any]:
    """What handles hold at one moment. No other thread is then writing the first `writes`."""
    while True:
        found = [handle._value for handle in handles]
        claims = [(n, claim) for n, claim in enumerate(found) if type(claim) is Claim]
        if all(_lets_pass(claim, n < writes) for n, claim in claims):
            break
    for n, claim in claims:
        if n < writes and not claim.stages_writes():
            _warn_of_lost_write()
        found[n] = claim.value_of(handles[n])
    return found


def _lets_pass(claim: Claim, writing: bool) -> bool:
    """If not, it has ended or been waited for, and the handles must be read again."""
    if writing and claim.is_foreign():
        claim.wait()
    elif not claim.hides_values():
        return claim in live
    elif _standstills:
        time.sleep(forks.POLL_SECONDS)  # with the lock held
    else:
        claim.wait()
    return False


def _warn_of_lost_write() -> None:
    warn(
        "a callback or signal handler changes an array, or draws from a random stream, that the "
        "jitted call around it also writes. The call's own write will replace this one. Make the "
        "change after the call, or draw from a Generator of its own."
    )


@locked
def store(handles: Sequence["Handle"], values: Sequence[Any]) -> None:
    """Give handles new values at once, after any other thread that is writing them."""
    # The old values are kept to the end, so that no finalizer runs between two stores.
    old, new = values_of(handles, len(handles)), list(values)
    for n, handle in enumerate(handles):
        if type(claim := handle._value) is Claim and claim.stages_writes():
            claim.staged[claim.place_of(handle)], new[n] = new[n], claim
    [*_] = _stores(handles, new)
    del old


def _stores(handles: Sequence["Handle"], values: Iterable[Any]) -> Iterator[None]:
    """Unpacking this gives the handles the values, with no call or loop of Python's."""
    return map(object.__setattr__, handles, repeat("_value"), values)


def exclusively(handles: Sequence["Handle"], action: Callable[[], Result]) -> Result:
    """Run an action that reads handles and then writes them, with no other thread's write between.

    If it raises, they are as they were. Under a trace, where writes only gather, this just calls.
    """
    if thread.trace is not None:
        return action()
    claim = Claim()
    try:
        _place(claim, handles)
        result = action()
        _commit(claim)
    finally:
        if claim in live:
            [*_] = claim.undo
            del live[claim]
        if claim in awaited:
            claim.hand_over()
    return result


@locked
def _place(claim: Claim, handles: Sequence["Handle"]) -> None:
    claim.handles = handles = [handle for handle in handles if _needs_claim(handle._value)]
    claim.values = values_of(handles, len(handles))
    claim.overwrites, claim.staged = False, list(claim.values)
    claim.undo = _stores(handles, claim.values)
    live[claim] = get_ident()
    [*_] = _stores(handles, repeat(claim))


@locked
def _commit(claim: Claim) -> None:
    [*_] = _stores(claim.handles, claim.staged)
    del live[claim]


def _needs_claim(held: Any) -> bool:
    return live.get(held) != get_ident() if type(held) is Claim else type(held) is Const


def overwrite(handle: "Handle", change: Callable[[Any, Any, Any], bool], a: Any, b: Any) -> bool:
    """`change(data, a, b)` on a handle's NumPy array, or False if anything else can see that."""
    if thread.unwatched is None:
        return False
    claim = Claim()
    claim.handles, claim.overwrites = (handle,), True
    try:
        for _ in acquisitions:
            break
        try:
            claim.values = values = (handle._value,)
            if type(values[0]) is not Const:
                return False
            live[claim] = get_ident()
            handle._value = claim
        finally:
            lock.release()
        if not only_in(values):
            return False
        (value,) = values
        on_host = type(value.data) is np.ndarray and not value.weak
        if not (on_host and value.holds_data_alone()):
            return False
        if watched:
            watched.pop(id(value.data), None)
        return change(value.data, a, b)
    finally:
        if claim in live:
            handle._value = values[0]
            del live[claim]
            if claim in awaited:
                claim.hand_over()


@contextmanager
def paused() -> Iterator[None]:
    """Let other threads copy what this one has claimed, around code that may wait for them.

    A program calls back only before its commit point, where its inputs are still as they were.
    """
    me = get_ident()
    mine = {claim for claim, owner in live.copy().items() if owner == me} - _paused
    try:
        _paused.update(mine)
        yield
    finally:
        if mine:
            locked(_paused.difference_update)(mine)


@forks.delaying_fork()  # The action may compile, and a fork takes these in this order.
@locked
def at_standstill(action: Callable[[], Result]) -> Result:
    """No other thread begins a write meanwhile, so all that is read belongs to one moment."""
    try:
        _standstills.append(None)
        return action()
    finally:
        del _standstills[-1:]


@contextmanager
def _no_overwriting() -> Iterator[None]:
    with lock:
        deadline = time.monotonic() + _FORK_PATIENCE_SECONDS
        while any(map(Claim.hides_values, live.copy())) and time.monotonic() < deadline:
            time.sleep(forks.POLL_SECONDS)
        yield


def _drop_foreign_claims() -> None:
    """In a child, the calls that other threads were making never happened."""
    torn = any(map(Claim.hides_values, live))
    for claim in list(filter(Claim.is_foreign, live)):
        for handle, value in zip(claim.handles, claim.values):
            if handle._value is claim:
                handle._value = value
        del live[claim]
    awaited.clear()
    _paused.intersection_update(live)
    if torn:
        message = (
            "this process was forked during another thread's long call, and the arrays which that "
            "call writes may be partly written here. Fork before the call or after it."
        )
        warnings.warn(message, RabbetWarning, stacklevel=1)


forks.held_across.append(_no_overwriting)
forks.in_child(_drop_foreign_claims)
