"""Models with sparse tensors, against eager PyTorch."""

import numpy as np
import pytest
import torch
from support.sparse import ours, scipys

import rabbet as rb
from rabbet import nn

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
MATRIX = scipys("coo", (6, 6), 14, "float32")
X = torch.linspace(-1, 1, 24).reshape(6, 4)


def tensor(layout):
    coo = torch.sparse_coo_tensor(np.stack(MATRIX.coords), MATRIX.data, MATRIX.shape)
    return coo if layout == "coo" else coo.coalesce().to_sparse_csr()


class Layer(torch.nn.Module):
    def __init__(self, use, held=None, as_buffer=True):
        super().__init__()
        torch.manual_seed(0)
        self.use, self.linear = use, torch.nn.Linear(4, 6)
        if as_buffer:
            self.register_buffer("held", held)
        else:
            self.held = held

    def forward(self, x, given=None):
        return self.use(self.held if given is None else given, self.linear(x)).tanh()


def assert_agrees(model, theirs=(), our_extras=()):
    converted = nn.from_torch(model)
    loss = model(X, *theirs).square().sum()
    loss.backward()
    step = rb.jit(rb.value_and_grad(lambda m, *given: (m(*given) ** 2).sum()))
    value, gradients = step(converted, X.numpy(), *our_extras)
    np.testing.assert_allclose(value, loss.item(), rtol=1e-5)
    np.testing.assert_allclose(gradients["linear.weight"], model.linear.weight.grad, atol=1e-4)
    np.testing.assert_allclose(converted(X, *theirs), model(X, *theirs).detach(), atol=1e-5)
    return converted


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize("layout", ["csr", full("coo")])
def test_a_sparse_buffer_stays_sparse_and_keeps_its_key(layout):
    model = Layer(torch.sparse.mm, tensor(layout))
    state = assert_agrees(model).state_dict()
    assert state.keys() == model.state_dict().keys() and state["held"].format == layout


@pytest.mark.parametrize("layout", [full("csr"), "coo"])
def test_a_sparse_argument_may_be_ours_or_pytorchs(layout):
    assert_agrees(Layer(torch.sparse.mm), [tensor(layout)], [ours(MATRIX.asformat(layout))])


def reweighted(a, x):
    weights = a._values() * x[a._indices()[0], 0]
    return torch.sparse.mm(torch.sparse_coo_tensor(a._indices(), weights, a.shape), x)


@pytest.mark.full
@pytest.mark.parametrize(
    ("layout", "use"),
    [
        ("coo", torch.spmm),
        ("coo", reweighted),
        ("coo", lambda a, x: a.coalesce() @ x if a.is_sparse else x),
        ("coo", lambda a, x: (a + a.t() * 0.5) @ x),
        ("coo", lambda a, x: (-a / 2).double().float().transpose(0, 1) @ x),
        ("coo", lambda a, x: torch.sparse.addmm(x, a, x, beta=2, alpha=0.5)),
        ("coo", lambda a, x: a.detach().clone().to_dense() * x + torch.sparse.sum(a) / 9),
        ("coo", lambda a, x: a.to_sparse_csr() @ x),
        ("coo", lambda a, x: torch.nn.functional.linear(a, x)),
        ("csr", lambda a, x: a @ x if a.layout == torch.sparse_csr else x),
        ("csr", lambda a, x: x @ a),
        ("csr", lambda a, x: torch.mv(a, x[0])),
        (
            "csr",
            lambda a, x: (
                torch.sparse_csr_tensor(a.crow_indices(), a.col_indices(), a.values() * 2, a.shape)
                @ x
            ),
        ),
    ],
)
@pytest.mark.parametrize("as_buffer", [True, False])
def test_each_operator_agrees(layout, use, as_buffer):
    assert_agrees(Layer(use, tensor(layout), as_buffer))


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda a, x: torch.sparse.softmax(a, 1) @ x, "on a sparse tensor"),
        (lambda a, x: a._values().mul_(2), "a write"),
        (lambda a, x: a @ a, "two sparse"),
    ],
)
def test_other_operators_are_refused_by_name(use, words):
    with pytest.raises(rb.TraceError, match=words):
        nn.from_torch(Layer(use, tensor("coo")))(X)


def test_a_sparse_parameter_is_refused():
    model = Layer(torch.sparse.mm, torch.nn.Parameter(tensor("coo")), as_buffer=False)
    with pytest.raises(rb.DTypeError, match="require a gradient, such as held"):
        nn.from_torch(model)


@pytest.mark.full
@pytest.mark.parametrize("layout", ["csr", "coo"])
def test_torch_compile_gives_pytorchs_result(layout):
    model = Layer(torch.sparse.mm, tensor(layout))
    torch.testing.assert_close(torch.compile(model, backend="rabbet")(X), model(X))


def test_a_sum_has_the_dtype_that_is_asked_for():
    model = Layer(lambda a, x: a.sum(dtype=torch.float64), tensor("coo"))
    assert nn.from_torch(model)(X.numpy()).dtype == rb.float64
