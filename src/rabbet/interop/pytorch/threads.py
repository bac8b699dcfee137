"""Keeping PyTorch's threads from spinning while ours work.

After each parallel operator OpenMP's workers spin for some milliseconds, and never offer their
cores. Ours do offer theirs, so the other direction needs nothing.
"""

import ctypes

import torch

# A shorter program could cost more in starting those workers again than it gains. Chosen, not
# measured.
WORTH_PAUSING = 1e-3  # seconds
_SOFT = 1  # omp_pause_soft, which keeps OpenMP's settings
# Through the extension, so that it is the OpenMP that PyTorch is linked to. It is from OpenMP 5.
_pause = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)


def pause_pytorchs() -> None:
    """Its next parallel operator wakes them."""
    if _pause is not None:
        _pause(_SOFT)
