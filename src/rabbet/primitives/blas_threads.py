"""Keeping BLAS's threads asleep through short calls.

After each call that it shares out, OpenBLAS's workers spin for about a tenth of a second. NumPy and
SciPy each bring a set of them, and Rabbet's kernels, which run between the calls, have a third. So
threads pay only on a call that is longer than the spinning.
"""

import functools
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from rabbet.base.forks import delaying_fork, import_whole

_LONG = 1 << 30  # multiply-adds that take one core about as long as the workers spin
_NEVER_SHARED = 1024  # elements of a result, below which OpenBLAS uses one thread anyway

# The limit is the whole process's. A second thread to set it would take 1 for the count to restore.
_limiting = threading.Lock()


@functools.cache
def _libraries(owner: str) -> Any:
    """Those that are loaded once this module is."""
    import_whole(owner)
    return import_whole("threadpoolctl").ThreadpoolController().select(user_api="blas")


def threads_for(owner: str, elements: int, multiply_adds: int) -> AbstractContextManager[None]:
    """What to enter for calls of the BLAS of the module `owner`, of which each does this much."""
    return (
        _one_thread(owner) if elements >= _NEVER_SHARED and multiply_adds < _LONG else nullcontext()
    )


@contextmanager
def _one_thread(owner: str) -> Iterator[None]:
    libraries = _libraries(owner)
    with delaying_fork(), ExitStack() as held:
        if _limiting.acquire(blocking=False):
            held.callback(_limiting.release)
            held.enter_context(libraries.limit(limits=1))
        yield
