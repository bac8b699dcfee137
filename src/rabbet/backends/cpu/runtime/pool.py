"""Worker threads with work stealing, written in the loop IR so that they never need Python.

Each thread has a ticket: the run of tasks that it starts with, as `next + end * 2**32`. A task
belongs to whoever takes it off a ticket, owners from the front and helpers from the back, so a
thread that is asleep or descheduled delays nothing but a task that it has begun.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from rabbet.backends.cpu.runtime import frame
from rabbet.backends.cpu.runtime.frame import atomic_add, atomic_load, atomic_store, swap_if, word
from rabbet.backends.cpu.target import Target
from rabbet.base.dtypes import bool_, int32, int64
from rabbet.kernels.builder import Builder
from rabbet.kernels.ir import Function, Reg

# The pool's words, with what different threads write 128 bytes apart; then a seat for each thread.
THREADS, _STARTED, _BUSY, _KERNEL, _TABLE, _FRAME, _LEFT, _SEATS = 0, 1, 16, 32, 33, 34, 48, 64
_TICKET, _ASLEEP, _LOCK, _OWNER, _NUMBER, _SEAT = 0, 1, 2, 3, 4, 16
_END = 1 << 32
_NEIGHBOURS = 4  # the tickets that a worker looks at; the caller looks at all
_SPINS = 256  # between two offers of the core to another thread
_PATIENCE = 1_000_000  # nanoseconds without work, after which a worker sleeps


def pool_words(threads: int) -> int:
    return _SEATS + _SEAT * threads


def _seat(k: Builder, pool: Reg, number: Reg) -> Reg:
    return k.offset(pool, (number * _SEAT + _SEATS) * 8)


def _has_tasks(ticket: Reg) -> Reg:
    return (ticket & (_END - 1)) < (ticket >> 32)


def _work() -> Function:
    """(pool, thread, tickets): run tasks from so many tickets, the thread's own first."""
    k = Builder("work")
    pool, me, tickets = k.parameter(None), k.parameter(int64), k.parameter(int64)
    threads, done = k.load(pool, THREADS, int64), k.variable(k.index(0))
    with k.loop(k.name(tickets)) as step:
        own, other = k.index(step).eq(0), me + k.index(step)
        seat = _seat(k, pool, k.select(other < threads, other, other - threads))
        with k.repeat():
            ticket = atomic_load(k, seat)
            k.leave_unless(_has_tasks(ticket))
            with k.when(swap_if(k, seat, ticket, k.select(own, ticket + 1, ticket - _END))):
                # The job is read only now: it cannot end, or change, while this task is unfinished.
                kernel, table, call = (k.load(pool, n, None) for n in (_KERNEL, _TABLE, _FRAME))
                start = me * k.load(call, frame.SCRATCH_STRIDE, int64)
                scratch = k.offset(k.load(call, frame.SCRATCH, None), start)
                task = k.select(own, ticket & (_END - 1), (ticket >> 32) - 1)
                k.call(kernel, table, task, scratch, call)
                k.set(done, k.get(done) + 1)
    with k.when(k.get(done) > 0):
        atomic_add(k, word(k, pool, _LEFT), -k.get(done))
    return k.function


@contextmanager
def _now_and_then(k: Builder, spins: Reg, target: Target) -> Iterator[None]:
    """One turn of a wait. The body runs after each offer of the core."""
    k.emit("pause", attribute=target.architecture)
    with k.when((spins & (_SPINS - 1)).eq(_SPINS - 1)):
        k.call(target.abi.offer_core)
        yield


def _worker(work: Function, target: Target) -> Function:
    k = Builder("worker")
    seat = k.parameter(None)
    pool, me = k.load(seat, _OWNER, None), k.load(seat, _NUMBER, int64)
    asleep = word(k, seat, _ASLEEP)
    threads = k.load(pool, THREADS, int64)
    spins, since = k.variable(k.index(0)), k.variable(k.index(0))
    with k.repeat():
        with k.when(_has_tasks(atomic_load(k, seat))):
            k.call(work, pool, me, k.select(threads < _NEIGHBOURS, threads, _NEIGHBOURS))
            k.set(spins, k.index(0))
        k.set(spins, k.get(spins) + 1)
        with _now_and_then(k, k.get(spins), target):
            now = frame.nanoseconds(k, target.abi)
            k.set(since, k.select(k.get(spins) < _SPINS, now, k.get(since)))
            with k.when(now - k.get(since) > _PATIENCE):
                atomic_store(k, asleep, 1)
                # Whoever clears the flag of a sleeper releases its lock, unless it does so itself.
                stays = k.variable(k.literal(False, bool_))
                with k.when(_has_tasks(atomic_load(k, seat))):
                    k.set(stays, swap_if(k, asleep, 1, 0))
                with k.when(~k.get(stays)):
                    _acquire(k, seat)
                k.set(spins, k.index(0))
        k.leave_unless(threads > 0)
    return k.function


def _acquire(k: Builder, seat: Reg) -> None:
    k.call("PyThread_acquire_lock", k.load(seat, _LOCK, None), k.literal(1, int32))


def _start(k: Builder, pool: Reg, threads: Reg, worker: Function) -> None:
    """A thread that cannot be started only leaves its tasks to the others."""
    k.store(pool, _STARTED, k.index(1))
    with k.loop(k.name(threads), start=1) as number:
        seat = _seat(k, pool, k.index(number))
        k.store(seat, _LOCK, lock := k.call("PyThread_allocate_lock", returns=int64))
        k.store(seat, _OWNER, pool)
        k.store(seat, _NUMBER, k.index(number))
        with k.when(lock.ne(0)):
            _acquire(k, seat)
            k.call("PyThread_start_new_thread", k.emit("address", (), (None, 1), worker), seat)


def dispatch(target: Target, poll: Function) -> Function:
    """(frame, kernel, table, count, polls): run a kernel's tasks, and return when all have ended.

    While another call has the workers, this one runs its own tasks.
    """
    k, work = Builder("dispatch"), _work()
    call, kernel, table = (k.parameter(None) for _ in range(3))
    count, polls = k.parameter(int64), k.parameter(int64)
    pool = k.load(call, frame.POOL, None)
    threads, busy, left = k.load(pool, THREADS, int64), word(k, pool, _BUSY), word(k, pool, _LEFT)
    with k.when((count > 1) & (count < _END // 2)), k.when(swap_if(k, busy, 0, 1)):
        with k.when(k.load(pool, _STARTED, int64).eq(0)):
            _start(k, pool, threads, _worker(work, target))
        for number, value in ((_KERNEL, kernel), (_TABLE, table), (_FRAME, call)):
            k.store(pool, number, value)
        k.emit("atomic_store", (left, count), None, "release")
        sharers = k.select(count < threads, count, threads)
        with k.loop(k.name(sharers)) as number:
            seat = _seat(k, pool, k.index(number))
            first, end = (k.op("div", count * k.index(n), sharers) for n in (number, number + 1))
            k.emit("atomic_store", (seat, first + (end << 32)), None, "release")
        # One fence for all the tickets, so that their cache lines travel at the same time.
        atomic_add(k, busy, 0)
        with k.loop(k.name(sharers), start=1) as number:
            seat = _seat(k, pool, k.index(number))
            asleep = word(k, seat, _ASLEEP)
            with k.when(atomic_load(k, asleep).eq(1)), k.when(swap_if(k, asleep, 1, 0)):
                k.call("PyThread_release_lock", k.load(seat, _LOCK, None))
        k.call(work, pool, 0, sharers)
        spins = k.variable(k.index(0))
        with k.repeat():
            k.leave_unless(atomic_load(k, left).ne(0))
            k.set(spins, k.get(spins) + 1)
            with _now_and_then(k, k.get(spins), target), k.when(polls.ne(0)):
                k.call(poll, call)
        atomic_store(k, busy, 0)
        k.emit("return")
    with k.loop(k.name(count)) as task:
        k.call(kernel, table, task, k.load(call, frame.SCRATCH, None), call)
    return k.function
