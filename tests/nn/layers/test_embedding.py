import itertools

import numpy as np
import pytest
import torch
from support.modes import sample
from support.pytorch import assert_like_tensor, assert_same_state, copy_state

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import nn

full = pytest.mark.full
IDS, OFFSETS = np.array([1, 4, 4, 2, 0, 2, 5, 1]), np.array([0, 3, 3, 4, 8])
WEIGHTS = sample(8, np.float32)
LAYERS = [
    ("Embedding(6, 3, 2, max_norm=1.2, scale_grad_by_freq=True)", [IDS]),
    ("EmbeddingBag(6, 3, padding_idx=-4, sparse=True)", [IDS, OFFSETS]),
    ("EmbeddingBag(6, 3, 1.2, 1, mode='max', include_last_offset=True)", [IDS, OFFSETS]),
    (
        "EmbeddingBag(6, 3, mode='sum', padding_idx=1)",
        [IDS.reshape(2, 4), None, WEIGHTS.reshape(2, 4)],
    ),
    ("EmbeddingBag(6, 3, mode='max', padding_idx=4)", [IDS.reshape(4, 2)]),
    ("Embedding(6, 3, max_norm=1.2, sparse=True)", [IDS.reshape(2, 4)]),
]


def eager(function):
    return function


@pytest.mark.parametrize("mode", [eager, pytest.param(rb.jit, marks=full)])
@pytest.mark.parametrize(("code", "inputs"), LAYERS)
def test_two_calls_give_pytorchs_values_gradient_and_table(mode, code, inputs):
    torch.manual_seed(0)
    theirs = eval(code, vars(torch.nn).copy())
    ours = copy_state(eval(code, vars(nn).copy()), theirs)
    tensors = [x if x is None else torch.tensor(x) for x in inputs]
    expected = theirs(*tensors) * theirs(tensors[0].flip(0), *tensors[1:])
    expected.sum().backward()

    def product(layer, ids, *others):
        y = layer(ids, *others) * layer(ids[::-1], *others)
        return y.sum(), y

    grads, y = mode(rb.grad(product, has_aux=True))(ours, *inputs)
    assert_like_tensor(y, expected)
    assert_like_tensor(grads["weight"], theirs.weight.grad.to_dense())
    assert_same_state(ours, theirs)


def test_max_norm_changes_only_the_long_rows_that_are_looked_up():
    layer = nn.Embedding.from_pretrained([[3, 4], [0.3, 0.4], [6, 8]], max_norm=1)
    layer(np.array([0, 1, 0]))
    assert_like_tensor(layer.weight, np.float32([[0.6, 0.8], [0.3, 0.4], [6, 8]]))


def test_one_program_takes_any_number_of_bags_and_checks_their_offsets():
    layer = nn.EmbeddingBag.from_pretrained(table := sample((6, 3), np.float32))
    bags = rb.jit(layer).compile(rb.Spec(("n",), rb.int64), rb.Spec(("bags",), rb.int64))
    for ids, offsets in (IDS, OFFSETS), (IDS[:3], OFFSETS[:1]), (IDS[:0], OFFSETS[:1]):
        expected = torch.nn.functional.embedding_bag(*map(torch.tensor, (ids, table, offsets)))
        assert_like_tensor(bags(ids, offsets), expected)
    for function, wrong in itertools.product((layer, bags), ([1, 2], [0, 3, 2], [0, 9], [0, -20])):
        with pytest.raises(ValueError, match="offsets must start at 0"):
            function(IDS, np.array(wrong))


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_bags_under_vmap_are_those_of_a_loop(mode):
    tables, offsets = sample((2, 6, 3), np.float32), np.array([[0, 3], [0, 8]])

    def loss(table, offsets):
        y = F.embedding_bag(IDS, table, offsets, 1.0, mode=mode, sparse=True)
        return (y * y).sum()

    found = rb.vmap(lambda t, o: rb.grad(loss)(t.copy(), o))(tables, offsets)
    assert_like_tensor(found, np.stack([*map(rb.grad(loss), tables, offsets)]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input": IDS}, r"not \(8,\) without offsets"),
        ({"offsets": OFFSETS}, r"not \(2, 4\) with offsets"),
        ({"mode": "min"}, "mode must be one of"),
        ({"per_sample_weights": WEIGHTS}, "needs mode='sum'"),
        ({"per_sample_weights": WEIGHTS, "mode": "sum"}, r"per_sample_weights has shape \(8,\)"),
        ({"input": [[6]]}, "index 6 is out of range"),
        ({"input": [[0.5]]}, "indices must be integers"),
        ({"padding_idx": 6}, "padding_idx 6 is out of range"),
        ({"max_norm": -1}, "max_norm must be above 0"),
    ],
)
def test_a_wrong_argument_is_named(arguments, message):
    with pytest.raises(rb.RabbetError, match=message):
        F.embedding_bag(**{"input": IDS.reshape(2, 4), "weight": rb.ones((6, 3))} | arguments)


@full
@pytest.mark.parametrize("mode", [eager, rb.jit])
@pytest.mark.parametrize("name", ["embedding", "embedding_bag"])
def test_pytorchs_own_samples_agree_in_value_and_gradient(name, mode):
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = [info for info in op_db if info.name == f"nn.functional.{name}"]
    torch.manual_seed(0)
    for case in info.sample_inputs("cpu", torch.float32, requires_grad=True):
        given = {"weight": case.input, "input": case.args[0], **case.kwargs}
        tensors = {key: x for key, x in given.items() if isinstance(x, torch.Tensor)}
        arrays = {key: rb.asarray(x.detach().numpy()) for key, x in tensors.items()}
        varied = {key: arrays[key] for key, x in tensors.items() if x.requires_grad}
        expected = getattr(torch.nn.functional, name)(**given)
        seed = torch.randn_like(expected)

        def weighted(varied, fixed=given | arrays, seed=seed.numpy()):  # noqa: B008
            y = getattr(F, name)(**fixed | varied)
            return (y * seed).sum(), y

        grads, y = mode(rb.grad(weighted, has_aux=True))(varied)
        assert_like_tensor(y, expected, str(case))
        if varied:
            wanted = torch.autograd.grad(expected, [tensors[key] for key in varied], seed)
            for key, gradient in zip(varied, wanted):
                assert_like_tensor(grads[key], gradient.to_dense(), str(case))
        assert_like_tensor(arrays["weight"], case.input, str(case))


@pytest.mark.parametrize("dtype", [np.float32, np.int8, rb.bfloat16])
def test_many_repeated_rows_add_up_in_numpys_order(dtype):
    ids, rows = np.arange(300) % 7, sample((300, 3, 11), dtype)
    np.add.at(expected := np.zeros((9, 3, 11), dtype), ids, rows)
    assert np.array_equal(rb.zeros_like(expected).at[ids].add(rows), expected)


def test_a_pretrained_bag_takes_pytorchs_arguments_and_no_others():
    table, ids = sample((6, 3), np.float32), np.array([[1, 4, 2]])
    given = False, 0.5, 1.0, False, "sum", True, False, 4
    theirs = torch.nn.EmbeddingBag.from_pretrained(torch.tensor(table), *given)
    ours = nn.EmbeddingBag.from_pretrained(table, *given)
    assert_like_tensor(ours(ids), theirs(torch.tensor(ids)))
    with pytest.raises(TypeError, match="dtype"):
        nn.EmbeddingBag.from_pretrained(table, dtype=rb.float64)
