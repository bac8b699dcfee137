"""The recurrent layers give PyTorch's outputs and gradients from the same state_dict."""

import numpy as np
import pytest
import torch
from support.comparing import assert_same
from support.loops import draw, scalar_of
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import rabbet as rb
from rabbet import nn

STEPS, BATCH, INPUTS, HIDDEN = 6, 4, 3, 5
LENGTHS = [3, 6, 1, 4]
BOTH_WAYS = {"num_layers": 2, "bidirectional": True}
LAYERS = [
    ("RNN", {"nonlinearity": "relu", "bias": False, "num_layers": 3}),
    ("GRU", {"batch_first": True, **BOTH_WAYS}),
    ("LSTM", {}),
    ("LSTM", {"proj_size": 2, **BOTH_WAYS}),
]


def twins(name, **options):
    torch.manual_seed(0)
    theirs = getattr(torch.nn, name)(INPUTS, HIDDEN, **options).double()
    ours = getattr(nn, name)(INPUTS, HIDDEN, **options, dtype=rb.float64)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})
    return ours, theirs


def with_gradients(model, *args, **keywords):
    def loss(model, args):
        results = model(*args, **keywords)
        return scalar_of(results), results

    (weights, inputs), results = rb.grad(loss, (0, 1), has_aux=True)(model, args)
    return results, list(weights.values()), inputs


def torch_with_gradients(model, args, call=None):
    args = rb.tree.map(lambda x: torch.tensor(np.asarray(x), requires_grad=True), args)
    results = rb.tree.leaves((call or model)(*args))
    loss = sum(torch.sin(x + place).sum() for place, x in enumerate(results))
    gradients = torch.autograd.grad(loss, [*model.parameters(), *rb.tree.leaves(args)])
    return [x.detach().numpy() for x in (*results, *gradients)]


def sequence_and_state(model):
    (x,) = draw(0, (BATCH, STEPS, INPUTS) if model.batch_first else (STEPS, BATCH, INPUTS))
    return x, rb.tree.map(lambda s: draw(s.size, s.shape)[0], rb.eval_shape(model, x)[1])


@pytest.mark.parametrize(("name", "options"), LAYERS)
def test_a_layer_matches_pytorch(name, options):
    ours, theirs = twins(name, **options)
    args = sequence_and_state(ours)
    assert_same(rb.jit(with_gradients)(ours, *args), torch_with_gradients(theirs, args))


@pytest.mark.parametrize(("name", "options"), LAYERS[1::2])
def test_lengths_match_pytorchs_packed_sequences_even_with_nan_for_padding(name, options):
    ours, theirs = twins(name, **options)
    (x, hx), first = sequence_and_state(ours), ours.batch_first
    padding = np.arange(STEPS)[:, None] >= LENGTHS
    x = rb.where((padding.T if first else padding)[..., None], np.nan, x)

    def packed(x, hx):
        output, state = theirs(pack_padded_sequence(x, LENGTHS, first, enforce_sorted=False), hx)
        return pad_packed_sequence(output, first)[0], state

    found = rb.jit(with_gradients)(ours, x, hx, lengths=rb.asarray(LENGTHS))
    assert_same(found, torch_with_gradients(theirs, (x, hx), packed))


def test_one_sequence_needs_no_batch_axis_no_state_and_no_jit():
    ours, theirs = twins("LSTM", batch_first=True)
    (x,) = draw(0, (STEPS, INPUTS))
    assert_same(with_gradients(ours, x), torch_with_gradients(theirs, (x,)))
    assert_same(ours(x, lengths=2)[1], ours(x[:2])[1])


@pytest.mark.parametrize("name", ["RNNCell", "GRUCell", "LSTMCell"])
@pytest.mark.parametrize("batch", [(), (BATCH,)])
def test_a_cell_matches_pytorch(name, batch):
    ours, theirs = twins(name)
    x, h, c = draw(1, (*batch, INPUTS), (*batch, HIDDEN), (*batch, HIDDEN))
    for args in [(x,), (x, (h, c) if name == "LSTMCell" else h)]:
        assert_same(with_gradients(ours, *args), torch_with_gradients(theirs, args))


def test_a_sequence_of_no_steps_keeps_its_first_state():
    model = nn.GRU(INPUTS, HIDDEN, dtype=rb.float64)
    x, h = sequence_and_state(model)
    output, final = model(x, h, lengths=[0] * BATCH)
    assert not output.any()
    assert_same(final, h, 0)


def test_dropout_acts_between_layers_and_only_in_training():
    model = nn.RNN(INPUTS, HIDDEN, 2, dropout=0.5, dtype=rb.float64)
    x, _ = sequence_and_state(model)
    (output, h), (_, again) = model(x), model(x)
    assert output.all() and rb.all(h[0] == again[0]) and rb.all(h[1] != again[1])
    assert_same(model.eval()(x), model(x), 0)


def test_the_input_size_can_come_from_the_first_input():
    model = nn.LSTM(None, HIDDEN, **BOTH_WAYS)
    assert model.input_size is None
    model.init((STEPS, BATCH, 7))
    assert model.weight_ih_l0_reverse.shape == (4 * HIDDEN, 7)
    assert repr(model) == "LSTM(input_size=7, hidden_size=5, num_layers=2, bidirectional=True)"
    assert all(0.2 < abs(p).max() <= HIDDEN**-0.5 for p in model.parameters())


def test_one_program_trains_on_every_length_and_batch():
    ours, _ = twins("GRU", bidirectional=True)

    def function(x, lengths):
        return with_gradients(ours, x, lengths=lengths)

    specs = rb.Spec(("steps", "n", INPUTS), rb.float64), rb.Spec(("n",), rb.int64)
    compiled = rb.jit(function).compile(*specs)
    for steps, lengths in [(1, [1]), (9, [2, 9, 0, 5, 7] * 4)]:
        args = *draw(0, (steps, len(lengths), INPUTS)), rb.asarray(lengths)
        assert_same(compiled(*args), function(*args))


X = np.zeros((STEPS, BATCH, INPUTS), np.float32)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: nn.GRU(2, 5)(X), ValueError, "has 3 features .* input_size is 2"),
        (lambda: nn.GRU(3, 5)(X[0, 0]), ValueError, r"\(steps, batch, features\)"),
        (lambda: nn.GRUCell(3, 5)(X), ValueError, "put it in rb.scan"),
        (lambda: nn.GRU(3, 5)(X, X[0]), ValueError, r"h has shape \(4, 3\).* \(1, 4, 5\)"),
        (lambda: nn.LSTM(3, 5)(X, X[:2]), ValueError, r"pair \(h, c\)"),
        (lambda: nn.RNN(3, 5)(X, lengths=[1, 2]), ValueError, r"lengths has shape \(2,\)"),
        (lambda: nn.RNN(3, 5)(X, lengths=[1.0] * 4), TypeError, "lengths must be integers"),
        (lambda: nn.RNN(3, 5)(X, lengths=[1, 7, 1, 1]), IndexError, "a length of 7"),
        (lambda: nn.RNN(3, 5)(X, lengths=[1, -1, 1, 1]), IndexError, "a length of -1"),
        (lambda: nn.RNN(3, 5, nonlinearity="elu"), ValueError, "'tanh', 'relu'"),
        (lambda: nn.GRU(3, 5, proj_size=2), ValueError, "only LSTM"),
        (lambda: nn.LSTM(3, 5, proj_size=5), ValueError, "below hidden_size"),
        (lambda: nn.LSTM(3, 5, dropout=2), ValueError, "dropout"),
    ],
)
def test_a_misused_layer_says_what_is_wrong(call, kind, words):
    with pytest.raises(kind, match=words):
        call()
