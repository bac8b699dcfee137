"""scan, while_loop and cond mean what the Python loop and branch mean, eagerly and compiled."""

import collections
import dataclasses

import numpy as np
import pytest
from support.comparing import assert_same
from support.loops import draw, python_scan, scalar_of

import rabbet as rb
from rabbet import nn

DTYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64"
DTYPES = [getattr(rb, name) for name in [*DTYPES.split(), "complex64", "complex128"]]


def unjitted(function):
    def call(*args):
        with rb.disable_jit():
            return function(*args)

    return call


@pytest.fixture(params=[lambda f: f, rb.jit, unjitted], ids=["eager", "jit", "disable_jit"])
def mode(request):
    return request.param


@dataclasses.dataclass
class State:
    total: object
    last: object


Row = collections.namedtuple("Row", "a b")


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_takes_trees_and_runs_either_way(mode, reverse):
    def step(state, row):
        total = state.total["sum"] + row.a * row.b.sum()
        return State({"sum": total}, [row.b]), {"seen": total, "none": None, "was": state.last[0]}

    a, b, first = draw(0, (6, 2), (6, 3), (3,))
    init = State({"sum": rb.zeros(2)}, [first])
    found = mode(lambda init, xs: rb.scan(step, init, xs, reverse=reverse))(init, Row(a, b))
    assert type(found[0]) is State and found[1]["none"] is None
    assert_same(found, python_scan(step, init, Row(a, b), reverse=reverse))


def test_scan_runs_for_a_length_without_xs(mode):
    def fibonacci():
        return rb.scan(lambda c, _: ((c[1], c[0] + c[1]), c[0]), (0, 1), length=np.int32(8))[1]

    assert mode(fibonacci)().tolist() == [0, 1, 1, 2, 3, 5, 8, 13]


def test_a_scan_of_no_steps_gives_its_start_and_zero_gradients(mode):
    def run(xs, h, w):
        return rb.scan(lambda h, x: (rb.tanh(h @ w + x), h), h, xs)

    args = draw(0, (0, 2, 3), (2, 3), (3, 3))
    assert_same(mode(run)(*args), (args[1], np.zeros((0, 2, 3))))
    found = mode(rb.grad(lambda *args: run(*args)[0].sum(), (0, 1, 2)))(*args)
    assert_same(found, (np.zeros((0, 2, 3)), np.ones((2, 3)), np.zeros((3, 3))))


def test_weak_carries_settle_on_the_dtype_that_the_body_gives(mode):
    def run(xs):
        return rb.scan(lambda c, x: ((c[0] + x, c[1] + c[0], c[2] + c[1]), None), (0.0,) * 3, xs)[0]

    found = mode(run)(rb.asarray([1, 2, 3, 4], dtype=rb.float16))
    assert_same(found, [np.float16(10), np.float16(10), np.float16(5)], 0)


def test_a_counter_stays_weak_and_a_weak_result_takes_the_carrys_dtype(mode):
    def run(xs):
        (count, reset), _ = rb.scan(lambda c, x: ((c[0] + 1, 0.1), None), (0, xs[0]), xs)
        return xs * count, reset

    found = mode(run)(rb.ones(3, dtype=rb.float32))
    assert_same(found, [np.full(3, 3, np.float32), np.float32(0.1)], 0)


def test_a_carry_may_hold_any_dtype(mode):
    def run(start, xs):
        swapped = rb.scan(lambda c, x: (x, c), start, xs)
        looped = rb.while_loop(
            lambda c: c[0] < 3, lambda c: (c[0] + 1, [rb.flip(x) for x in c[1]]), (0, start)
        )
        return swapped, looped[1]

    data = np.array([[1, 0, 2], [0, 3, 1], [5, 0, 0]])
    rows = [data.astype(dtype) for dtype in DTYPES]
    (last, ys), flipped = mode(run)([x[0] for x in rows], [x[1:] for x in rows])
    for x, *found in zip(rows, last, ys, flipped, strict=True):
        for actual, expected in zip(found, (x[2], x[:2], x[0, ::-1])):
            assert actual.dtype == x.dtype and np.array_equal(np.asarray(actual), expected)


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        (lambda h: h.astype(rb.float64), TypeError, ["float32[2]", "float64[2]", "astype"]),
        (lambda h: rb.concat([h, h]), ValueError, ["float32[2]", "float32[4]", "rb.zeros"]),
        (lambda h: h[:1], TypeError, ["float32[2]", "float32[1]"]),
    ],
)
def test_a_carry_that_changes_type_is_named_with_both_types(mode, change, kind, words):
    init = (0, {"h": rb.zeros(2, dtype=rb.float32)})

    def step(carry):
        return carry[0] + 1, {"h": change(carry[1]["h"])}

    for loop in (
        lambda: rb.scan(lambda c, _: (step(c), None), init, length=2),
        lambda: rb.while_loop(lambda c: c[0] < 2, step, init),
    ):
        with pytest.raises(kind) as error:
            mode(loop)()
        assert all(word in str(error.value) for word in ["carry[1]['h']", *words])


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: rb.scan(lambda c, x: ((c, c), x), 0, rb.ones(2)), TypeError, "carry is a tuple"),
        (lambda: rb.scan(lambda c, x: (c[:1], x), (0, 1), rb.ones(2)), TypeError, "structure"),
        (lambda: rb.scan(lambda c, x: c, 0, rb.ones(2)), TypeError, "a pair"),
        (lambda: rb.scan(lambda c, x: (c, x), "a", rb.ones(2)), TypeError, "carry is a str"),
        (lambda: rb.scan(lambda c, x: (c, x), 0), ValueError, "length="),
        (lambda: rb.scan(lambda c, x: (c, x), 0, [1, 2]), ValueError, "rb.asarray"),
        (lambda: rb.scan(lambda c, x: (c, x), 0, rb.ones(2), 3), ValueError, "3 but len.xs. is 2"),
        (lambda: rb.scan(lambda c, x: (c, x), 0, None, -1), ValueError, "length"),
        (lambda: rb.scan(lambda c, x: (c, x), 0, None, 2.0), TypeError, "length"),
        (lambda: rb.scan(lambda c, x: (c + x, x), 300, rb.ones(2, rb.int8)), OverflowError, "300"),
        (lambda: rb.scan(lambda c, x: (c or x, x), 0, rb.ones(2)), TypeError, "rb.cond"),
        (lambda: rb.while_loop(lambda c: c < 1, rb.exp, rb.ones(2)), ValueError, "rb.any"),
        (lambda: rb.cond(rb.ones(2) > 0, rb.sin, rb.cos, 1.0), ValueError, "rb.where"),
        (lambda: rb.cond(True, 1.0, 2.0), TypeError, "true_fun must be a function"),
        (lambda: rb.cond(True, lambda: 1, lambda: (1, 2)), TypeError, "same structure"),
        (
            lambda: rb.cond(True, lambda: rb.ones(1), lambda: rb.ones(2)),
            ValueError,
            r"\[1\].*\[2\]",
        ),
        (lambda: rb.cond(True, rb.isnan, rb.sin, rb.ones(1)), TypeError, "bool.*float64"),
        (
            lambda: rb.grad(lambda x: rb.while_loop(lambda c: c < 9, rb.exp, x))(1.0),
            TypeError,
            "no gradient.*rb.scan",
        ),
    ],
)
def test_a_misused_loop_or_branch_says_what_is_wrong(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def collatz(n):
    def step(state):
        n, count = state
        return rb.cond(n % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, n), count + 1

    return rb.while_loop(lambda state: state[0] != 1, step, (n, 0))[1]


def test_while_and_cond_nest_with_scan_and_vmap_in_any_order(mode):
    starts = rb.asarray([[1, 6, 27], [7, 9, 2]])
    steps = [[0, 8, 111], [16, 19, 1]]  # OEIS A006577

    def each(function):
        return lambda xs: rb.scan(lambda _, x: (None, function(x)), None, xs)[1]

    for outer in (each, rb.vmap):
        for inner in (each, rb.vmap):
            assert mode(outer(inner(collatz)))(starts).tolist() == steps


def test_vmap_keeps_a_shared_predicate_a_branch_and_a_shared_count_a_loop(mode):
    def row(x, flag, count):
        x = rb.cond(flag, lambda: x * 2, lambda: rb.ones(2))
        return rb.while_loop(
            lambda c: c[0] < count, lambda c: (c[0] + 1, c[1] + x), (0, rb.zeros(2))
        )

    (xs,) = draw(0, (3, 2))
    mapped = mode(rb.vmap(row, (0, None, None)))
    assert_same(mapped(xs, rb.asarray(True), rb.asarray(3)), (np.full(3, 3), xs * 6))
    assert_same(mapped(xs, rb.asarray(False), rb.asarray(2))[1], np.full((3, 2), 2.0))


def test_under_vmap_a_row_raises_nothing_in_code_that_it_does_not_reach(mode):
    table = rb.asarray([5, 6, 7])

    def row(i):
        found = rb.cond(i < 3, lambda: table[i], lambda: -1)
        rest = rb.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + table[c[0]]), (i, 0))
        down = rb.cond(
            i < 3, lambda: rb.while_loop(lambda n: n != 3, lambda n: n + 1, i), lambda: i
        )
        return found, rest[1], down

    mapped = mode(rb.vmap(row))
    found = [x.tolist() for x in mapped(rb.asarray([9, 0, 2]))]
    assert found == [[-1, 5, 7], [0, 18, 7], [9, 3, 3]]
    assert mapped(rb.asarray([9, 4, 3]))[0].tolist() == [-1, -1, -1]


def test_the_branch_not_taken_adds_nothing_to_a_gradient(mode):
    def row(x, w):
        return rb.cond(x.min() > 0, lambda: (rb.log(x) @ w).sum() ** 2, lambda: (x @ w).sum() ** 3)

    def plain(xs, w):
        return (rb.log(xs[0]) @ w).sum() ** 2 + (xs[1] @ w).sum() ** 3

    def twice(function):
        first = rb.grad(function, (0, 1))
        return lambda *args: (first(*args), rb.grad(lambda *a: scalar_of(first(*a)), (0, 1))(*args))

    args = rb.asarray([[1.5, 2.0], [-1.0, 0.5]]), *draw(0, (2, 2))
    expected = twice(plain)(*args)
    assert_same(mode(twice(lambda xs, w: row(xs[0], w) + row(xs[1], w)))(*args), expected)
    assert_same(mode(twice(lambda xs, w: rb.vmap(row, (0, None))(xs, w).sum()))(*args), expected)


def test_a_while_loop_beside_a_gradient_does_not_stop_it(mode):
    def function(x):
        _, count = rb.while_loop(lambda c: c[0] < 10, lambda c: (c[0] * 2, c[1] + 1.0), (x, 0.0))
        return x * count

    assert float(mode(rb.grad(function))(rb.asarray(1.5))) == 3


@pytest.mark.parametrize("mode", [lambda f: f, rb.jit], ids=["eager", "jit"])
def test_cond_promotes_a_python_number_and_matches_dicts_by_key(mode):
    def function(flag, x):
        return rb.cond(flag, lambda: {"a": x, "b": 1}, lambda: {"b": 2.5, "a": 0})

    x = rb.asarray(3, dtype=rb.float16)
    assert_same(mode(function)(rb.asarray(0), x), [np.float16(0), 2.5])
    assert_same(mode(function)(rb.asarray(7), x), [np.float16(3), 1.0])


def test_loops_and_branches_carry_what_their_bodies_write(mode):
    seen, taken, tests = rb.zeros(4), rb.zeros(()), rb.zeros((), dtype=rb.int32)

    def step(_, i):
        seen[i] += 1
        rb.cond(i > 1, lambda: taken.__iadd__(i), lambda: taken)
        return None, taken

    def test(n):
        tests[...] += 1
        return n < 3

    ys, n = mode(lambda xs: (rb.scan(step, None, xs)[1], rb.while_loop(test, lambda n: n + 1, 0)))(
        rb.asarray([3, 0, 3, 2])
    )
    assert (seen.tolist(), float(taken), int(tests), int(n)) == ([1, 0, 1, 2], 8, 4, 3)
    assert ys.tolist() == [3, 3, 6, 8]


def test_a_body_that_assigns_to_its_carry_leaves_the_start_alone(mode):
    def step(marks, i):
        marks[i] = i + 1
        return marks, None

    start = rb.zeros(3, dtype=rb.int8)
    assert mode(lambda s: rb.scan(step, s, rb.arange(3, dtype=rb.int8))[0])(start).tolist() == [
        1,
        2,
        3,
    ]
    assert start.tolist() == [0, 0, 0]


@pytest.mark.parametrize("wrapper", [lambda f: f, rb.jit], ids=["eager", "jit"])
def test_an_index_out_of_range_in_a_late_step_raises_and_changes_nothing(wrapper):
    counts = rb.zeros(3)

    def step(_, i):
        counts[i] += 1
        return None, None

    with pytest.raises(IndexError, match="index 3"):
        wrapper(lambda xs: rb.scan(step, None, xs))(rb.asarray([0, 1, 3]))
    assert counts.tolist() == [0, 0, 0]


def test_dropout_and_batch_norm_in_a_scan_act_as_in_the_python_loop(mode):
    def train(scan, wrapper):
        rb.random.seed(4)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.4)).to(rb.float64)

        def loss(model, xs):
            ys = scan(lambda h, x: (model(h + x),) * 2, xs[0], xs)[1]
            return scalar_of(ys), ys

        step = wrapper(lambda xs: rb.value_and_grad(loss, has_aux=True)(model, xs))
        results = [step(xs) for xs in draw(0, (5, 6, 4), (5, 6, 4))]
        return results, model.state_dict(), rb.random.random(2)

    found = train(rb.scan, mode)
    assert_same(found, train(python_scan, lambda f: f))
    dropped = np.asarray(found[0][0][0][1]) == 0
    assert len({mask.tobytes() for mask in dropped}) == 5


def test_a_scan_runs_over_stacked_layers(mode):
    layers = [nn.Linear(3, 3) for _ in range(4)]
    stacked = rb.tree.map(lambda *arrays: rb.stack(arrays), *layers)
    (x,) = draw(0, (2, 3), dtype=np.float32)
    found = mode(lambda x: rb.scan(lambda h, layer: (layer(h), None), x, stacked)[0])(x)
    assert_same(found, nn.Sequential(*layers)(x), 1e-5)


def test_prints_happen_once_a_step_in_order_under_grad_and_vmap(mode):
    seen = []

    def step(h, x):
        rb.cond(x > 1, lambda: rb.debug.callback(lambda x: seen.append(float(x)), x), lambda: None)
        return rb.sin(h * x), None

    mode(rb.grad(lambda xs: rb.scan(step, 1.0, xs)[0]))(rb.asarray([2.0, 1.0, 3.0]))
    mode(rb.vmap(lambda x: step(1.0, x)[0]))(rb.asarray([5.0, 0.0, 4.0]))
    assert seen == [2, 3, 5, 4]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_columns_of_a_mask_are_set_inside_a_scan_under_grad(dtype):
    columns = np.array([[0, 0], [3, 1], [1, 1], [2, 4]])

    def loss(scan, w, columns):
        def step(carry, chosen):
            h, mask = carry
            mask = mask.at[:, chosen].set(1).at[:, chosen[:0]].set(0)
            return (rb.tanh(h * w + rb.real(mask.astype(rb.complex128))), mask), None

        (h, mask), _ = scan(step, (rb.ones((2, 5)), rb.zeros((2, 5), dtype=dtype)), columns)
        return h.sum(), mask

    def run(scan):
        return rb.grad(lambda w, columns: loss(scan, w, columns), has_aux=True)

    (w,) = draw(0, (5,))
    gradient, mask = rb.jit(run(rb.scan))(w, columns)
    assert_same(gradient, run(python_scan)(w, columns)[0])
    assert mask.dtype == dtype and np.all(np.asarray(mask) == 1)


@pytest.mark.parametrize("size", [3, 300])
def test_of_duplicate_writes_in_a_scan_only_the_last_gets_a_gradient(mode, size):
    places = rb.asarray([[1, 1, 2], [0, 2, 0]])

    def total(values):
        step = lambda row, pair: (row.at[pair[0]].set(pair[1]), None)  # noqa: E731
        return rb.scan(step, rb.zeros(size), (places, values))[0].sum()

    assert mode(rb.grad(total))(rb.ones((2, 3))).tolist() == [[0, 1, 0], [0, 1, 1]]


def test_a_half_precision_gradient_is_summed_over_steps_in_float32():
    def total(w, xs):
        return rb.scan(lambda _, x: (None, w * x), None, xs)[1].sum()

    found = rb.grad(total)(rb.ones((), rb.bfloat16), rb.ones(512, rb.bfloat16))
    assert found.dtype == rb.bfloat16 and float(found) == 512
