import cProfile
import dataclasses
from collections import namedtuple

import numpy as np
import pytest
import torch
from support.comparing import assert_close, assert_same
from support.graphs import graph_of, operations
from support.loops import draw
from support.transforms import Counting, both_modes

import rabbet as rb
from rabbet import nn

Pair = namedtuple("Pair", "a b")


@dataclasses.dataclass
class Box:
    pair: Pair
    rest: dict


@both_modes
def test_a_network_gets_pytorchs_gradients(mode):
    def loss(xp, w, b, x):
        h = xp.tanh(x @ w + b)
        return (h[:, :2] * xp.exp(h[:, 2:]) / (1 + h[:, 1:3] ** 2)).mean()

    arrays = draw(0, (3, 4), (4,), (5, 3))
    tensors = [torch.tensor(np.array(x), requires_grad=True) for x in arrays]
    expected = loss(torch, *tensors)
    expected.backward()
    value, grads = mode(rb.value_and_grad(lambda *a: loss(rb, *a), argnums=(0, 1, 2)))(*arrays)
    assert_same([value, grads], [expected.detach().numpy(), [t.grad.numpy() for t in tensors]])


@both_modes
def test_a_gradient_has_its_arguments_tree_and_dtypes(mode):
    pair = Pair(rb.ones(2, dtype=rb.float16), np.ones(1, np.float32))
    box = Box(pair, {"scale": [3.0], "none": None, "unused": rb.ones(3, dtype=rb.bfloat16)})
    found = mode(rb.grad(lambda t: (t.pair.a * t.pair.b * t.rest["scale"][0]).sum()))(box)
    assert rb.tree.flatten(found)[1] == rb.tree.flatten(box)[1]
    assert [(str(g.dtype), g.tolist()) for g in rb.tree.leaves(found)] == [
        ("float16", [3, 3]),
        ("float32", [6]),
        ("float64", 2),
        ("bfloat16", [0, 0, 0]),
    ]


@both_modes
def test_argnums_has_aux_and_keywords_work_as_in_jax(mode):
    def f(x, y, power=1):
        return x * y**power, {"sum": x + y}

    grads, aux = mode(rb.grad(f, argnums=(-1, 0), has_aux=True))(2.0, 3.0, power=2)
    assert (list(map(float, grads)), float(aux["sum"])) == ([12, 9], 5)
    (value, _), gradient = mode(rb.value_and_grad(f, np.int8(1), has_aux=True))(2.0, 3.0)
    assert (float(value), float(gradient)) == (6, 2)


def test_python_branches_and_loops_work_eagerly():
    def f(x):
        while x < 10:
            x = x * x if x > 2 else 3 * x
        return x

    assert float(rb.grad(f)(rb.asarray(1.0))) == 4 * 3**4


@both_modes
def test_one_array_in_two_places_is_two_variables(mode):
    x = rb.asarray(3.0)
    assert float(mode(rb.grad(lambda y: y * x))(x)) == 3
    assert list(map(float, mode(rb.grad(lambda a, b: a * b * b, (0, 1)))(x, x))) == [9, 18]


@both_modes
def test_gradients_are_arrays_of_their_own(mode):
    first, second = mode(rb.grad(lambda a, b: (a + b).sum(), (0, 1)))(rb.ones(2), rb.ones(2))
    first[0] = 5
    assert (first.tolist(), second.tolist()) == ([5, 1], [1, 1])


@both_modes
def test_nested_gradients_keep_their_variables_apart(mode):
    assert float(mode(rb.grad(lambda x: x * rb.grad(lambda y: x + y)(x)))(1.0)) == 1
    assert_close(mode(rb.grad(rb.grad(rb.grad(rb.sin))))(0.5), -np.cos(0.5))


@both_modes
def test_a_write_to_an_argument_is_differentiated_and_reaches_the_caller(mode):
    def f(x):
        x[0] = 3 * x[1]
        return (x * x).sum()

    x = rb.asarray([1.0, 2.0])
    assert_close(mode(rb.grad(f))(x), [0, 40])
    assert x.tolist() == [6, 2]


@both_modes
def test_a_zero_cotangent_gives_zero_whatever_the_derivative(mode):
    selected = rb.grad(lambda x: rb.where(x > 0, rb.sqrt(x), 2 * x).sum())
    x = np.array([-9.0, 4.0])
    assert_close(mode(selected)(x), [2, 0.25])
    assert_close(mode(rb.grad(lambda x: selected(x).sum()))(x), [0, -1 / 32])
    assert_close(mode(rb.grad(lambda x: rb.linalg.vector_norm(x) ** 2))(np.zeros(2)), [0, 0])
    assert_close(mode(rb.grad(lambda x: rb.log(x)[1]))(np.array([0.0, 2.0])), [0, 0.5])


@both_modes
def test_of_duplicate_indices_reads_add_up_and_the_last_write_wins(mode):
    index = np.array([1, 1, 0])
    assert_close(mode(rb.grad(lambda x: x[index].sum()))(np.ones(3)), [1, 2, 0])
    grads = mode(rb.grad(lambda x, v: x.at[index].set(v).sum(), (0, 1)))(np.ones(3), np.ones(3))
    assert [g.tolist() for g in grads] == [[0, 0, 1], [0, 1, 1]]


@both_modes
def test_sums_inside_half_precision_gradients_do_not_stall(mode):
    picked = rb.grad(lambda x: x[np.zeros(1000, int)].sum())
    assert mode(picked)(rb.ones(2, dtype=rb.bfloat16)).tolist() == [1000, 0]
    shares = mode(rb.grad(lambda x: x.max() * 1024))(rb.ones(2**17, dtype=rb.float16))
    assert float(shares[0]) == 2**-7


@both_modes
@pytest.mark.parametrize(
    "keys",
    [np.s_[:2, 2:], np.s_[:1, 3:4], np.s_[:3, 2:], np.s_[::2, 1::2], np.s_[:2, :2, 2:, :, [1, 1]]],
)
def test_slices_of_one_array_add_up_however_they_overlap(mode, keys):
    expected = np.zeros(5)
    for weight, key in enumerate(keys, 1):
        np.add.at(expected, key, weight)
    found = rb.grad(lambda x: sum(weight * x[key].sum() for weight, key in enumerate(keys, 1)))
    assert_close(mode(found)(np.ones(5)), expected)


@both_modes
def test_complex_gradients_follow_jax(mode):
    assert_close(mode(rb.grad(lambda z: rb.abs(z) ** 2))(3 + 4j), 6 - 8j)
    assert_close(mode(rb.grad(rb.sin, holomorphic=True))(1 + 1j), np.cos(1 + 1j))


@both_modes
def test_stop_gradient_holds_trees_and_modules_constant(mode):
    assert float(mode(rb.grad(lambda x: x * rb.stop_gradient({"x": x})["x"]))(3.0)) == 3
    grads = mode(rb.grad(lambda m: m(1.0) * rb.stop_gradient(m)(1.0)))(Counting())
    assert_close(grads["weight"], [6, 6, 6])


@both_modes
def test_tied_weights_and_closures_count_and_frozen_parameters_do_not(mode):
    model = nn.Sequential(Counting(), Counting(), Counting())
    model[1].weight = model[0].weight
    model[2].weight.requires_grad = False
    grads = mode(rb.grad(lambda m: m[0](1.0) + m[1](2.0) + model[0](4.0) + m[2](8.0)))(model)
    assert {name: g.tolist() for name, g in grads.items()} == {"0.weight": [7, 7, 7]}


@both_modes
def test_parameters_in_a_tree_are_tracked_by_identity(mode):
    model = Counting()
    (gradient,) = mode(rb.grad(lambda _: model(2.0)))(list(model.parameters()))
    assert_close(gradient, [2, 2, 2])


@both_modes
def test_batch_norm_statistics_move_once_and_stay_in_the_callers_module(mode):
    (x,), norm, twin = draw(0, (6, 3), dtype=np.float32), nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    mode(rb.grad(lambda m: (m(x) ** 3).sum()))(norm)
    twin(x)
    assert_same(norm.state_dict(), twin.state_dict(), 1e-6)


@both_modes
def test_the_backward_pass_sees_the_forward_passs_draws(mode):
    rng, twin = rb.random.default_rng(1), rb.random.default_rng(1)
    noisy = mode(rb.grad(lambda x: (x * rng.random(3)).sum()))
    for _ in range(2):
        assert_close(noisy(np.ones(3)), np.asarray(twin.random(3)))


def test_a_jitted_function_differentiates_like_a_plain_one():
    model = Counting()
    assert_close(rb.grad(rb.jit(lambda m, x: m(x) ** 2))(model, 1.0)["weight"], [12, 12, 12])
    assert float(model.calls) == 1


@both_modes
def test_a_pullback_can_be_used_again_after_its_inputs_have_changed(mode):
    x = rb.asarray([1.0, 2.0])
    result, pull, aux = rb.vjp(lambda x: ({"y": x * x, "at": x.argmax()}, "a"), x, has_aux=True)
    x += 1
    result["y"][...] = 0
    for scale in (1, 2):
        assert_close(mode(pull)({"at": None, "y": np.ones(2) * scale})[0], [2 * scale, 4 * scale])
    assert aux == "a"
    with pytest.raises(ValueError, match=r"cotangent\['y'\] has shape \(3,\), where \(2,\)"):
        pull({"at": None, "y": np.ones(3)})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rb.grad(rb.sin)(np.ones(2)), r"scalar, not an array of shape \(2,\)"),
        (lambda: rb.grad(lambda x: (x, x))(1.0), "has_aux=True"),
        (lambda: rb.grad(rb.sin, has_aux=True)(1.0), "must return a pair"),
        (lambda: rb.grad(lambda x: None)(1.0), "scalar, not None"),
        (lambda: rb.grad(lambda x: x > 0)(1.0), "real float, not bool"),
        (lambda: rb.grad(rb.sin)(1j), "holomorphic=True"),
        (lambda: rb.grad(rb.sin)({"n": 2}), r"argument 0\['n'\] is int64"),
        (lambda: rb.grad(rb.sin)(["text"]), r"argument 0\[0\] is a str"),
        (lambda: rb.grad(rb.sin, argnums=1)(1.0), "has 1 positional"),
        (lambda: rb.grad(rb.sin, argnums=0.0), "argnums must be an integer"),
        (lambda: rb.grad(rb.ones(2)), "takes a function"),
    ],
)
def test_misuse_names_its_cause(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_no_work_is_traced_for_what_needs_no_gradient():
    w, x = rb.Spec((4, 4)), rb.Spec((8, 4))
    names = operations(rb.value_and_grad(lambda w, x: rb.tanh(rb.exp(x) @ w).sum()), w, x)
    assert (names.count("matmul"), names.count("tanh"), names.count("chain")) == (2, 1, 1)
    names = operations(rb.grad(lambda x: (x[:, :2] * x[:, 2:]).sum()), x)
    assert (names.count("concat"), names.count("add"), names.count("update_slice")) == (1, 0, 0)


def test_running_products_differentiate_over_a_named_size():
    compiled = rb.jit(rb.grad(lambda x: rb.cumulative_prod(x).sum()))
    assert_close(compiled.compile(rb.Spec("n", rb.float64))(np.array([2.0, 0, 3])), [1, 8, 0])


def unrolled(steps):
    def f(x):
        h = x
        for _ in range(steps):
            h = rb.sin(h) + x
        return h

    return f


@pytest.mark.parametrize("factor", [10, pytest.param(100, marks=pytest.mark.full)])
def test_long_graphs_differentiate_with_linear_work(factor):
    def calls(steps):
        with cProfile.Profile() as profile:
            graph = graph_of(rb.grad(unrolled(steps)), rb.Spec(()))
        assert len(graph.nodes) > 4 * steps
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(500 * factor) < 1.01 * factor * calls(500)


def test_a_deep_eager_tape_needs_no_recursion():
    h, slope = 0.5, 1.0
    for _ in range(5000):
        h, slope = np.sin(h) + 0.5, np.cos(h) * slope + 1
    assert_close(rb.grad(unrolled(5000))(0.5), slope)
