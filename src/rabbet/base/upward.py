"""The few things that a layer needs from one above it. Each is imported at its first use.

An eager operation is written at the bottom and may have to be compiled, or sent to a device, at the
top. No other module imports upward, and `lint-imports` holds that.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rabbet.backends.gpu import discovery  # finds a device by its name
    from rabbet.distributed import primitives  # lets the ranks agree to search for a NaN
    from rabbet.interop.pytorch import conversion  # is behind `nn.from_torch`
    from rabbet.jit import executor  # runs a heavy primitive as a one-node program
    from rabbet.primitives import elementwise  # what `+` on values means
else:
    _PACKAGES = {
        "discovery": "rabbet.backends.gpu",
        "primitives": "rabbet.distributed",
        "conversion": "rabbet.interop.pytorch",
        "executor": "rabbet.jit",
        "elementwise": "rabbet.primitives",
    }

    def __getattr__(name: str) -> object:
        if name not in _PACKAGES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = importlib.import_module(f"{_PACKAGES[name]}.{name}")
        return globals()[name]


__all__ = ["conversion", "discovery", "elementwise", "executor", "primitives"]
