"""Steps by sparse gradients give PyTorch's weights, and cost only the rows that they touch."""

import copy
import pickle
import re
import tracemalloc

import numpy as np
import pytest
import torch
from support.modes import sample
from support.pytorch import assert_like_tensor, assert_same_state, copy_state
from support.transforms import both_modes

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import nn, optim
from rabbet.transforms.autodiff.sparse import is_sparse

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")
full = pytest.mark.full
jit_in_full = pytest.mark.parametrize(
    "mode", [pytest.param(lambda f: f, id="eager"), pytest.param(rb.jit, marks=full)]
)
BY_ROWS = ["SGD(p, 0.1)", "Adagrad(p, 0.1, 0.05)", "SparseAdam(p, 0.1, (0.8, 0.7), 0.01)"]
IDS = np.random.default_rng(0).integers(0, 12, (4, 2, 3))
# The last look-up of each batch has a gradient of zeros, and SparseAdam moves its row all the same.
SHARES = sample((2, 3, 5), np.float32) * np.float32([1, 1, 0])[:, None]


def pair(code, sparse=True):
    torch.manual_seed(0)
    theirs = torch.nn.Embedding(12, 5, sparse=sparse)
    ours = copy_state(nn.Embedding(12, 5, sparse=True), theirs)
    return [
        (model, eval(code, vars(library) | {"p": list(model.parameters())}))
        for model, library in ((ours, optim), (theirs, torch.optim))
    ]


def loss(table, ids, shares=SHARES):
    return (table(ids) ** 2 * shares).sum()


def backward(table, ids, scale=1.0):
    (loss(table, torch.tensor(ids), torch.tensor(SHARES)) * scale).backward()


def assert_like_pytorch(code, make_step, before_step=lambda grad: grad, sparse=True):
    (model, ours), (reference, theirs) = pair(code, sparse)
    step = make_step(model, ours)
    for ids in IDS:
        step(ids)
        theirs.zero_grad()
        backward(reference, ids)
        reference.weight.grad = before_step(reference.weight.grad)
        theirs.step()
    assert_same_state(model, reference)
    for name, expected in theirs.state[reference.weight].items():
        if name != "step":
            assert_like_tensor(ours.state[model.weight][name], expected, name)


@both_modes
@pytest.mark.parametrize("code", BY_ROWS)
def test_steps_with_repeated_rows_give_pytorchs_weights_and_state(mode, code):
    assert_like_pytorch(code, lambda m, o: mode(lambda ids: o.step(rb.grad(loss)(m, ids))))


@pytest.mark.parametrize(
    "code",
    ["SGD(p, 0.1, 0.9)", "SGD(p, 0.1, weight_decay=0.5)", "Adagrad(p, 0.1, 0, 0.5)", "Adam(p)"],
)
def test_an_optimizer_that_moves_other_rows_too_takes_the_dense_step(code):
    assert_like_pytorch(code, lambda m, o: lambda i: o.step(rb.grad(loss)(m, i)), sparse=False)


def test_decay_that_is_switched_on_later_reaches_a_compiled_step():
    model, sgd = pair("SGD(p, 0.1)")[0]
    step, before = rb.jit(lambda ids: sgd.step(rb.grad(loss)(model, ids))), model.weight[11].copy()
    step(IDS[0] % 4)
    sgd.weight_decay = 5
    step(IDS[0] % 4)
    assert_like_tensor(model.weight[11], np.asarray(before) / 2)


def test_decay_of_a_dense_step_is_a_run_time_value_from_zero_on():
    weight = nn.Parameter([1.0])
    sgd, traces = optim.SGD([weight], 1), []
    step = rb.jit(lambda: (traces.append(1), sgd.step([rb.zeros_like(weight)])))
    step()
    rb.jit(lambda decay: setattr(sgd, "weight_decay", decay))(np.float64(0.25))
    step()
    assert weight.item() == 0.75 and len(traces) == 1


def test_decay_cannot_begin_inside_jit_once_a_step_has_gone_by_rows():
    model, sgd = pair("SGD(p, 0.1)")[0]

    def step(decay):
        sgd.step(rb.grad(loss)(model, IDS[0]))
        sgd.weight_decay = decay

    with pytest.raises(rb.TraceError, match="weight_decay is first set inside jit"):
        rb.jit(step)(np.float64(0.25))


def by_scan(table, ids):
    return rb.scan(lambda total, x: (total + loss(table, *x), None), 0.0, (ids, SHARES))[0]


LOSSES = {
    "twice": lambda m, ids, x=SHARES: loss(m, ids[0], x[0]) + loss(m, ids[1], x[1]),
    "vmap": lambda m, ids: rb.vmap(lambda *x: loss(m, *x))(ids, SHARES).sum(),
    "checkpoint": lambda m, ids: rb.checkpoint(lambda x: loss(m, x))(ids),
    "scan": by_scan,
    "jit": rb.jit(loss),
}


@jit_in_full
@pytest.mark.parametrize("way", LOSSES)
def test_look_ups_stay_sparse_inside_other_transforms(mode, way):
    gradient = rb.grad(LOSSES[way])
    assert_like_pytorch(BY_ROWS[2], lambda m, o: mode(lambda ids: o.step(gradient(m, ids))))


def test_a_gradient_stays_sparse_from_one_jitted_function_to_another():
    def make_step(model, optimizer):
        gradient, update = rb.jit(rb.grad(loss)), rb.jit(lambda grads: optimizer.step(grads))
        return lambda ids: update(gradient(model, ids))

    assert_like_pytorch(BY_ROWS[2], make_step)


def test_one_program_serves_every_number_of_look_ups():
    def make_step(model, optimizer):
        step = rb.jit(lambda ids, x: optimizer.step(rb.grad(loss)(model, ids, x)))
        step = step.compile(rb.Spec(("n", 3), rb.int64), rb.Spec(("n", 3, 5), rb.float32))
        return lambda ids: step(ids, SHARES)

    assert_like_pytorch(BY_ROWS[2], make_step)


def dense_gradient(model, function, *arguments):
    twin = copy.deepcopy(model)
    twin.sparse = False
    return np.asarray(rb.grad(function)(twin, *arguments)["weight"])


@jit_in_full
def test_a_table_that_is_also_used_whole_gets_a_dense_gradient(mode):
    (model, adam), _ = pair(BY_ROWS[2])
    tied = lambda m, ids: loss(m, ids) + (m.weight[:2] ** 2).sum()  # noqa: E731
    grads, before = mode(rb.grad(tied))(model, IDS[0]), model.weight.copy()
    assert_like_tensor(grads["weight"], expected := dense_gradient(model, tied, IDS[0]))
    with pytest.warns(rb.RabbetWarning, match="SparseAdam was given a dense gradient"):
        adam.step(grads)
    assert ((model.weight != before).any(1) == expected.any(1)).all()


@both_modes
def test_to_other_code_it_is_the_dense_array(mode):
    model = pair(BY_ROWS[0])[0][0]
    expected, g = dense_gradient(model, loss, IDS[0]), rb.grad(loss)(model, IDS[0])["weight"]
    uses = lambda g: (g + 1, g.T @ g, g[3], -g / 2 + 3 * g, g * g, g.copy())  # noqa: E731
    for found, wanted in zip(mode(uses)(g), uses(expected)):
        assert_like_tensor(found, wanted)
    for twin in (g, copy.deepcopy(g), pickle.loads(pickle.dumps(g))):
        assert_like_tensor(twin, expected)
    assert is_sparse(g) and is_sparse(mode(uses)(g)[3])


@both_modes
def test_a_write_to_the_gradient_reaches_the_step(mode):
    model, sgd = pair("SGD(p, 1)")[0]
    grads, before = rb.grad(loss)(model, IDS[0]), np.array(model.weight)
    expected = dense_gradient(model, loss, IDS[0]) + 1

    def shift(grads):
        grads["weight"][...] += 1

    mode(shift)(grads)
    mode(lambda grads: sgd.step(grads))(grads)
    assert_like_tensor(model.weight, before - expected)


def test_a_write_reaches_a_compiled_step_that_closes_over_the_gradient():
    model, sgd = pair("SGD(p, 1)")[0]
    grads, before = rb.grad(loss)(model, IDS[0] % 4), model.weight[11].copy()
    step = rb.jit(lambda: sgd.step(grads))
    step()
    grads["weight"][11] = 2
    step()
    assert_like_tensor(model.weight[11], np.asarray(before) - 2)


@jit_in_full
def test_gradients_of_each_row_of_a_batch_and_of_gradients_are_the_dense_tables(mode):
    def both(weight, sparse):
        gradient = rb.grad(lambda w, ids: loss(lambda x: F.embedding(x, w, sparse=sparse), ids))
        second = rb.grad(lambda w: (gradient(w, IDS[0]) ** 2).sum())(weight)
        return rb.vmap(gradient, (None, 0))(weight, IDS), second

    weight = rb.asarray(sample((12, 5), np.float32))
    for found, expected in zip(mode(lambda w: both(w, True))(weight), both(weight, False)):
        assert_like_tensor(found, np.asarray(expected))


def test_it_is_a_value_like_any_other_to_grad_and_jit():
    model = pair(BY_ROWS[0])[0][0]
    expected, g = dense_gradient(model, loss, IDS[0]), rb.grad(loss)(model, IDS[0])["weight"]
    assert_like_tensor(rb.grad(lambda g: (g * 2).sum())(g), np.full_like(expected, 2))
    rb.jit(lambda g: g)(g).__iadd__(1)
    traces = []

    @rb.jit
    def keep(ids):
        traces.append(1)
        model.last = rb.grad(loss)(model, ids)["weight"]

    keep(IDS[1])
    keep(IDS[0])
    assert len(traces) == 1
    assert_like_tensor(g, expected)
    assert_like_tensor(model.last, expected)


@jit_in_full
def test_a_table_with_max_norm_steps_as_pytorchs(mode):
    (model, ours), (reference, theirs) = pair(BY_ROWS[2])
    model.max_norm = reference.max_norm = 1.5
    mode(lambda ids: ours.step(rb.grad(LOSSES["twice"])(model, ids)))(IDS[0])
    LOSSES["twice"](
        lambda ids: reference(torch.tensor(ids)), IDS[0], torch.tensor(SHARES)
    ).backward()
    theirs.step()
    assert_same_state(model, reference)


def with_values(function):
    def changed(grad):
        grad = grad.coalesce()
        return torch.sparse_coo_tensor(grad.indices(), function(grad.values()), grad.shape)

    return changed


@jit_in_full
def test_clipping_and_loss_scaling_see_the_sums_of_repeated_rows(mode):
    def make_step(model, optimizer):
        scaler = optim.GradScaler(4.0)

        def step(ids):
            grads = rb.grad(lambda m: scaler.scale(loss(m, ids)))(model)
            scaler.step(optimizer, optim.clip_grad_value(grads, 4.0), max_norm=0.5)
            scaler.step(optimizer, rb.tree.map(lambda g: g * np.inf, grads))
            scaler.update(4.0)

        return mode(step)

    clipped = with_values(lambda v: v.clamp(-1, 1) * 0.5 / v.clamp(-1, 1).norm())
    assert_like_pytorch(BY_ROWS[2], make_step, clipped)


@jit_in_full
def test_accumulation_steps_the_rows_of_all_its_batches_and_no_others(mode):
    (model, adam), (reference, theirs) = pair(BY_ROWS[2])
    first, second = optim.Accumulator(adam, 2), optim.Accumulator(adam, 2)
    step = mode(lambda ids: first.step(rb.grad(loss)(model, ids)))
    for one, other in (IDS[:2], IDS[2:]):
        step(one)
        second.load_state_dict(first.state_dict())
        second.step(rb.grad(loss)(model, other))
        first.load_state_dict(second.state_dict())
        theirs.zero_grad()
        backward(reference, one, 0.5)
        backward(reference, other, 0.5)
        theirs.step()
    assert_same_state(model, reference)


def test_a_run_goes_on_from_pytorchs_state_and_from_a_file(tmp_path):
    (model, ours), (reference, theirs) = pair(BY_ROWS[2])
    backward(reference, IDS[0])
    theirs.step()
    ours.load_state_dict(theirs.state_dict())
    rb.save(tmp_path / "state", ours)
    model, ours = pair(BY_ROWS[2])[0]
    ours.load_state_dict(rb.load(tmp_path / "state"))
    ours.step(rb.grad(loss)(copy_state(model, reference), IDS[1]))
    theirs.zero_grad()
    backward(reference, IDS[1])
    theirs.step()
    assert_same_state(model, reference)


@both_modes
def test_a_step_leaves_exports_copies_and_other_rows_as_they_were(mode):
    model, sgd = pair(BY_ROWS[0])[0]
    before, lent = np.array(model.weight), np.asarray(model.weight)
    step = mode(lambda ids: sgd.step(rb.grad(loss)(model, ids)))
    step(IDS[0] % 4)
    after = np.array(model.weight)
    with pytest.raises(IndexError):
        step(IDS[0] + 6)
    assert (lent == before).all() and (after[4:] == before[4:]).all() and (after != before).any()
    assert (model.weight == after).all()


def test_an_interrupted_eager_step_is_undone(monkeypatch):
    model, adam = pair(BY_ROWS[2])[0]
    adam.step(rb.grad(loss)(model, IDS[0]))
    state = lambda: [x.tolist() for x in (model.weight, *adam.state[model.weight].values())]  # noqa: E731
    before, scaler = state(), optim.GradScaler(1.0)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(optim.GradScaler, "_adjust", interrupt)
    with pytest.raises(KeyboardInterrupt):
        scaler.step(adam, rb.grad(loss)(model, IDS[1]))
    assert state() == before and adam.state_dict()["state"][0]["step"] == 1


@jit_in_full
def test_repeats_of_a_half_precision_row_add_up_in_float32(mode):
    model = nn.Embedding.from_pretrained(rb.zeros((3, 2), rb.bfloat16), False, sparse=True)
    sgd, total = optim.SGD(model, 1), rb.checkpoint(lambda ids: model(ids).sum())
    grads = mode(lambda ids: rb.grad(lambda _: total(ids))(model))(rb.ones(1024, rb.int32))
    sgd.step(grads)
    assert is_sparse(grads["weight"])
    assert model.weight.tolist() == [[0, 0], [-1024, -1024], [0, 0]]


@both_modes
@pytest.mark.parametrize("way", ["twice", *[pytest.param(x, marks=full) for x in list(LOSSES)[1:]]])
@pytest.mark.parametrize("code", [*[pytest.param(x, marks=full) for x in BY_ROWS[:2]], BY_ROWS[2]])
def test_a_step_makes_nothing_as_large_as_the_table(mode, way, code):
    model = nn.Embedding.from_pretrained(rb.ones((200_000, 5), rb.float32), False, sparse=True)
    optimizer, scaler = eval(code, vars(optim) | {"p": model}), optim.GradScaler(1.0)
    step = mode(lambda ids: scaler.step(optimizer, rb.grad(LOSSES[way])(model, ids), 1.0))
    step(IDS[0])
    tracemalloc.start()
    step(IDS[1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < model.weight.nbytes / 8
    if hasattr(step, "cache_info"):
        loops = [kernel.summary.split(":")[0] for kernel in rb.profile(step, IDS[0])]
        assert loops and all(int(size) < 1000 for size in re.findall(r"\d+", " ".join(loops)))


def test_sparse_adam_takes_only_tables():
    with pytest.raises(
        ValueError, match=r"only matrices, but the parameter 'bias' has shape \(2,\)"
    ):
        optim.SparseAdam(nn.Linear(2, 2))
