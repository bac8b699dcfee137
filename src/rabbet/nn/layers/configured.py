"""The base of layers that keep their constructor's arguments as attributes."""

import inspect

from rabbet.nn.module import Module


class Configured(Module):
    """Its `repr` shows the arguments that differ from their defaults."""

    def extra_repr(self) -> str:
        shown = []
        for name, argument in inspect.signature(type(self).__init__).parameters.items():
            value = getattr(self, name, argument.default)
            plain = isinstance(value, int | float | str | tuple) and name != "bias"
            if plain and value != argument.default:
                shown.append(f"{name}={value!r}")
        return ", ".join(shown)
