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
def test_a_child_forked_beside_another_threads_work_goes_on(work):
    assert in_child(forked_while, work) == [0] * 4


def draws_of_workers():
    import multiprocessing

    context = multiprocessing.get_context("fork")
    queue = context.SimpleQueue()
    jitted = rb.jit(lambda: rb.random.random())
    jitted()

    def run(seed, workers):
        rb.random.seed(seed)
        draws = []
        for _ in range(2):
            for _ in range(workers):
                worker = context.Process(
                    target=lambda: queue.put([float(rb.random.random()), float(jitted())])
                )
                worker.start()
                draws += queue.get()
                worker.join()
            draws.append(float(rb.random.random()))
        return draws

    return run(0, 3), run(0, 3), run(1, 3), run(0, 0)


def test_forked_workers_draw_numbers_of_their_own_which_a_seed_reproduces():
    first, again, other, parent_alone = in_child(draws_of_workers)
    assert first == again
    assert len({*first, *other}) == 2 * 14
    assert first[6::7] == parent_alone


def draws_of_a_data_loader():
    from torch.utils.data import DataLoader, Dataset

    class Noise(Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return float(rb.random.random())

    def run():
        rb.random.seed(0)
        loader = DataLoader(Noise(), num_workers=2, multiprocessing_context="fork")
        return [float(x) for _ in range(2) for x in loader]

    return run(), run()


@pytest.mark.torch
def test_pytorchs_workers_repeat_neither_each_other_nor_an_epoch():
    first, again = in_child(draws_of_a_data_loader)
    assert first == again
    assert len(set(first)) == 8
