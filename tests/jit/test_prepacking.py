"""Weights are packed once, and again after a change by any route."""

import copy
import os
import pickle
import warnings
import weakref

import numpy as np
import pytest
from support.comparing import assert_near
from support.prepacking import kept_bytes, normal
from support.threads import meanwhile

import rabbet as rb
from rabbet import nn, optim
from rabbet.backends.cpu.backend import Cpu
from rabbet.jit import prepacking, programs

SIDE = 128
X, NEW = normal(12, SIDE), normal(SIDE, SIDE)


@pytest.fixture(autouse=True)
def packings(monkeypatch):
    """For each run of a prologue, a weak reference to its first result. Small weights count too."""
    runs, start = [], prepacking.Prepacked.__init__

    def counting(self, prologue):
        def run(*args):
            results = prologue.run(*args)
            runs.append(weakref.ref(results[0]))
            return results

        start(self, prologue._replace(run=run))

    monkeypatch.setattr(prepacking.Prepacked, "__init__", counting)
    monkeypatch.setattr(prepacking, "_LEAST_BYTES", 0)
    return runs


def dense():
    return nn.Linear(SIDE, SIDE, bias=False)


def assert_current(forward, model, x=X):
    assert_near(forward(x), x @ np.array(model.weight, np.float64).T)


def loss(model):
    return (model(X) ** 2).sum()


def jitted_step(model):
    sgd = optim.SGD(model, lr=0.1)
    return rb.jit(lambda: sgd.step(rb.grad(loss)(model)))


def through_pytorch(view):
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the memory is read-only
        (torch.from_numpy(view) if type(view) is np.ndarray else torch.from_dlpack(view)).add_(1)


def through_numpy(array):
    view = np.asarray(array)
    view.flags.writeable = True
    view += 1


def through_pickle(array):
    buffers = []
    pickle.dumps(array, 5, buffer_callback=buffers.append)
    np.frombuffer(buffers[0], np.float32)[:] += 1


ROUTES = {
    "jitted step": lambda m: jitted_step(m)(),
    "eager step": lambda m: optim.SGD(m, lr=0.1).step(rb.grad(loss)(m)),
    "jitted write to an argument": lambda m: rb.jit(lambda w: w.__imul__(2))(m.weight),
    "operator": lambda m: m.weight.__imul__(2),
    "one element": lambda m: m.weight.__setitem__((3, 5), 9.0),
    "some rows": lambda m: m.weight.__setitem__(rb.asarray([1, 7]), 2.0),
    "mask": lambda m: m.weight.__setitem__(m.weight > 0, 1.0),
    "copyto": lambda m: rb.copyto(m.weight, NEW),
    "sort": lambda m: m.weight.sort(),
    "initializer": lambda m: nn.init.normal_(m.weight),
    "load_state_dict": lambda m: m.load_state_dict({"weight": NEW}),
    "assignment": lambda m: setattr(m, "weight", rb.asarray(NEW)),
    "new Parameter": lambda m: setattr(m, "weight", nn.Parameter(NEW)),
    "round trip of dtypes": lambda m: m.to(rb.bfloat16).to(rb.float32),
    "NumPy's view": lambda m: through_numpy(m.weight),
    "NumPy's view of a view": lambda m: through_numpy(m.weight.reshape(-1)),
    "pickle's buffer out of band": lambda m: through_pickle(m.weight),
    "PyTorch by DLPack": lambda m: through_pytorch(
        m.weight.__dlpack__(max_version=(1, 0), copy=False)
    ),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_change_is_seen_and_costs_one_more_packing(route, packings):
    model = dense()
    forward, before = rb.jit(model), np.array(model.weight)
    first = np.array(forward(X))
    assert np.array_equal(forward(X), first) and len(packings) == 1
    ROUTES[route](model)
    assert not np.array_equal(np.array(model.weight), before)
    for _ in range(2):
        assert_current(forward, model)
    assert len(packings) == 2


def test_a_view_that_is_held_is_a_snapshot_and_costs_no_packing(packings):
    model = dense()
    forward, view = rb.jit(model), np.asarray(model.weight)
    forward(X)
    view.flags.writeable = True
    view += 1
    assert_current(forward, model)
    assert len(packings) == 1


@pytest.mark.parametrize(
    "borrow", [lambda w: w, lambda w: rb.asarray(w, copy=False), rb.from_dlpack]
)
def test_borrowed_memory_is_read_afresh(borrow):
    data = NEW.copy()
    w = borrow(data)
    forward = rb.jit(lambda x: x @ w)
    for _ in range(3):
        assert_near(forward(X), X @ data)
        data += 1


def test_an_attribute_may_come_to_hold_borrowed_memory_or_donate_its_own(packings):
    class Product(nn.Module):
        def forward(self, x):
            return x @ self.weight.T

    model, data = Product(), NEW.copy()
    model.weight = rb.asarray(NEW)
    forward, double = rb.jit(model), rb.jit(lambda w: w * 2, donate_argnums=0)
    for _ in range(2):
        assert_current(forward, model)
        model.weight = double(model.weight)
    model.weight = rb.asarray(data, copy=False)
    for _ in range(2):
        assert_current(forward, model)
        data += 1
    assert len(packings) == 4 and forward.cache_info().misses == 1


def test_a_weight_at_the_address_of_a_dead_one_is_another():
    forward = rb.jit(lambda w, x: x @ w)
    for n in range(20):
        assert_near(forward(nn.Parameter(NEW + n), X), X @ (NEW + n))


def test_each_set_of_parameters_that_a_function_takes_is_packed_once(packings):
    forward, sets = rb.jit(lambda w, x: x @ w), [nn.Parameter(NEW + n) for n in range(3)]
    for n in [0, 1, 2] * 2:
        assert_near(forward(sets[n], X), X @ (NEW + n))
    assert len(packings) == 3


def test_a_training_step_between_calls_still_writes_in_place_and_packs_nothing(packings):
    model = dense()
    forward, step = rb.jit(model), jitted_step(model)
    step()
    address = model.weight._value.data.ctypes.data
    for _ in range(3):
        assert_current(forward, model)
        step()
        assert model.weight._value.data.ctypes.data == address
    assert len(packings) == 3


def test_only_a_function_that_does_not_train_is_prepacked():
    model, other, cache = dense(), dense(), rb.zeros((12, SIDE), rb.float32)
    assert kept_bytes(lambda x: rb.copyto(cache, model(x)), X) >= NEW.nbytes
    assert not kept_bytes(lambda x: rb.copyto(other.weight, model(x).sum()), X)
    assert not kept_bytes(lambda: rb.grad(loss)(model))
    assert not kept_bytes(lambda x, w: x @ w, X, rb.asarray(NEW))


def test_batch_sizes_share_one_copy_which_goes_with_a_change_or_the_programs(packings):
    model = dense()
    forward = rb.jit(model)
    for x in X, normal(40, SIDE):
        assert_current(forward, model, x)
    assert [ref() is not None for ref in packings] == [True]
    model.weight += 1
    assert packings[0]() is None
    forward(X)
    forward.clear_cache()
    assert packings[1]() is None


def test_a_copy_goes_with_the_weight_though_the_program_stays(packings):
    forward, w = rb.jit(lambda w, x: x @ w), nn.Parameter(NEW)
    forward(nn.Parameter(NEW), X)
    forward(w, X)
    assert packings[-1]() is not None
    del w
    assert packings[-1]() is None


def test_a_small_model_is_not_prepacked(monkeypatch):
    monkeypatch.undo()
    assert not kept_bytes(dense(), X) and kept_bytes(nn.Linear(SIDE, 1024), X)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_jitted_model_follows_its_own_weights(duplicate):
    forward = rb.jit(dense())
    forward(X)
    twin = duplicate(forward)
    twin(X)
    twin.__wrapped__.weight += 1
    for each in forward, twin:
        assert_current(each, each.__wrapped__)


@pytest.mark.unix
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_sees_its_own_change():
    model = dense()
    forward = rb.jit(model)
    forward(X)
    if not (child := os.fork()):
        right = False
        try:
            model.weight += 1
            assert_current(forward, model)
            right = True
        finally:
            os._exit(not right)
    assert os.waitpid(child, 0)[1] == 0
    assert_current(forward, model)


def test_a_call_sees_every_write_that_another_thread_has_finished():
    w, ones, done = rb.zeros((SIDE, SIDE), rb.float32), np.ones_like(X), [0]
    forward, jitted = rb.jit(lambda x: x @ w), rb.jit(lambda: rb.copyto(w, w + 1))

    def write():
        jitted() if done[0] % 2 else w.__iadd__(1)
        done[0] += 1

    def read():
        least = done[0]
        y = np.asarray(forward(ones)) / SIDE
        assert least <= y.min() == y.max() <= done[0] + 1

    for work in write, write, read:
        work()
    with meanwhile(write, read):
        while done[0] < 100:
            read()


def test_a_warm_start_has_the_prologue_without_the_compiler(monkeypatch, tmp_path, packings):
    model = dense()
    with rb.config.override(cache_dir=tmp_path):
        monkeypatch.setattr(programs, "_programs", {})
        cold = np.array(rb.jit(model)(X))
        monkeypatch.setattr(programs, "_programs", {})
        monkeypatch.delattr(Cpu, "compiler")
        forward = rb.jit(model)
        assert np.array_equal(forward(X), cold)
        packings.clear()
        model.weight += 1
        assert_current(forward, model)
    assert len(packings) == 1


def test_the_nan_guard_names_the_product_of_a_packed_weight():
    model = dense()
    with rb.config.override(nan_guard=True):
        forward = rb.jit(model)
        assert_current(forward, model)
        model.weight[0] = np.inf
        with pytest.raises(rb.NanError, match="matmul"):
            forward(X)
