"""PyTorch's names for the arguments that Rabbet spells as NumPy does."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from rabbet.base.errors import DTypeError

Result = TypeVar("Result")
PYTORCHS = {"axis": "dim", "keepdims": "keepdim", "start_axis": "start_dim", "end_axis": "end_dim"}


def also_dim(function: Callable[..., Result]) -> Callable[..., Result]:
    """Let a function or constructor take `dim=` for `axis=`, and the like. Both is an error."""
    signature = inspect.signature(function)
    parameters = list(signature.parameters.values())
    ours = {
        PYTORCHS[p.name]: (place, p) for place, p in enumerate(parameters) if p.name in PYTORCHS
    }

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Result:
        for theirs in ours.keys() & kwargs if kwargs else ():
            place, parameter = ours[theirs]
            if parameter.name in kwargs or place < len(args):
                owner = type(args[0]) if function.__name__ == "__init__" else function
                raise DTypeError(
                    f"{owner.__name__} was given both {parameter.name} and {theirs}, which are two "
                    "names for one argument. Give one of them."
                )
            kwargs[parameter.name] = kwargs.pop(theirs)
        return function(*args, **kwargs)

    added = [
        p.replace(
            name=name, kind=p.KEYWORD_ONLY, default=None if p.default is p.empty else p.default
        )
        for name, (_, p) in ours.items()
    ]
    vars(call)["__signature__"] = signature.replace(parameters=parameters + added)
    return call
