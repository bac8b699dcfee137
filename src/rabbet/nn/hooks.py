"""Functions that run before and after a Module's `forward`.

A Module keeps its hooks in one tuple, which is replaced and never changed. So `jit` notices a hook
that is added or removed as it does any other assignment, at no cost to a call.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from rabbet.base.errors import DTypeError

if TYPE_CHECKING:
    from rabbet.nn.module import Module

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True, eq=False)
class Hook:
    function: Callable[..., Any]
    before: bool
    with_kwargs: bool


class RemovableHandle:
    """What registering a hook gives. As a context manager, it removes the hook at the end."""

    def __init__(self, module: "Module", hook: Hook) -> None:
        self._module, self._hook = module, hook

    def remove(self) -> None:
        """Take the hook off its Module, if it is still there."""
        self._module._hooks = tuple(h for h in self._module._hooks if h is not self._hook)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def register(module: "Module", hook: Hook, prepend: bool) -> RemovableHandle:
    if not callable(hook.function):
        raise DTypeError(f"a hook must be a function, not {type(hook.function).__name__}")
    module._hooks = (hook, *module._hooks) if prepend else (*module._hooks, hook)
    return RemovableHandle(module, hook)


def run_before(module: "Module", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """The arguments that the pre-hooks leave for `forward`."""
    for hook in module._hooks:
        if not hook.before:
            continue
        given = hook.function(module, args, *[kwargs] * hook.with_kwargs)
        if given is None:
            continue
        if not hook.with_kwargs:
            args = given if isinstance(given, tuple) else (given,)
        elif isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], dict):
            args, kwargs = given
        else:
            raise DTypeError(
                f"a pre-hook of {type(module).__name__} with with_kwargs=True must return None or "
                f"(args, kwargs), not this {type(given).__name__}"
            )
    return args, kwargs


def run_after(module: "Module", args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    """The output that the forward hooks leave for the caller."""
    for hook in module._hooks:
        if not hook.before:
            given = hook.function(module, args, *[kwargs] * hook.with_kwargs, output)
            output = output if given is None else given
    return output
