import json
import subprocess
import sys

import pytest
from support.children import in_child

import rabbet as rb

SCRIPT = """
import multiprocessing, sys
import rabbet as rb

rb.random.seed(5)  # which a fork server's children run again
jitted = rb.jit(lambda: rb.random.random())

def work(queue):
    queue.put([float(rb.random.random()), float(jitted())])

def run(seed, workers):
    context = multiprocessing.get_context(sys.argv[1])
    queue, draws = context.SimpleQueue(), []
    rb.random.seed(seed)
    for _ in range(2):
        for _ in range(workers):
            worker = context.Process(target=work, args=(queue,))
            worker.start()
            worker.join()
            assert worker.exitcode == 0
            draws += queue.get()
        draws.append(float(jitted()))
    return draws

if __name__ == "__main__":
    print([run(0, 2), run(0, 2), run(1, 1), run(0, 0)])
"""


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_forked_workers_draw_numbers_of_their_own_which_a_seed_reproduces(method, tmp_path):
    (script := tmp_path / "workers.py").write_text(SCRIPT)
    printed = subprocess.check_output([sys.executable, script, method])
    first, again, other, parent_alone = json.loads(printed)
    assert first == again
    assert len({*first, *other}) == 10 + 6
    assert first[4::5] == parent_alone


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
