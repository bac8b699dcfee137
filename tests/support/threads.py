"""Work that goes on in another thread while a test runs."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def meanwhile(*works):
    """Repeat each work without a pause, with threads switched often. What one raises, this does."""
    stop, interval = threading.Event(), sys.getswitchinterval()

    def repeat(work):
        work()
        while not stop.is_set():
            work()

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(len(works)) as pool:
        running = [pool.submit(repeat, work) for work in works]
        try:
            yield
        finally:
            stop.set()
            sys.setswitchinterval(interval)
    for future in running:
        future.result()
