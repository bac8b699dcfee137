"""Another thread sees state as it was before a call or as it is after it."""

import copy
import pickle
import threading

import numpy as np
import pytest
from support.children import in_child
from support.threads import meanwhile

import rabbet as rb
from rabbet import nn, optim
from rabbet.arrays.handle import read, write_all

SIZE = 300_000  # large enough for a program, and NumPy, to release the GIL


def counters(count=3):
    """Arrays whose elements are all equal between steps."""
    arrays = [rb.zeros(SIZE, rb.int32) for _ in range(count)]

    def step():
        for x in arrays:
            x += 1

    return arrays, step


def levels(*arrays):
    return {int(end) for x in arrays for end in (np.min(np.asarray(x)), np.max(np.asarray(x)))}


READERS = {
    "asarray": np.asarray,
    "array": np.array,
    "dlpack": np.from_dlpack,
    "lent dlpack": lambda x: np.from_dlpack(x, copy=False),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "operator": lambda x: x + 0,
    "reshape": lambda x: x.reshape(100, -1),
    "slice": lambda x: x[1:],
    "concat": lambda x: rb.concat([x]),
    "jit": rb.jit(lambda x: x * 1),
}


@pytest.mark.parametrize("jitted", [True, False], ids=["jit", "eager"])
@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
def test_what_is_read_beside_a_writer_is_whole_and_stays_so(reader, jitted):
    (x,), step = counters(1)
    with meanwhile(rb.jit(step) if jitted else step):
        while x[0] < 2:
            pass
        for _ in range(30):
            seen = reader(x)
            first = levels(seen)
            assert len(first) == 1
            assert levels(seen) == first


def saved(state, folder):
    rb.save(folder / "state.safetensors", state)
    return rb.load(folder / "state.safetensors")


SNAPSHOTS = {
    "save": saved,
    "deepcopy": lambda state, _: copy.deepcopy(state),
    "pickle": lambda state, _: pickle.loads(pickle.dumps(state)),
    "jit": lambda state, _: copied(state),
}
copied = rb.jit(lambda arrays: [x + 0 for x in arrays])


@pytest.mark.parametrize("jitted", [True, False], ids=["jit", "write_all"])
@pytest.mark.parametrize("snapshot", SNAPSHOTS.values(), ids=SNAPSHOTS)
def test_a_snapshot_of_many_arrays_belongs_to_one_moment(snapshot, jitted, tmp_path):
    arrays, step = counters()
    step = rb.jit(step) if jitted else lambda: write_all([(x, read(x + 1)) for x in arrays])
    step()
    with meanwhile(step):
        for _ in range(25):
            assert len(levels(*snapshot(arrays, tmp_path))) == 1


def test_a_second_pickle_is_of_its_own_moment():
    arrays, step = counters()
    step, kept = rb.jit(step), []
    with meanwhile(lambda: threading.Event().wait(0.01)):
        for _ in range(3):
            step()
            kept.append([x.__getstate__() for x in arrays])
    assert [levels(*(data for data, _ in states)) for states in kept] == [{1}, {2}, {3}]


def test_a_saved_optimizer_counts_the_steps_that_the_saved_model_took(tmp_path):
    model = nn.Module()
    model.w = nn.Parameter(rb.zeros(SIZE))
    sgd = optim.SGD(model, lr=1.0)
    step = rb.jit(lambda: sgd.step(rb.grad(lambda m: -m.w.sum())(model)))
    step()
    with meanwhile(step):
        for _ in range(25):
            state = saved({"optimizer": sgd, "model": model}, tmp_path)
            assert levels(state["model"]["w"]) == {int(state["optimizer"]["state"][0]["step"])}


@pytest.mark.parametrize("dtype", [rb.int32, rb.float16], ids=["in place", "the long way"])
def test_no_write_is_lost_between_eager_and_jitted_writers(dtype):
    x = rb.zeros(SIZE // 10, dtype)
    jitted = rb.jit(lambda: x.__iadd__(1).sum())
    works = [jitted, jitted, lambda: x.__iadd__(1), lambda: x.__iadd__(1)]
    threads = [threading.Thread(target=lambda f=f: [f() for _ in range(200)]) for f in works]
    with meanwhile(lambda: x.sum()):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert levels(x) == {800}


def test_an_assignment_beside_a_step_is_not_undone_by_it():
    (x,), step = counters(1)
    with meanwhile(rb.jit(step)):
        for n in range(1, 50):
            x[0] = n * 10**7
            assert x[0] >= n * 10**7


def test_an_argument_that_a_call_writes_is_read_whole():
    x = rb.zeros(SIZE, rb.int32)
    step = rb.jit(lambda x: x.__iadd__(1).sum())
    with meanwhile(lambda: step(x)):
        for _ in range(100):
            assert len(levels(np.asarray(x))) == 1


def test_no_two_threads_draw_the_same_numbers():
    generator, draws = rb.random.default_rng(0), []
    jitted = rb.jit(lambda: generator.random(SIZE).sum())
    with meanwhile(
        lambda: draws.append(float(jitted())),
        lambda: draws.append(float(generator.random(SIZE).sum())),
    ):
        draws += [float(generator.random(SIZE).sum()) for _ in range(10)]
    replay = rb.random.default_rng(0)
    expected = [float(replay.random(SIZE).sum()) for _ in draws]
    np.testing.assert_allclose(sorted(draws), sorted(expected), rtol=1e-12)


TRANSFORMS = {
    "scan": lambda draw: rb.scan(lambda c, _: (draw(), None), rb.zeros(()), length=1)[0],
    "while_loop": lambda draw: rb.while_loop(lambda c: c < 0, lambda c: draw(), -rb.ones(())),
    "cond": lambda draw: rb.cond(rb.asarray(True), draw, draw),
    "checkpoint": lambda draw: rb.grad(rb.checkpoint(lambda x: x * draw()))(rb.ones(())),
    "vmap": lambda draw: rb.vmap(draw, axis_size=1)()[0],
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_an_eager_transform_repeats_no_other_threads_draw(transform):
    generator, draws = rb.random.default_rng(0), []
    with meanwhile(lambda: draws.append(float(generator.random()))):
        for _ in range(20):
            draws.append(float(transform(generator.random)))
    assert len(set(draws)) == len(draws)


def test_two_threads_may_each_add_the_others_array_to_their_own():
    x, y = rb.zeros(8, rb.float16), rb.zeros(8, rb.float16)
    with meanwhile(lambda: x.__iadd__(y)):
        for _ in range(300):
            y += x
    assert levels(x, y) == {0}


def test_a_callback_sees_and_keeps_the_state_from_before_its_call():
    (x,), step = counters(1)
    lent = []
    jitted = rb.jit(lambda: (rb.debug.callback(lambda: lent.append(np.asarray(x))), step()))
    for _ in range(3):
        jitted()
    assert [levels(view) for view in lent] == [{0}, {1}, {2}]


def test_a_callback_may_wait_for_a_thread_that_reads_the_state():
    (x,), step = counters(1)
    seen = []

    def ask():
        reader = threading.Thread(target=lambda: seen.append(np.asarray(x)), daemon=True)
        reader.start()
        reader.join(60)

    jitted = rb.jit(lambda: (rb.debug.callback(ask), step()))
    jitted(), jitted()
    assert [levels(view) for view in seen] == [{0}, {1}]


def test_a_callback_that_writes_its_own_calls_state_is_warned():
    (x,), step = counters(1)
    jitted = rb.jit(lambda: (rb.debug.callback(lambda: x.fill(7)), step()))
    with pytest.warns(rb.RabbetWarning, match="will replace this one"):
        jitted()
    assert levels(x) == {1}


def interrupted_writers():
    import random
    import signal
    import threading
    import time
    from contextlib import suppress

    x = rb.zeros(8)
    jitted = rb.jit(lambda: x.__iadd__(rb.random.random()).sum())
    works = [jitted, lambda: x.__iadd__(1), rb.random.random, lambda: x.__imul__([1])]
    for work in works:
        work()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    random.seed(0)
    for n in range(2000):
        with suppress(KeyboardInterrupt):  # Python drops one that lands in a finalizer
            signal.setitimer(signal.ITIMER_REAL, random.uniform(2e-4, 6e-4))
            end = time.monotonic() + 0.1
            while time.monotonic() < end:
                works[n % 4]()
    other = threading.Thread(target=jitted, daemon=True)
    other.start()
    other.join(20)
    return not other.is_alive()


def test_ctrl_c_leaves_nothing_for_other_threads_to_wait_for():
    assert in_child(interrupted_writers)


@pytest.mark.parametrize("mode", [lambda f: f, rb.jit], ids=["eager", "jit"])
def test_a_draw_that_fails_leaves_the_stream(mode):
    generator = rb.random.default_rng(0)

    def fail():
        with pytest.raises(rb.AxisError):
            generator.shuffle(rb.ones(3), axis=2)
        with pytest.raises(rb.StateError):
            generator.shuffle(rb.ones((3, 3))[0])

    mode(fail)()
    with pytest.raises(MemoryError):
        generator.normal(size=10**13)
    assert generator.state == rb.random.default_rng(0).state
