import numpy as np
import pytest
from support.modes import sample
from support.ranks import on_ranks

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import distributed, nn, optim

# With three ranks these give uneven shards, and then a rank with no rows.
BATCHES = [(sample((n, 1, 4, 4), np.float32, n), sample(n, np.uint8, n)) for n in (7, 2, 7)]


class Sequence(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 4, 2, batch_first=True, dropout=0.3)
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, 0.3, batch_first=True)

    def forward(self, x):
        return self.layer(self.gru(x[:, 0])[0])


def trained(mode, *layers):
    rb.random.seed(distributed.rank())
    model = nn.Sequential(*[make() for make in layers], nn.Flatten(), nn.Linear(None, 5))
    distributed.share_batch_norm(distributed.synchronize(model.init((1, 1, 4, 4))))
    sgd = distributed.DistributedOptimizer(optim.SGD(model, 1.0, momentum=0.5))
    sgd.lr = 0.2
    schedule = optim.lr_scheduler.ExponentialLR(sgd, 0.5)

    @mode
    def step(x, y):
        with distributed.Shard(len(x)) as shard:
            x, y = x[shard.rows], y[shard.rows]
            objective = rb.value_and_grad(lambda m: shard.weighted(F.cross_entropy(m(x), y)))
            loss, grads = objective(model)
        sgd.step(grads, max_norm=1.0)
        schedule.step()
        return distributed.all_reduce(loss, "mean")

    return [step(*batch) for batch in BATCHES], model.state_dict(), sgd.optimizer.lr


def scaled():
    weight = nn.Parameter([1.0 + distributed.rank()])
    sgd, scaler = distributed.DistributedOptimizer(optim.SGD([weight], 1)), optim.GradScaler(4)
    gather, last = (
        optim.Accumulator(sgd, 2, 10, scaler),
        distributed.rank() == distributed.size() - 1,
    )
    sgd.step([np.float32([5])], where=not last)
    scaler.step(sgd, [np.float32([5])], where=not last)
    for grad, rows in [(np.inf, 1), (1, 1), (8, last * distributed.size()), (24, 1)]:
        gather.step([np.float32([grad * distributed.size() if last else 0])], rows)
    return weight, scaler.get_scale()


def label_losses():
    """Eager calls, often enough that they would take the fast path."""
    x, weight, found = rb.asarray(sample((4, 3), np.float32)), rb.asarray([1.0, 9.0, 0.1]), []
    for labels in [[0, 1, 2, -100], [-100, -100, 1, 2], [2, 0, 1, 1]] * 4:
        with distributed.Shard(4) as shard:
            own = x[shard.rows], rb.asarray(labels)[shard.rows]
            by_row = rb.vmap(lambda row: F.cross_entropy(row[None], rb.asarray([1]), weight))
            losses = F.cross_entropy(*own), F.nll_loss(*own, weight), by_row(own[0]).mean()
        found.append(distributed.all_reduce(list(map(shard.weighted, losses)), "mean"))
    return found


def sparse_table():
    """In the second batch row 0 is looked up with a gradient of zeros, and row 5 is not."""
    table = nn.Embedding.from_pretrained(sample((6, 2), np.float32), False, sparse=True)
    adam = distributed.DistributedOptimizer(optim.SparseAdam(table, 0.1))
    for ids, shares in ([0, 1, 1, 5], [1, 2, 3, 4]), ([2, 0], [1, 0]):
        with distributed.Shard(len(ids)) as shard:
            own = np.array(ids)[shard.rows], np.float32(shares)[shard.rows, None]
            loss = rb.grad(lambda m, i, x, s=shard: s.weighted((m(i) ** 2 * x).mean()))
            adam.step(loss(table, *own), max_norm=1.0)
    return table.weight


def work():
    image = (lambda: nn.Conv2d(1, 3, 3), lambda: nn.BatchNorm2d(3), nn.ReLU, nn.Dropout)
    return {
        "compiled": trained(rb.jit, *image, lambda: nn.MaxPool2d(2)),
        "eager": trained(lambda step: step, nn.Dropout2d, lambda: nn.BatchNorm2d(1), Sequence),
        "scaled": scaled(),
        "sparse": sparse_table(),
        "label losses": label_losses(),
    }


@pytest.fixture(scope="module", params=[3, pytest.param(2, marks=pytest.mark.full)])
def results(request):
    return work(), on_ranks(request.param, work)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in rb.tree.leaves(tree)])


@pytest.mark.parametrize("name", ["compiled", "eager"])
def test_ranks_learn_what_one_does_with_dropout_and_batch_norm_and_keep_equal_bits(results, name):
    alone, (first, *others) = results
    np.testing.assert_allclose(flat(first[name]), flat(alone[name]), atol=2e-5)
    assert first[name][2] == pytest.approx(0.025)
    assert all(np.array_equal(flat(other[name]), flat(first[name])) for other in others)


def test_the_rows_that_any_rank_looked_up_are_stepped_and_no_others(results):
    for result in results[1]:
        np.testing.assert_allclose(result["sparse"], results[0]["sparse"], atol=1e-6)


def test_class_weights_and_ignored_labels_count_as_in_the_whole_batch(results):
    alone, (first, *_) = results
    np.testing.assert_allclose(flat(first["label losses"]), flat(alone["label losses"]), 1e-5)


def test_a_step_that_one_rank_skips_is_skipped_by_all_and_they_keep_one_scale(results):
    for result in results[1]:
        assert flat(result["scaled"]).tolist() == [1 - 8, 2]
