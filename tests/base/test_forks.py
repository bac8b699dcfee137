import pytest
from support.children import in_child

import rabbet as rb


def forked_while(work):
    """Fork at many points of another thread's first use of the compiler."""
    import gc
    import os
    import signal
    import sys
    import threading
    import time

    x = rb.zeros(300_000, rb.int32)
    step, stop = rb.jit(lambda: x.__iadd__(1).sum()), threading.Event()

    def repeat():
        while not stop.is_set():
            step()

    thread, known, codes = threading.Thread(target=repeat), len(sys.modules), []
    thread.start()
    while len(sys.modules) == known if work == "importing" else x[0] < 3:
        time.sleep(1e-4)
    for _ in range(4):
        if not (child := os.fork()):
            signal.alarm(120)
            before = int(x[0])
            step()
            os._exit(not (gc.isenabled() and x.min() == x.max() == before + 1))
        codes.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    stop.set()
    return codes


@pytest.mark.parametrize("work", ["importing", "stepping"])
@pytest.mark.unix
def test_a_child_forked_beside_another_threads_work_goes_on(work):
    assert in_child(forked_while, work) == [0] * 4
