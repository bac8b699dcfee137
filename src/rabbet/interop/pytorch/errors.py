"""What a translation raises where it has to give up."""

import traceback

import torch

from rabbet.base.errors import RabbetError
from rabbet.graph.builder import NOT_THE_USERS


class Unsupported(RabbetError, NotImplementedError):
    """PyTorch code that has no translation."""


def place_of(error: BaseException) -> str:
    """The last line of the user's that led to an error."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = (*NOT_THE_USERS, torch.__path__[0])
    frame = next((f for f in reversed(frames) if not f.filename.startswith(ours)), None)
    return "one of PyTorch's own layers" if frame is None else f"{frame.filename}:{frame.lineno}"
