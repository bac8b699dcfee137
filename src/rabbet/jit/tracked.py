"""A dict that tells jitted functions when it changes, so that no call has to go through it."""

from typing import Any

from rabbet.arrays.stateful import Stateful
from rabbet.graph.builder import thread


def _reporting(name: str) -> Any:
    def method(self: "TrackedDict", /, *args: Any, **kwargs: Any) -> Any:
        result = getattr(dict, name)(self, *args, **kwargs)
        if thread.trace is None:
            self._edits.last = object()
        return result

    return method


class _Edits(Stateful):
    last: object = None


class TrackedDict(dict[str, Any]):
    """A function that has read an item of it is traced again after any change."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._edits = _Edits()

    def __getitem__(self, key: str) -> Any:
        self._edits.last  # noqa: B018  A trace watches the Stateful objects that it looks at.
        return super().__getitem__(key)

    def __reduce__(self) -> Any:
        return TrackedDict, (dict(self),)

    __setitem__, __delitem__ = _reporting("__setitem__"), _reporting("__delitem__")
    update, __ior__ = _reporting("update"), _reporting("__ior__")
    pop, popitem, clear = _reporting("pop"), _reporting("popitem"), _reporting("clear")
