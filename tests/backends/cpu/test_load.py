"""Generated code inside a user's process: threads, children, memory, caches and huge arrays."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.children import in_child, result_of, start
from support.modes import sample

import rabbet as rb
import rabbet.nn.functional as F
from rabbet.arrays.core import wrap
from rabbet.graph.values import Const

full = pytest.mark.full


def test_many_threads_call_one_function_and_each_gets_its_own_answer():
    w = sample((200, 200), np.float32) / 16
    f = rb.jit(lambda x, w: rb.tanh(x @ w) @ w)

    def work(seed):
        x = sample((100 + seed % 2, 200), np.float32, seed)
        first = np.asarray(f(x, w))
        assert_allclose(first, np.tanh(x @ w) @ w, atol=1e-4)
        return all((np.asarray(f(x, w)) == first).all() for _ in range(30))

    with rb.config.override(threads=3), ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))
    assert f.cache_info().misses == 2


def test_threads_that_share_state_lose_no_write_and_read_no_half_of_one():
    a, b = rb.zeros(300_000), rb.zeros(300_000)

    @rb.jit
    def advance():
        a[...], b[...] = a + 1, b - 1

    torn = rb.jit(lambda: (a + b).any() | (a != a[0]).any())

    def work(_):
        return any(advance() or torn() for _ in range(25))

    with ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(work, range(4)))
    assert (a == 100).all()


def test_python_runs_in_other_threads_during_a_long_call():
    def child():
        import sys
        import threading
        import time

        spin = rb.jit(lambda x: rb.scan(lambda x, _: (rb.sin(x), None), x, None, length=10**12)[0])
        threading.Thread(target=spin.compile(1.0), args=(1.0,), daemon=True).start()
        sys.setswitchinterval(1000)  # Only a thread that lets go of the GIL lets another run.
        begun = time.process_time()
        while time.process_time() < begun + 0.1:
            time.sleep(0.01)
        return True

    assert in_child(child)


@pytest.mark.parametrize("method", [pytest.param("fork", marks=pytest.mark.unix), "spawn"])
def test_a_child_process_calls_and_compiles_after_its_parent_has(method):
    def child(method):
        import multiprocessing
        import threading

        x, product = np.ones((300, 300), np.float32), rb.jit(rb.matmul)
        product(x, x)
        # The children start while another thread has the workers, or is compiling.
        stop = threading.Event()

        def keep_busy():
            while not stop.is_set():
                product(x, x), rb.jit(lambda x: x + len(sizes))(sizes.append(0) or 1.0)

        sizes, busy = [], threading.Thread(target=keep_busy)
        busy.start()
        with multiprocessing.get_context(method).Pool(4 if method == "fork" else 1) as pool:
            stop.set()
            results = pool.starmap(product, [(x, x), (x[:200], x), (x[:100], x), (x[:50], x)], 1)
        busy.join()
        return [float(result.mean()) for result in results]

    assert in_child(child, method, RABBET_THREADS=3, RABBET_CACHE_SIZE=0) == [300] * 4


def growth_in_megabytes(kind, count):
    import gc
    import resource

    from rabbet import nn, optim

    model = nn.Sequential(nn.Linear(16, 16), nn.Dropout(), nn.Linear(16, 1))
    adam, x = optim.Adam(model), np.ones((8, 16), np.float32)
    step = rb.jit(lambda x: adam.step(grads := rb.grad(lambda m: m(x).sum())(model)) or grads)
    once = {"steps": lambda n: step(x), "programs": lambda n: rb.jit(lambda x: x * n + 1)(x)}[kind]

    def resident_after(numbers):
        for n in numbers:
            once(n)
        gc.collect()
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * resource.getpagesize() / 2**20

    before = resident_after(range(-max(count // 5, 100), 0))  # Bounded caches fill meanwhile.
    middle, after = resident_after(range(count // 2)), resident_after(range(count // 2, count))
    # A leak shows in both halves. Resident memory also takes one step of about 1 MB, at any time.
    return 2 * min(middle - before, after - middle)


@pytest.mark.parametrize(
    ("kind", "count", "most"),
    [("steps", 100_000, 1), ("programs", 200, 1), pytest.param("programs", 5000, 4, marks=full)],
)
@pytest.mark.unix
def test_memory_stays_flat(kind, count, most):
    assert in_child(growth_in_megabytes, kind, count, RABBET_CACHE_SIZE=0) < most


def compile_and_count():
    from rabbet.backends.cpu.runtime import native

    assembled, assemble = [], native.assemble
    native.assemble = lambda *args: assembled.append(args) or assemble(*args)
    f = rb.jit(lambda x, i: (x * np.arange(3.0))[i].sum())
    value = f(np.ones(3), np.array([1, 2])).item()
    try:
        f(np.ones(3), np.array([1, 5]))
    except IndexError as error:
        return value, "5" in str(error), len(assembled)


@pytest.mark.unix
def test_processes_share_a_cache_folder_and_rebuild_what_is_damaged(tmp_path):
    def run():
        return start(compile_and_count, RABBET_CACHE_DIR=tmp_path)

    for child in [run(), run(), run()]:
        assert result_of(child)[:2] == [3, True]
    assert result_of(run()) == [3, True, 0]
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert result_of(run()) == [3, True, 2]
    tmp_path.chmod(0o777)
    assert result_of(run()) == [3, True, 2]


@pytest.mark.unix
def test_a_cache_that_cannot_grow_costs_only_time(tmp_path):
    def child():
        import os
        import resource

        rb.jit(lambda x: x + 1)(1.0)
        before = sorted(os.listdir(rb.config.cache_dir))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        values = [rb.jit(lambda x, n=n: x + n)(1.0).item() for n in (1, 2)]
        return values, len(before), sorted(os.listdir(rb.config.cache_dir)) == before

    assert in_child(child, RABBET_CACHE_DIR=tmp_path) == [[2, 3], 2, True]


@pytest.mark.unix
def test_a_process_that_is_held_to_one_core_starts_no_workers():
    def child():
        import os

        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        before, x = set(os.listdir("/proc/self/task")), np.ones((400, 400), np.float32)
        rb.jit(rb.matmul)(x, x)
        return sorted(set(os.listdir("/proc/self/task")) - before)

    assert in_child(child, RABBET_THREADS=0) == []


@pytest.mark.unix
def test_workers_start_only_for_large_work_and_then_sleep():
    def child():
        import os
        import time

        def states(threads):
            return [open(f"/proc/self/task/{n}/stat").read().split()[2] for n in threads]

        before, x = set(os.listdir("/proc/self/task")), np.ones((400, 400), np.float32)
        rb.jit(rb.matmul)(x[:8, :8], x[:8, :8])
        counts = [len(set(os.listdir("/proc/self/task")) - before)]
        rb.jit(rb.matmul)(x, x)
        workers = set(os.listdir("/proc/self/task")) - before
        while set(states(workers)) != {"S"}:
            time.sleep(0.01)
        begun = time.process_time()
        time.sleep(0.2)
        return [*counts, len(workers), time.process_time() - begun < 0.01]

    assert in_child(child, RABBET_THREADS=4, OPENBLAS_NUM_THREADS=1) == [0, 3, True]


@full
@pytest.mark.unix
def test_runs_that_share_their_cores_waste_little_of_them():
    def child():
        import os
        import time

        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        w, x = rb.eye(256, dtype=rb.float32), rb.ones((128, 256), dtype=rb.float32)
        f = rb.jit(lambda x: rb.tanh((x @ w).T @ x)[:128])
        f(x)
        begun = time.process_time()
        for _ in range(5000):
            f(x)
        return time.process_time() - begun

    alone = in_child(child, RABBET_THREADS=1)
    for threads in (2, 16):
        pair = [start(child, RABBET_THREADS=threads) for _ in range(2)]
        assert max(map(result_of, pair)) < 3 * alone


def test_elements_past_two_to_the_31_are_read_from_the_right_place():
    # Pages that were never written take no memory.
    data, far = np.zeros((2**16 + 1, 2**16), np.int8), 2**32 + 5
    data.reshape(-1)[[far, 2**31 + 7]] = 3, 4

    @rb.jit
    def f(x, i, row):
        flat = x.reshape(-1)
        return flat[i], flat[-(2**16) :].sum(), x[row].argmax(), x[2**15 - 9 :, 7][:99].sum()

    assert [y.item() for y in f(data, rb.asarray(far), rb.asarray(2**16, rb.int32))] == [3, 3, 5, 4]


def test_elements_past_two_to_the_31_are_written_in_the_right_place():
    @rb.jit(donate_argnums=0)
    def mark(x, i):
        return x.at[i].add(2).at[-3:].set(1)

    untouched = wrap(Const(np.zeros(2**31 + 77, np.int8)))
    marked = np.asarray(mark(untouched, rb.asarray(2**31 + 72)))
    assert marked[-6:].tolist() == [0, 2, 0, 1, 1, 1] and not marked[:100].any()


@full
def test_reductions_run_over_more_than_two_to_the_31_elements():
    data = np.zeros(2**31 + 77, np.int8)
    data[[5, -3]] = 1, 2

    @rb.jit
    def f(x):
        return x.argmax(), x.sum(), (x == 0).sum(), (x * rb.arange(x.size)).max()

    assert [y.item() for y in f(data)] == [data.size - 3, 3, data.size - 2, 2 * (data.size - 3)]


@full
def test_products_loops_and_convolutions_reach_past_two_to_the_31_elements():
    data = np.zeros((2**15 + 3, 2**16), np.float32)
    data[0, 7], data[-2, 5], data[-1, -1] = 1, 2, 3

    @rb.jit
    def f(x, ones):
        total = rb.scan(lambda total, row: (total + row[5] + row[-1], None), x[0, 0], x)[0]
        ends = F.conv1d(x.reshape(len(x), 16, -1), ones[:16].reshape(1, 16, 1), stride=4095)
        return x @ ones, ones[: len(x)] @ x, total, ends

    rows, columns, total, ends = map(np.asarray, f(data, np.ones(2**16, np.float32)))
    assert rows[[0, -2, -1]].tolist() == columns[[7, 5, -1]].tolist() == [1, 2, 3]
    assert (total, ends[-1, 0].tolist()) == (5, [0, 3])
