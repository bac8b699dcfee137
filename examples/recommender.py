"""A recommender learns the tastes of a million users by matrix factorisation.

    python examples/recommender.py

The ratings are made up from hidden tastes, so the best possible error is known: that of their
noise. The tables have sparse gradients, and a step costs only the rows of its batch.
"""

import argparse
import time

import numpy as np

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import nn, optim

TASTES, NOISE = 4, 0.3


class Recommender(nn.Module):
    def __init__(self, users, items, width=8):
        super().__init__()
        self.users = nn.Embedding(users, width, sparse=True)
        self.items = nn.Embedding(items, width, sparse=True)
        self.mean = nn.Parameter([3.0])
        for table in (self.users, self.items):
            nn.init.normal_(table.weight, std=0.05)

    def forward(self, user, item):
        return self.mean + (self.users(user) * self.items(item)).sum(axis=-1)


class World:
    """Users and items with hidden tastes, whose agreement is a rating."""

    def __init__(self, users, items):
        self.rng = np.random.default_rng(0)
        self.users = self.rng.standard_normal((users, TASTES), np.float32)
        self.items = self.rng.standard_normal((items, TASTES), np.float32) / TASTES**0.5

    def ratings(self, count):
        user, item = (self.rng.integers(len(x), size=count) for x in (self.users, self.items))
        liking = np.einsum("nt,nt->n", self.users.take(user, 0), self.items.take(item, 0))
        return user, item, 3.5 + liking + NOISE * self.rng.standard_normal(count, np.float32)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--users", type=int, default=1_000_000)
    parser.add_argument("--items", type=int, default=2_000)
    parser.add_argument("--ratings", type=int, default=40, help="for each user, on average")
    parser.add_argument("--batch", type=int, default=4096)
    options = parser.parse_args(argv)

    rb.random.seed(0)
    world, model = World(options.users, options.items), Recommender(options.users, options.items)
    # Adagrad gives a user who is seldom seen larger steps than an item that is seen all the time.
    adagrad = optim.Adagrad(model, lr=0.3, initial_accumulator_value=0.1)
    test = world.ratings(100_000)

    @rb.jit
    def step(user, item, rating):
        adagrad.step(rb.grad(lambda m: F.mse_loss(m(user, item), rating, reduction="sum"))(model))

    print(f"Guessing the mean is off by {test[2].std():.3f}, and the noise is {NOISE}.")
    start, steps = time.perf_counter(), options.users * options.ratings // options.batch
    for tenth in range(1, 11):
        for _ in range(steps // 10):
            step(*world.ratings(options.batch))
        error = float(nn.metrics.rmse(model(*test[:2]), test[2]))
        print(f"{tenth * 10:3}%  {time.perf_counter() - start:5.1f} s  test error {error:.3f}")
    return error


if __name__ == "__main__":
    main()
