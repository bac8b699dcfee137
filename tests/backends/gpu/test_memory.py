"""The pool of device memory, on handles that are only numbers."""

import contextlib
import itertools
import sys

from rabbet.backends.gpu.memory import Pool


def test_ctrl_c_after_any_call_within_the_pool_leaves_it_whole():
    numbers = itertools.count()
    for turn in range(20):
        pool, events = Pool(lambda _: next(numbers), lambda _: None, 1 << 20), itertools.count()

        def interrupt(frame, event, _, turn=turn, events=events):
            if event in ("call", "c_return") and next(events) == turn:
                raise KeyboardInterrupt

        pool.take(8)
        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            pool.take(8)
            sys.setprofile(None)
        blocks = [pool.take(8) for _ in range(3)]
        assert len({block.handle for block in blocks}) == 3
