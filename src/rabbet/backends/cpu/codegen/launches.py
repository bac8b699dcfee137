"""Code that launches kernels: one by one, or as a loop over a table of launches."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from rabbet.backends.cpu.codegen import polling
from rabbet.backends.cpu.codegen.kernel import Kernel
from rabbet.backends.cpu.runtime import frame
from rabbet.backends.cpu.target import Target
from rabbet.base.dtypes import int64
from rabbet.base.sizes import Dim, fixed_part
from rabbet.kernels.ir import Function, Reg
from rabbet.schedule.buffers import Storage


class Moved(NamedTuple):
    """The address that is `nbytes` on from a storage's."""

    storage: Storage
    nbytes: int


Argument = Storage | Moved | str | int | Reg  # a string is a name

# A row of a table starts with these. Two numbers for each word follow: see `_Rows`.
_WORDS, _POLLS, _POLLS_FIRST, _HEAD = range(4)
# The words of a launch.
_FUNCTION, _COUNT, _MEMORY, _ARGUMENTS = range(4)


class Launch(NamedTuple):
    function: Function
    arguments: list[Argument]
    tasks: Dim
    start: Dim  # of the free part of this thread's scratch
    polls: bool  # the kernel looks for Ctrl-C, and so may stop
    may_fail: bool
    polls_first: bool = False


class Launcher(Kernel):
    """A kernel that runs others. It finds storages through the frame, when it needs them."""

    def __init__(self, name: str, target: Target, slot: Callable[[Storage], int | None]) -> None:
        super().__init__(name, target)
        self.slot, self.room, self.outgoing = slot, 32, self.local(8 * 32)

    def located(self, x: Storage | Moved) -> tuple[int | None, Dim]:
        """The word of the frame that an address lies behind, or None for scratch; and how far."""
        storage, moved = x if isinstance(x, Moved) else (x, 0)
        root, offset = (storage, 0) if self.slot(storage) is not None else storage.located()
        number = self.slot(root)
        return None if number is None else frame.ARRAYS + number, offset + moved

    def pointer(self, storage: Storage) -> Reg:
        return self.behind(*self.located(storage))

    def behind(self, word: int | None, offset: Dim) -> Reg:
        base = self.memory if word is None else self.load(self.frame, word, None)
        return self.offset(base, offset)

    def _word(self, x: Argument) -> Reg:
        if isinstance(x, Storage | Moved):
            return self.behind(*self.located(x))
        return self.resolve(x) if isinstance(x, str) else self.index(x)

    def _room_for(self, words: int) -> Reg:
        if words > self.room:
            self.room = 2 * words
            self.outgoing = self.local(8 * self.room)
        return self.outgoing

    def table_of(self, arguments: Iterable[Argument]) -> Reg:
        """Storages, names and numbers, in memory."""
        values = list(map(self._word, arguments))
        table = self._room_for(len(values))
        for number, value in enumerate(values):
            self.store(table, number, value)
        return table

    def launch(self, launch: Launch, threads: int) -> None:
        if launch.polls_first:
            polling.poll(self)
        table = self.table_of(launch.arguments)
        if threads > 1 and launch.tasks != 1:
            address = self.emit("address", (), (None, 1), launch.function)
            self.call(
                "rabbet_dispatch", self.frame, address, table, launch.tasks, int(launch.polls)
            )
        else:
            with self.loop(launch.tasks) as task:
                memory = self.offset(self.memory, launch.start)
                self.call(launch.function, table, task, memory, self.frame)
        if launch.may_fail:
            frame.return_if_failed(self, self.frame)

    def launch_all(self, launches: Sequence[Launch], threads: int) -> None:
        """The same as `launch` for each, in code whose length does not grow with their number."""
        rows = _Rows(self)
        for launch in launches:
            rows.add(launch)
        start = self.constants(rows.numbers)
        words = self._room_for(_ARGUMENTS + max((len(x.arguments) for x in launches), default=0))
        computed, place = rows.computed(), self.variable(self.index(0))
        with self.repeat():
            self.leave_unless((at := self.get(place)) < len(rows.numbers))
            row = self.offset(start, at * 8)
            count = self.load(row, _WORDS, int64)
            self.set(place, at + count * 2 + _HEAD)
            if any(launch.polls_first for launch in launches):
                with self.when(self.load(row, _POLLS_FIRST, int64).ne(0)):
                    polling.poll(self)
            with self.loop(self.name(count), certain=True) as n:
                source, addend = (self.load(row, _HEAD + 2 * n + half, int64) for half in (0, 1))
                base = self.load(self.select(source < 0, computed, self.frame), source, None)
                self.store(words, n, self.offset(base, addend))
            self._run(words, self.load(row, _POLLS, int64), threads)
            if any(launch.may_fail for launch in launches):
                frame.return_if_failed(self, self.frame)

    def _run(self, words: Reg, polls: Reg, threads: int) -> None:
        function, table = self.load(words, _FUNCTION, None), frame.word(self, words, _ARGUMENTS)
        count, memory = self.load(words, _COUNT, int64), self.load(words, _MEMORY, None)
        if threads > 1:
            with self.when(count.ne(1)):
                self.call("rabbet_dispatch", self.frame, function, table, count, polls)
            with self.otherwise():
                self.call(function, table, 0, memory, self.frame)
        else:
            with self.loop(self.name(count)) as task:
                self.call(function, table, task, memory, self.frame)


class _Rows:
    """A table of launches. Each word of a launch is a source plus a number.

    A source is the number of a word of the frame. A negative one counts back from `computed`, where
    the program puts what only it can know: the addresses of kernels, and what depends on a name.
    """

    def __init__(self, k: Launcher) -> None:
        self.k = k
        self.numbers: list[int] = []
        self.sources: dict[Function | Reg | tuple[int | None, Dim], int] = {}
        self.values: list[Reg] = []
        self.zero = k.index(0)

    def add(self, launch: Launch) -> None:
        words = [(self._source(launch.function), 0), self._number(launch.tasks)]
        words += [self._pointer(None, launch.start), *map(self._argument, launch.arguments)]
        self.numbers += [len(words), launch.polls, launch.polls_first]
        self.numbers += [number for word in words for number in word]

    def _argument(self, x: Argument) -> tuple[int, int]:
        if isinstance(x, Storage | Moved):
            return self._pointer(*self.k.located(x))
        if isinstance(x, int):
            return self._number(x)
        return self._source(self.k.resolve(x) if isinstance(x, str) else x), 0

    def _number(self, size: Dim) -> tuple[int, int]:
        fixed = fixed_part(size)
        return self._source(self.zero if size == fixed else self.k.index(size - fixed)), fixed

    def _pointer(self, word: int | None, offset: Dim) -> tuple[int, int]:
        if word is not None and isinstance(offset, int):
            return word, offset
        fixed = fixed_part(offset)
        return self._source((word, offset - fixed)), fixed

    def _source(self, key: Function | Reg | tuple[int | None, Dim]) -> int:
        if key not in self.sources:
            self.sources[key] = -1 - len(self.values)
            if isinstance(key, Function):
                self.values.append(self.k.emit("address", (), (None, 1), key))
            else:
                self.values.append(key if isinstance(key, Reg) else self.k.behind(*key))
        return self.sources[key]

    def computed(self) -> Reg:
        nbytes = 8 * len(self.values)
        end = self.k.offset(self.k.local(nbytes), nbytes)
        for number, value in enumerate(self.values):
            self.k.store(end, -1 - number, value)
        return end
