"""`torch.compile(model, backend="rabbet")`, which PyTorch finds through an entry point."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from rabbet.base.errors import RabbetError, RabbetWarning
from rabbet.interop.pytorch.calls import Call
from rabbet.interop.pytorch.capture import Capture, is_symbolic
from rabbet.interop.pytorch.fx_graphs import with_tensors_as_inputs

_noted: set[str] = set()


def compile(module: Any, arguments: Sequence[Any], **_: Any) -> Callable[..., Any]:
    """A graph that cannot be translated with named sizes is tried with this call's, and then left
    to PyTorch.
    """
    notes: dict[str, str] = {}
    module, held = with_tensors_as_inputs(module)
    for symbolic in (True, False) if is_symbolic(module) else (False,):
        try:
            capture = Capture(module, [*arguments, *held], symbolic)
            call = Call(capture, module.forward)
        except Exception as error:  # Dynamo has run this graph, so PyTorch can.
            cause = str(error) if isinstance(error, RabbetError) else f"the error {error!r}"
            notes["a graph with dynamic shapes, compiled for each shape"] = cause
            continue
        # Where fixed sizes fall back too, dynamic ones are not the cause.
        _note(notes | capture.fell_back)
        return _with_pytorchs_errors(call, module.forward, held)
    _note({f"a whole graph, for {notes.popitem()[1]}": ""})
    return lambda *given: module.forward(*given, *held)


def _with_pytorchs_errors(
    call: Call, eager: Callable[..., Any], held: list[Any]
) -> Callable[..., Any]:
    """A call whose check fails has written nothing yet, so PyTorch can raise what users catch."""

    def run(*given: Any) -> Any:
        try:
            return call(*given, *held)
        except (IndexError, ValueError) as error:
            cause = str(error)
        results = eager(*given, *held)
        _note({"a call that fails one of its checks": cause})
        return results

    return run


def _note(causes: dict[str, str]) -> None:
    new = [f"{what} ({why})" if why else what for what, why in causes.items() if what not in _noted]
    _noted.update(causes)
    if new:
        warnings.warn(
            f"Rabbet's back end fell back to a slower way for {'; '.join(new)}",
            RabbetWarning,
            stacklevel=2,
        )
