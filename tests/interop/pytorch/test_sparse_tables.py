"""PyTorch's tables with sparse gradients, compiled and converted."""

import copy

import pytest
import torch
import torch.nn.functional as TF
from support.pytorch import assert_same_state
from support.torch_backend import assert_as_eager, compiled, leaf, notes

import rabbet as rb
from rabbet import nn, optim

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")
full = pytest.mark.full
OFFSETS = torch.tensor([0, 2, 2])
BATCHES = [torch.tensor(ids) for ids in ([1, 4, 4, 0, 2], [3, 3, 1, 5, 0], [6, 2, 2, 1, 0, 4, 4])]


class Tables(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words = torch.nn.Embedding(8, 3, padding_idx=0, sparse=True)
        self.bags = torch.nn.EmbeddingBag(8, 3, sparse=True)

    def forward(self, ids, offsets):
        return (self.words(ids) * self.words(ids + 1)).sum() + self.bags(
            ids, offsets
        ).square().sum()


def trained(model, forward, batches):
    adam = torch.optim.SparseAdam(model.parameters(), 0.1)  # It refuses a dense gradient.
    for ids in batches:
        adam.zero_grad()
        forward(ids, OFFSETS).backward()
        adam.step()
    return model


@pytest.mark.parametrize("batches", [2, pytest.param(3, marks=full, id="dynamic")])
def test_the_back_end_gives_sparse_tensors_with_no_fall_back(batches):
    ours, theirs = Tables(), Tables()
    with notes() as noted:
        trained(ours, compiled(ours), BATCHES[:batches])
    trained(theirs, theirs, BATCHES[:batches])
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert not noted


@pytest.mark.parametrize("mode", [rb.jit, pytest.param(lambda f: f, marks=full, id="eager")])
def test_a_converted_model_trains_with_sparse_adam(mode):
    model = nn.from_torch(theirs := Tables())
    adam = optim.SparseAdam(model, 0.1)
    step = mode(lambda *batch: adam.step(rb.grad(lambda m: m(*batch))(model)))
    for ids in BATCHES[:2]:
        step(ids.numpy(), OFFSETS.numpy())
    assert_same_state(model, trained(theirs, theirs, BATCHES[:2]))


@full
@pytest.mark.parametrize(
    ("function", "falls_back"),
    [
        (lambda w, i: TF.embedding(i, w, sparse=True).sum() + w[i].sum(), None),
        (lambda w, i: TF.embedding(i, w, sparse=True).sum() + w.square().sum(), None),
        (lambda w, i: TF.embedding(i, w, max_norm=1.0), None),
        (lambda w, i: TF.embedding_bag(i[None], w, max_norm=1.0, mode="max"), None),
        (lambda w, i: TF.embedding(i, w, max_norm=1.0, sparse=True), "aten.embedding"),
        (lambda w, i: TF.embedding(i, w * 2, sparse=True), "aten.embedding"),
    ],
)
def test_a_gradient_is_sparse_just_where_pytorchs_is(function, falls_back):
    assert_as_eager(function, leaf(8, 3), BATCHES[0], falls_back=falls_back)


@full
@pytest.mark.parametrize("count", [5, 100])
def test_a_half_precision_tables_gradient_is_sparse_too(count):
    table = torch.nn.Embedding(8, 3, sparse=True, dtype=torch.bfloat16)
    compiled(table)(torch.ones(count, dtype=torch.int64)).sum().backward()
    assert table.weight.grad.is_sparse and table.weight.grad.to_dense()[1].tolist() == [count] * 3


@full
def test_a_converted_table_with_max_norm_changes_as_pytorchs():
    theirs = torch.nn.EmbeddingBag(8, 3, max_norm=1.0)
    model = nn.from_torch(copy.deepcopy(theirs))
    rb.jit(model)(BATCHES[0].numpy(), OFFSETS.numpy())
    theirs(BATCHES[0], OFFSETS)
    assert_same_state(model, theirs)
