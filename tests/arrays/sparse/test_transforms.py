"""Sparse arrays under jit, grad and vmap, in Modules and files, against dense arrays."""

import copy
import pickle

import numpy as np
import pytest
from support.sparse import FORMATS, assert_same, dense, ours, scipys, whole

import rabbet as rb
from rabbet import nn, optim, sparse
from rabbet.testing import check_grad

every_format = pytest.mark.parametrize("form", FORMATS)
X, Y, ROWS = whole((5, 3)), whole((7, 3), seed=5), np.array([2, 6, 2, 0])


@pytest.fixture
def interpreted():
    """For the rules, which do not depend on kernels."""
    with rb.config.override(backend="interpreter"):
        yield


def everything(a, x, y, rows):
    picked, y = a[rows], rb.asarray(y)
    scaled = sparse.sampled_matmul(a, y, x.T) + a * x[:, 0]
    return (a @ x) * y, y.T @ a, picked @ x, picked.T @ y[rows], scaled.sum(0), scaled.toarray()


@every_format
@pytest.mark.parametrize("order", [1, pytest.param(2, marks=pytest.mark.full)])
def test_gradients_match_finite_differences(form, order, interpreted):
    a = ours(scipys(form, count=6))

    def function(data, x, y):
        return rb.jit(everything)(a.with_data(data), x, y, ROWS)

    check_grad(function, np.asarray(a.data) + 0.5, X, Y, order=order)


@every_format
def test_the_gradient_of_a_sparse_array_has_its_places(form, interpreted):
    source = scipys(form)
    for transform in (lambda f: f, rb.jit):
        gradient = transform(rb.grad(lambda a: ((a @ X) * Y).sum()))(ours(source))
        assert gradient.format == form
        found, wanted = gradient.to_scipy().tocoo(), source.tocoo()
        np.testing.assert_array_equal(found.coords, wanted.coords)
        np.testing.assert_array_equal(found.data, (Y @ X.T)[wanted.coords])


@every_format
def test_the_tangent_of_a_sparse_array_has_its_places(form, interpreted):
    a = ours(scipys(form))
    _, tangent = rb.jvp(lambda a: a.T * 3, (a,), (a * 2,))
    assert_same(tangent, scipys(form).T * 6)


@every_format
@pytest.mark.parametrize("mapped", ["x", "data", "pattern", "rows"])
def test_vmap_matches_a_loop(form, mapped, interpreted):
    matrices = [ours(scipys(form, seed=n if mapped == "pattern" else 0)) for n in range(3)]
    cases = [
        (
            a * (n + 1) if mapped == "data" else a,
            X + n * (mapped == "x"),
            Y,
            ROWS - n * (mapped == "rows"),
        )
        for n, a in enumerate(matrices)
    ]
    stacked = rb.tree.map(lambda *parts: rb.stack(parts), *cases)
    first, results = cases[0], {}
    results["x"] = lambda: rb.vmap(lambda x: everything(first[0], x, Y, ROWS))(stacked[1])
    results["data"] = lambda: rb.vmap(lambda d: everything(first[0].with_data(d), *first[1:]))(
        stacked[0].data
    )
    results["pattern"] = lambda: rb.vmap(everything)(*stacked)
    results["rows"] = lambda: rb.vmap(lambda r: everything(*first[:3], r))(stacked[3])
    for result, *wanted in zip(results[mapped](), *[everything(*case) for case in cases]):
        assert_same(result, np.stack(wanted))


def test_a_stack_of_sparse_arrays_is_refused_outside_vmap(interpreted):
    stack = rb.vmap(lambda k: ours(scipys("coo")) * k)(rb.arange(2.0))
    with pytest.raises(ValueError, match="only inside vmap"):
        stack @ X


def test_a_captured_array_is_read_at_each_call(interpreted):
    source = scipys("csr")
    a = ours(source)
    product = rb.jit(lambda x: a @ x)
    assert_same(product(X), source @ X)
    a *= 2
    assert_same(product(X), source * 2 @ X)
    assert product.cache_info().misses == 1
    a.data = a.data + a.data
    assert_same(product(X), source * 4 @ X)
    a = ours(scipys("coo", count=20))
    assert_same(product(X), scipys("coo", count=20) @ X)


@pytest.mark.parametrize("captured", [False, True])
def test_a_write_to_the_values_under_jit_reaches_the_caller(captured, interpreted):
    a = ours(scipys("csr"))

    @rb.jit
    def double(given):
        (a if captured else given).data *= 2

    for _ in range(3):
        double(None if captured else a)
    assert_same(a, scipys("csr") * 8)


def test_new_values_are_assigned_under_jit_only_to_an_argument(interpreted):
    a = ours(scipys("csr"))

    def square(given):
        given.data = given.data**2

    rb.jit(square)(a)
    with pytest.raises(rb.TraceError, match="from outside jit"):
        rb.jit(lambda: square(a))()
    assert_same(a.data, scipys("csr").data ** 2)


def test_an_array_is_made_and_checked_inside_a_program(interpreted):
    source = scipys("coo")
    make = rb.jit(lambda data, row, col: sparse.csr_array((data, (row, col)), source.shape))
    made = make(source.data, source.row, source.col)
    assert (made.format, made.nnz) == ("csr", source.tocsr().nnz)
    np.testing.assert_array_equal(made.indptr, source.tocsr().indptr)
    assert_same(made, source)
    with pytest.raises(IndexError, match="row indices are out of range for 7 rows"):
        make(source.data, source.row + 7, source.col)


@pytest.mark.parametrize("use", [lambda a: a.tocsr().data, lambda a: a[1:].nnz])
def test_a_count_that_depends_on_the_indices_is_refused_under_jit(use):
    with pytest.raises(rb.TraceError, match="number is not known until the program runs"):
        rb.jit(use)(ours(scipys("coo")))


def test_a_program_refuses_an_array_of_another_shape_than_it_was_compiled_for(interpreted):
    program = rb.jit(lambda a: a.toarray()).compile(ours(scipys("coo", (7, 5))))
    with pytest.raises(ValueError, match=r"coo of shape \(6, 5\) where a coo of shape \(7, 5\)"):
        program(ours(scipys("coo", (6, 5))))


def test_an_array_is_a_loops_carry_or_constant(interpreted):
    source = scipys("csr", (5, 5))
    a = ours(source)
    (scaled, x), _ = rb.scan(lambda c, _: ((c[0] * 2, a @ (c[0] @ c[1])), None), (a, X), X[:2])
    assert_same(scaled, source * 4)
    assert_same(x, 2 * np.linalg.matrix_power(source.toarray(), 4) @ X)


def test_one_program_serves_graphs_of_every_size(interpreted):
    def gradient(data, indices, indptr, x):
        a = sparse.csr_array((data, indices, indptr), (x.shape[0], x.shape[0]))
        a = (a + sparse.eye_array(x.shape[0])) / a.shape[0]
        return rb.grad(lambda x: rb.vmap(lambda z: a @ z)(x.T).sum())(x)

    sizes = [(("nnz",), "float64"), (("nnz",), "int32"), (("n + 1",), "int32")]
    program = rb.jit(gradient).compile(*[rb.Spec(*x) for x in sizes], rb.Spec(("n", 2), "float64"))
    for side, count in [(4, 9), (8, 0)]:
        a = scipys("csr", (side, side), count)
        result = program(a.data, a.indices, a.indptr, np.ones((side, 2)))
        assert_same(result[:, 0], (a.sum(0) + 1) / side)


class Layer(nn.Module):
    def __init__(self, seed=0, count=12):
        super().__init__()
        self.register_buffer("buffer", ours(scipys("csr", count=count, seed=seed)))
        self.plain = ours(scipys("coo"))
        pattern = ours(scipys("csc", seed=seed))
        self.learnt = pattern.with_data(nn.Parameter(pattern.data))

    def forward(self, x):
        return self.buffer @ x + self.plain @ x + self.learnt @ x

    def matrix(self):
        return dense(self.buffer) + dense(self.plain) + dense(self.learnt)


def test_a_module_learns_the_values_of_a_sparse_attribute(interpreted):
    model = Layer()
    before, optimizer = model.learnt.to_scipy(), optim.SGD(model, lr=1)
    step = rb.jit(lambda: optimizer.step(rb.grad(lambda m: (m(X) * Y).sum())(model)))
    step(), step()
    assert list(dict(model.named_parameters())) == ["learnt.data"]
    assert_same(model.learnt.data, before.data - 2 * (Y @ X.T)[before.tocoo().coords])


def test_a_modules_sparse_arrays_are_saved_loaded_copied_and_converted(tmp_path, interpreted):
    model, other = Layer(), Layer(seed=1, count=20)
    run = rb.jit(lambda m, x: m(x))
    assert_same(run(other, X), other.matrix() @ X)
    rb.save(tmp_path / "a", model)
    state = rb.load(tmp_path / "a")
    assert set(state) == {"buffer", "learnt.data", "learnt.indices", "learnt.indptr"}
    other.load_state_dict(state)
    twins = [other, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for twin in [*twins, rb.tree.map(lambda x: x.copy(), model)]:
        assert_same(run(twin, X), model.matrix() @ X)
        assert isinstance(twin.learnt.data, nn.Parameter)
        assert twin.learnt.data is not model.learnt.data
    other.buffer = ours(scipys("coo", seed=4))
    assert_same(run(other, X), other.matrix() @ X)
    other.plain.data = other.plain.data * 3
    other.learnt.data = other.learnt.data * 3
    assert_same(run(other, X), other.matrix() @ X)
    assert isinstance(other.learnt.data, nn.Parameter)
    assert model.to(rb.float32).buffer.dtype == model.learnt.dtype == rb.float32
    with pytest.raises(RuntimeError, match=r"buffer has shape \(7, 5\)"):
        model.load_state_dict(state | {"buffer": state["buffer"].T})


@every_format
def test_a_file_keeps_the_format_and_the_duplicates(form, tmp_path):
    source = scipys(form, dtype="complex64")
    rb.save(tmp_path / "a", {"graph": ours(source)})
    again = rb.load(tmp_path / "a")["graph"]
    assert (again.format, again.nnz) == (form, source.nnz)
    assert_same(again, source)
