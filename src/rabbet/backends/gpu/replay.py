"""A program's launches, recorded once and queued again by one call of the driver.

A recording holds addresses. An input that stays where it is, as a parameter that is updated in
place does, is used there. One that moves, and each new result, is copied through memory that the
recording keeps.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from rabbet.backends.gpu.frame import Frame
from rabbet.backends.gpu.memory import Block
from rabbet.schedule.buffers import Storage

_RARELY = 32  # an input stays where it is if it moves in fewer than one of this many calls


class _Recording(NamedTuple):
    launch: Callable[[], None]
    kept: dict[Storage, Block]
    copied_in: list[tuple[Storage, int]]
    copied_out: list[tuple[Storage, int]]


class Replay:
    """For one program at one value of its sizes. The caller holds the device."""

    def __init__(self, inputs: list[Storage], outputs: Collection[Storage], launches: int) -> None:
        self.inputs, self.outputs, self.launches = inputs, outputs, launches
        self.calls, self.moves = 0, dict.fromkeys(inputs, 0)
        self.addresses: dict[Storage, Any] = {}
        self.recording: _Recording | None = None
        self.refused = False

    def run(
        self, frame: Frame, work: Callable[[Frame], None], fill: Callable[[Frame], None]
    ) -> bool:
        """Queue the work, or tell that the caller must. `fill` gives a frame its temporaries."""
        addresses = {storage: frame.blocks[storage].handle for storage in self.inputs}
        self.calls += 1
        if addresses != self.addresses:
            for storage, address in self.addresses.items():
                if address != addresses[storage]:
                    self.moves[storage] += 1
                    if self.recording and storage not in self.recording.kept:
                        self.recording = None
            self.addresses = addresses
        # The first call is a plain one, in which libraries load what they need.
        if self.recording is None and self.calls > 1 and not self.refused:
            self.recording = self._record(frame, work, fill)
        if self.recording is None:
            return False
        launch, kept, copied_in, copied_out = self.recording
        runtime, given = frame.runtime, frame.blocks
        given.update({storage: block for storage, block in kept.items() if storage not in given})
        for storage, nbytes in copied_in:
            runtime.copy(kept[storage], given[storage], nbytes)
        launch()
        for storage, nbytes in copied_out:
            runtime.copy(given[storage], kept[storage], nbytes)
        return True

    def _record(self, frame: Frame, work: Any, fill: Any) -> _Recording | None:
        moving = [storage for storage, moves in self.moves.items() if moves * _RARELY > self.calls]
        changed = [s for s in self.outputs if s.role == "output" or s in moving]
        if len(moving) + len(changed) + 1 >= self.launches:
            return None
        sizes = {storage: frame.value(storage.type.nbytes) for storage in moving + changed}
        own = Frame(frame.runtime, dict(frame.blocks), frame.sizes)
        try:
            own.blocks.update({storage: frame.runtime.allocate(n) for storage, n in sizes.items()})
            fill(own)
        except MemoryError as error:
            self.refused = True
            frame.runtime.give_up_recording(error)
            return None
        launch = frame.runtime.record(lambda: work(own))
        self.refused = launch is None
        kept = {s: block for s, block in own.blocks.items() if block is not frame.blocks.get(s)}
        copies = [[(storage, sizes[storage]) for storage in side] for side in (moving, changed)]
        return launch and _Recording(launch, kept, *copies)
