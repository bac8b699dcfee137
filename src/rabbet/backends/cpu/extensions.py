"""The primitives that have kernels of their own. Importing a package registers its generators."""

from rabbet.backends.cpu import (  # noqa: F401
    attention,
    occurrences,
    selection,
    sparse,
)
from rabbet.backends.cpu.convolution import drivers  # noqa: F401
