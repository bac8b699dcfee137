"""A compiled program means what it means eagerly."""

import copy
import math
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as TF
from support.torch_backend import assert_as_eager, compiled, leaf, notes

import rabbet as rb


@pytest.fixture
def runs(monkeypatch):
    """The inputs and results of each run of a compiled program, and the program."""
    torch.zeros(())
    from rabbet.interop.pytorch.calls import Program

    found, run = [], Program.__call__

    def spy(self, arrays, sizes):
        found.append((list(arrays), run(self, arrays, sizes), self))
        return found[-1][1]

    monkeypatch.setattr(Program, "__call__", spy)
    return found


def small_net():
    torch.manual_seed(0)
    nn = torch.nn
    layers = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
    return nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 5))


def test_a_users_own_loop_trains_as_it_does_eagerly():
    x, labels, states = leaf(6, 3, 8, 8).detach(), torch.arange(6) % 5, []
    for wrap in (lambda model: model, compiled):
        model, seen = small_net().to(memory_format=torch.channels_last), []
        model[0].weight.register_hook(lambda g, seen=seen: seen.append(g.clone()))
        forward, sgd = wrap(model), torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for _ in range(2):
            sgd.zero_grad()
            for half in (slice(3), slice(3, 6)):
                TF.cross_entropy(forward(x[half]), labels[half]).backward()
            sgd.step()
        with torch.no_grad():
            states.append((model.eval().state_dict(), seen, forward(x)))
    torch.testing.assert_close(*states, rtol=1e-4, atol=1e-4)


def through_a_slice(x, y):
    z = x * 2
    z[1:, ::2] += y[1:, ::2]
    z.t()[0].zero_()
    return z, z.view(-1).sum()


def seen_by_an_earlier_view(x, y):
    z = x.exp() + 0
    row, flat = z[0], z.view(-1)
    z.diagonal().mul_(y[0, :3].detach())
    flat[3:5] = y[1, :2]
    return row * 1, flat * 1


def unrecorded(x, y):
    z = x + y
    with torch.no_grad():
        z.clamp_(-0.5, 0.5)
        scale = y.abs().sum()
    z.detach()[0] = 1
    return z * y * scale


def by_masks_and_indices(x, y):
    z = x.clone()
    z[y > 0] = 3
    z[torch.tensor([0, 2]), 1] = y[0, :2]
    z.unsqueeze_(0).transpose_(1, 2)
    return z


def around_a_graph_break(x, y):
    z = x * y
    part, again, head = z[1:], z, x[0]
    torch._dynamo.graph_break()
    part.add_(1)
    return again * 1, part, head


def unused(x, y):
    return x.sin(), y.detach() * 2, x.argmax()


@pytest.mark.parametrize(
    "program",
    [through_a_slice, seen_by_an_earlier_view, unrecorded, by_masks_and_indices, unused],
)
def test_views_writes_and_gradients(program):
    assert_as_eager(program, leaf(3, 4), leaf(3, 4, seed=1), fullgraph=True)


def test_views_stay_views_across_a_graph_break():
    assert_as_eager(around_a_graph_break, leaf(3, 4), leaf(3, 4, seed=1))


def test_an_input_is_written_and_its_old_value_still_gives_the_gradient():
    def program(x, state):
        y = x * state.clone()
        state[1:].mul_(2)
        return y, state[0]

    assert_as_eager(program, leaf(3, 4), leaf(3, 4, seed=1).detach())


def test_a_write_to_an_input_joins_its_history():
    def outer(inner):
        x = leaf(3, 4)
        hidden = x * 2
        inner(hidden, x)
        hidden.square().sum().backward()
        return hidden.detach(), x.grad

    def inner(hidden, x):
        hidden[0] += x[1].sin()

    torch.testing.assert_close(outer(compiled(inner)), outer(inner))


def test_inputs_that_share_memory_see_each_others_writes():
    def program(a, b):
        a.add_(1)
        return b * 2

    function, base = compiled(program), torch.zeros(4)
    assert function(torch.zeros(3), torch.zeros(3)).tolist() == [0, 0, 0]
    assert function(base[:3], base[1:]).tolist() == [2, 2, 0]


def test_an_optimizers_step_under_no_grad_compiles():
    def step(w, g):
        with torch.no_grad():
            w.sub_(g, alpha=0.1)
        return w.sum()

    assert_as_eager(step, leaf(3), leaf(3, seed=1).detach())


LAYOUTS = {
    "transposed": lambda x: x.permute(2, 0, 1),
    "with gaps": lambda x: x[1:, ::2, 1:3],
    "expanded": lambda x: x[:, :1].expand(3, 5, 2 * 3),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tensors_cross_without_copies_in_any_strides(layout, runs):
    x = LAYOUTS[layout](leaf(3, 4, 6).detach())
    y = compiled(torch.tanh)(x)
    ((given, made, _),) = runs
    assert np.shares_memory(given[0], x.numpy()) and np.shares_memory(made[0], y.numpy())
    torch.testing.assert_close(y, x.tanh(), check_stride=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients_reach_tensors_in_any_strides(layout):
    def gradients(function):
        x = leaf(3, 4, 6)
        view = LAYOUTS[layout](x)
        weights = leaf(*view.shape, seed=1).detach()
        return torch.autograd.grad(function(view), (x, view), weights)

    torch.testing.assert_close(gradients(compiled(torch.tanh)), gradients(torch.tanh))


def test_forward_saves_what_backward_needs_and_several_may_be_alive(runs):
    w, xs = leaf(64, 64), [leaf(64, 64, seed=seed).detach() for seed in (1, 2)]
    function = compiled(lambda x: (x @ w / 8).tanh().square().sum())
    losses = [function(x) for x in xs]
    for loss, x in zip(losses, xs):
        expected = torch.autograd.grad((x @ w / 8).tanh().square().sum(), w)
        torch.testing.assert_close(torch.autograd.grad(loss, w), expected, rtol=1e-4, atol=1e-4)
    products = [sum(n.primitive.name == "matmul" for n in run[2]._graph.nodes) for run in runs]
    assert products == [1, 1, 1, 1]


def test_what_the_used_outputs_do_not_reach_gets_none():
    a, b = leaf(2, 2), leaf(2, 2, seed=1)
    first, _ = compiled(lambda a, b: (a * 2, a @ (b * math.inf)))(a, b)
    first.sum().backward()
    assert a.grad.tolist() == [[2, 2], [2, 2]] and b.grad is None


def test_a_changed_input_is_noticed_by_backward():
    x, scale = leaf(3), torch.ones(3)
    y = compiled(lambda x, scale: (x * scale).sum())(x, scale)
    scale.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_a_gradient_penalty_has_its_second_derivative():
    def penalty(function):
        x, w = leaf(3, 4), leaf(4, 2, seed=1)
        (slope,) = torch.autograd.grad(function(x, w), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (x, w))

    def critic(x, w):
        return (x @ w).tanh().sum()

    torch.testing.assert_close(penalty(compiled(critic)), penalty(critic))


def test_dropout_follows_pytorchs_seed_and_leaves_ours_alone():
    function, x, ours = (
        compiled(TF.dropout),
        torch.ones(2000).requires_grad_(),
        rb.random.get_state(),
    )
    torch.manual_seed(3)
    first, second = function(x), function(x)
    torch.manual_seed(3)
    assert torch.equal(function(x), first) and not torch.equal(first, second)
    first.sum().backward()
    assert torch.equal(x.grad, first) and abs(first.mean().item() - 1) < 0.1
    assert rb.random.get_state() == ours


def test_dtypes_follow_pytorchs_promotion():
    def program(ints, half, double, flags):
        return (
            (ints / 2, ints * 1.5, ints + half, half * double, ints.sum(), ints.exp()),
            (flags + flags, flags * 2, flags.cumsum(0), half == 0.1, ints.byte() > -1),
            (ints // -2, ints % -2, ints.div(-2, rounding_mode="trunc"), ints > 1.5),
            torch.where(flags, ints, 0.5),
        )

    ints, flags = torch.tensor([3, -3, 1], dtype=torch.int32), torch.tensor([True, False, True])
    half, double = torch.tensor([0.1, 2, 3]).half(), torch.tensor(2.0).double()
    assert_as_eager(program, ints, half, double, flags)


def test_autocast_inside_and_outside():
    def program(x, w):
        with torch.autocast("cpu", enabled=False):
            exact = x @ w
        return TF.layer_norm(x @ w, (4,)), torch.einsum("ij,jk", x, w), exact, (x @ w).softmax(0)

    with torch.autocast("cpu", torch.bfloat16):
        assert_as_eager(program, leaf(3, 4), leaf(4, 4, seed=1), tolerance=0.06)


def test_inference_mode():
    model = small_net().eval()
    with torch.inference_mode():
        x = torch.ones(2, 3, 8, 8)
        torch.testing.assert_close(compiled(model)(x), model(x))


def test_a_new_batch_or_length_does_not_compile_again(runs):
    class Tagger(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.places = torch.nn.Embedding(9, 8), torch.nn.Parameter(leaf(40, 8))
            self.layer = torch.nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)

        def forward(self, ids):
            length = ids.shape[1]
            h = self.layer(self.words(ids) + self.places[:length]) / math.sqrt(length)
            return h[:, 1:].flatten(0, 1), h[:, -1], length * 2

    model = Tagger()
    twin = copy.deepcopy(model)
    function = compiled(twin, dynamic=True)
    with notes() as noted:
        for shape in (3, 5), (2, 11), (6, 4):
            ids = torch.randint(9, shape)
            found, expected = function(ids), model(ids)
            for rows, last, _ in (found, expected):
                (rows.square().sum() + last.sum()).backward()
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    gradients = [[p.grad for p in each.parameters()] for each in (twin, model)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
    assert len({run[2] for run in runs}) == 2 and not noted


def test_numbers_that_change_between_calls_are_followed():
    function, x = compiled(lambda x, rate, shift: TF.leaky_relu(x * rate + shift, rate)), leaf(4)
    for rate, shift in (0.5, 1), (0.25, 2), (0.1, -3), (2.0, 5), (3.0, -1):
        torch.testing.assert_close(function(x, rate, shift), TF.leaky_relu(x * rate + shift, rate))


def test_an_operator_that_we_lack_is_decomposed_without_a_note():
    assert_as_eager(lambda x, y: (torch.lerp(x, y, 0.3), x.logsumexp(0)), leaf(3), leaf(3, seed=1))


def test_distances_searches_strides_and_tails():
    def program(x, y):
        places = torch.searchsorted(y.detach()[0].sort().values, x.detach())
        window = (x * 2).as_strided((2, 3), (1, 2))
        return torch.cdist(x, x), torch.cdist(x, y, 1), places >> 1, window, (x * 3).erfc().log()

    assert_as_eager(program, leaf(3, 4), leaf(2, 4, seed=1))


def test_one_note_lists_the_operators_that_pytorch_runs():
    def program(x):
        return torch.i0(x) * 2 + torch.linalg.det(x)

    assert_as_eager(program, leaf(3, 3), falls_back="aten.i0.default")
    assert_as_eager(program, leaf(3, 3), falls_back="linalg_det", dynamic=True)


def test_a_draw_that_pytorch_makes_is_the_same_in_its_gradient():
    x = -torch.ones(50).requires_grad_()
    x.retain_grad()
    with notes():
        y = compiled(lambda x: TF.rrelu(x, training=True))(x)
    y.sum().backward()
    torch.testing.assert_close(x.grad, -y.detach())


def test_what_cannot_be_translated_runs_in_pytorch_as_a_whole():
    assert_as_eager(lambda x: (x * 1j).exp().real, leaf(3), falls_back="complex64")
    with notes() as noted:
        assert compiled(torch.sin)(torch.ones(3, device="meta")).is_meta
    assert "the device meta" in noted[0]


def test_errors_are_pytorchs_own():
    with pytest.raises(IndexError, match="index out of range in self"):
        compiled(torch.nn.Embedding(5, 2))(torch.tensor([1, 7]))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(lambda x: 6 // x)(torch.tensor([1, 0]))


def test_a_graph_that_falls_back_midway_leaves_no_mode_entered():
    def program(x):
        with torch.autocast("cpu", torch.bfloat16):
            return torch.vmap(lambda row: (row * 1j).imag)(x)

    assert_as_eager(program, leaf(3, 2), falls_back="complex64")
    assert torch._C._functorch.peek_interpreter_stack() is None
    assert torch.autocast_increment_nesting() - torch.autocast_decrement_nesting() == 1
    assert not torch.is_autocast_enabled("cpu")


def test_a_tensor_with_a_static_address_is_not_a_constant():
    scale = torch.ones(3)
    torch._dynamo.mark_static_address(scale, guard=True)
    function = compiled(lambda x: x * scale.add_(1))
    with notes() as noted:
        assert [function(torch.ones(3))[0].item() for _ in range(2)] == [2, 3]
    assert not noted


@pytest.mark.parametrize("option", ["sparse", "scale_grad_by_freq"])
def test_an_embeddings_gradient_follows_its_options(option):
    layer = torch.nn.Embedding(4, 2, **{option: True})
    assert_as_eager(layer, torch.tensor([0, 2, 2]))


def test_gradients_that_are_sparse_or_lazily_zero_come_in():
    def gradient(double):
        x, y = leaf(4, 2), leaf(4, 2)
        TF.embedding(torch.tensor([0, 2]), double(x), sparse=True).sum().backward()
        double(y).sgn().sum().backward()
        return x.grad.to_dense(), y.grad + 1

    torch.testing.assert_close(gradient(compiled(lambda x: x * 2)), gradient(lambda x: x * 2))


def test_tangents_of_forward_mode_are_kept():
    from torch.autograd import forward_ad

    function, ones = compiled(lambda x: x * 2), torch.ones(3)
    function(ones)
    with forward_ad.dual_level():
        _, tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(ones, ones)))
    assert tangent.tolist() == [2, 2, 2]


def test_an_input_can_still_grow_afterwards():
    x = torch.ones(3)
    compiled(lambda x: x * 2)(x)
    assert x.resize_(100).shape == (100,)


def written_out(q, k, v, mask, p=0.0):
    scores = q @ k.transpose(-1, -2) / 2
    scores = scores.masked_fill(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    weights = TF.dropout(scores.softmax(-1, torch.float32).to(q.dtype), p)
    return weights @ v, weights


@pytest.mark.parametrize("kind", ["bool", "added"])
def test_attention_that_is_written_out_reaches_the_kernel_and_keeps_its_nans(kind, runs):
    q, k, v = (leaf(2, 3, 5, 4, seed=seed) for seed in range(3))
    hidden = torch.ones(5, 5, dtype=torch.bool).triu(1)
    mask = hidden if kind == "bool" else torch.zeros(5, 5).masked_fill(hidden, -math.inf)
    assert_as_eager(lambda *operands: written_out(*operands)[0], q, k, v, mask)
    names = [node.primitive.name for node in runs[0][2]._graph.nodes]
    assert "attention" in names and "matmul" not in names
    mask[2] = mask[0, 1]
    with torch.no_grad():
        assert_as_eager(written_out, q, k, v, mask)


def test_the_dropped_weights_that_are_returned_are_those_that_were_used():
    q, k, v = (leaf(2, 3, 5, 4, seed=seed) for seed in range(3))
    out, weights = compiled(written_out)(q, k, v, torch.zeros(5), 0.5)
    assert (weights == 0).any()
    torch.testing.assert_close(out, weights @ v)


def test_pytorchs_threads_rest_during_a_long_program_and_then_work_again(monkeypatch):
    x, before = torch.ones(1 << 20), torch.get_num_threads()
    monkeypatch.setattr("rabbet.interop.pytorch.threads.WORTH_PAUSING", 0)
    function = compiled(torch.neg)
    torch.set_num_threads(9)
    try:
        function(x)
        assert x.sum() == x.numel()
        running = len(os.listdir("/proc/self/task"))
        function(x)
        assert len(os.listdir("/proc/self/task")) < running  # GNU's OpenMP ends them
        assert torch.get_num_threads() == 9 and x.sum() == x.numel()
    finally:
        torch.set_num_threads(before)
