import pytest
import torch
from support.torch_backend import Applying, assert_as_eager, compiled, leaf

from rabbet import nn


def solves(x, b):
    a = x @ x.mT + torch.eye(4)
    lower, upper = torch.linalg.cholesky(a), torch.linalg.cholesky(a + x.tril(-1), upper=True)
    return (
        torch.linalg.solve_triangular(x + 5 * torch.eye(4), b, upper=False),
        torch.linalg.solve_triangular(x, b.mT, upper=True, left=False, unitriangular=True),
        torch.cholesky_solve(b, lower + x.triu(1)),
        torch.cholesky_solve(b, upper, upper=True),
        *torch.topk(b, 2, dim=1, largest=False),
    )


@pytest.mark.full
def test_cholesky_solves_and_topk_give_pytorchs_values_and_gradients():
    assert_as_eager(solves, leaf(4, 4), leaf(2, 4, 3, seed=1))


def test_a_converted_module_solves_too():
    x, b = leaf(4, 4).detach(), leaf(2, 4, 3, seed=1).detach()
    found = nn.from_torch(Applying(solves))(x.numpy(), b.numpy())
    torch.testing.assert_close(tuple(map(torch.from_dlpack, found)), solves(x, b))


@pytest.mark.full
def test_a_singular_triangle_does_not_raise_where_pytorchs_does_not():
    solve = compiled(lambda a, b: torch.linalg.solve_triangular(a, b, upper=False))
    x = solve(torch.tensor([[2.0, 0], [1, 0]]), torch.ones(2, 1))
    assert x[0] == 0.5 and not x[1].isfinite()
