"""What the importer raises where it has to give up."""

from rabbet.base.errors import RabbetError


class Unsupported(RabbetError, NotImplementedError):
    """A valid ONNX model, or a part of one, that has no translation."""


def refuse_unless(condition: object, what: str) -> None:
    if not condition:
        raise Unsupported(what)


def listed(faults: list[str], most: int = 20) -> str:
    shown = faults if len(faults) <= most else [*faults[:most], f"and {len(faults) - most} more"]
    return shown[0] if len(shown) == 1 else "".join(f"\n  {fault}" for fault in shown)


def locate(error: RabbetError, place: str) -> None:
    """Have an error say where it arose."""
    error.args = (f"{place}: {error}".replace(": \n", ":\n"),)
