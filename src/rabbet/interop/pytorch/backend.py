"""`torch.compile(model, backend="rabbet")`, which PyTorch finds through an entry point."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from rabbet.base.errors import RabbetError, RabbetWarning
from rabbet.interop.pytorch.calls import Call
from rabbet.interop.pytorch.capture import Capture, is_symbolic

_noted: set[str] = set()


def compile(module: Any, arguments: Sequence[Any], **_: Any) -> Callable[..., Any]:
    """A graph that cannot be translated with named sizes is tried with this call's, and then left
    to PyTorch.
    """
    notes: dict[str, str] = {}
    for symbolic in (True, False) if is_symbolic(module) else (False,):
        try:
            capture = Capture(module, arguments, symbolic)
            call = Call(capture, module.forward)
        except RabbetError as error:
            notes["a graph with dynamic shapes, compiled for each shape"] = str(error)
            continue
        # Where fixed sizes fall back too, dynamic ones are not the cause.
        _note(notes | capture.fell_back)
        return call
    _note({f"a whole graph, for {notes.popitem()[1]}": ""})
    return module.forward


def _note(causes: dict[str, str]) -> None:
    new = [f"{what} ({why})" if why else what for what, why in causes.items() if what not in _noted]
    _noted.update(causes)
    if new:
        warnings.warn(
            f"Rabbet's back end fell back to a slower way for {'; '.join(new)}",
            RabbetWarning,
            stacklevel=2,
        )
