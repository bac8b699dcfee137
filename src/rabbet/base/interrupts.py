"""Holds Ctrl-C and SIGTERM back until work that must not be cut short is done."""

# Without the enums of `signal`, which cost ten times as much, at every exchange between ranks.
import _signal as signal
import threading
from types import FrameType
from typing import Any, Self

from rabbet.base import system


class Interrupts:
    """Within `with`, the first signal only sets `pending`. A second one acts at once.

    Without `fatal`, a signal that no Python function handles is left to end the process.
    """

    def __init__(self, fatal: bool = True) -> None:
        self._fatal = fatal
        self.pending: int | None = None
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in system.STOP_SIGNALS:
                handler = signal.getsignal(number)
                if callable(handler) or (self._fatal and handler == signal.SIG_DFL):
                    self._before[number] = signal.signal(number, self.hold)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._restore()
        if kind is None:
            self.deliver()

    def deliver(self) -> None:
        """Hand a signal that was held to the handler that it was meant for."""
        number, self.pending = self.pending, None
        if number is not None:
            signal.raise_signal(number)

    def hold(self, number: int, frame: FrameType | None = None) -> None:
        """Keep a signal for `deliver`: this process's own, or one that another rank got."""
        self.pending = number
        self._restore()

    def _restore(self) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)
