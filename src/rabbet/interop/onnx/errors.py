"""What the importer raises where it has to give up."""

from rabbet.base.errors import RabbetError


class Unsupported(RabbetError, NotImplementedError):
    """A valid ONNX model, or a part of one, that has no translation."""


def refuse_unless(condition: object, what: str) -> None:
    if not condition:
        raise Unsupported(what)
