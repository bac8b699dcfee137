"""The primitives that have kernels of their own. Importing a package registers its generators."""

from rabbet.backends.cpu import attention, occurrences, selection, sparse  # noqa: F401
from rabbet.backends.cpu.convolution import drivers  # noqa: F401
from rabbet.backends.cpu.gemm import matmul  # noqa: F401
