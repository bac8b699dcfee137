"""A training step on a large table with sparse gradients, beside PyTorch's.

    python benchmarks/embedding.py [--rows 4000000] [--width 32] [--batch 1024]

Each step looks up other rows, drawn uniformly, so they are seldom in the cache. The libraries take
the same batches in short bursts that alternate, and must end with the same table.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import rabbet as rb
from rabbet import nn, optim

RATE, BURST, ROUNDS = 0.1, 50, 15
Step = Callable[[np.ndarray, np.ndarray], float]


def loss(table: Any, ids: Any, targets: Any) -> Any:
    return ((table(ids) - targets) ** 2).mean()


def rabbet_step(name: str, first: np.ndarray) -> tuple[Any, Callable[..., rb.Array]]:
    table = nn.Embedding.from_pretrained(first, freeze=False, sparse=True)
    optimizer = getattr(optim, name)(table, RATE)

    def step(ids: np.ndarray, targets: np.ndarray) -> rb.Array:
        value, grads = rb.value_and_grad(loss)(table, ids, targets)
        optimizer.step(grads)
        return value

    return table.weight, step


def pytorch_step(name: str, first: np.ndarray) -> tuple[Any, Step]:
    table = torch.nn.Embedding.from_pretrained(torch.tensor(first), freeze=False, sparse=True)
    optimizer = getattr(torch.optim, name)(table.parameters(), RATE)

    def step(ids: np.ndarray, targets: np.ndarray) -> float:
        optimizer.zero_grad()
        value = loss(table, torch.from_numpy(ids), torch.from_numpy(targets))
        value.backward()
        optimizer.step()
        return value.item()

    return table.weight.detach(), step


def burst(step: Callable[..., Any], batches: np.ndarray, targets: np.ndarray) -> float:
    """The median milliseconds of a step."""
    time.sleep(0.05)  # so that the other library's threads have stopped spinning
    times = []
    for ids in batches:
        start = time.perf_counter()
        float(step(ids, targets))
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"rows": 4_000_000, "width": 32, "batch": 1024}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    sizes, rng = parser.parse_args(), np.random.default_rng(0)
    torch.sparse.check_sparse_tensor_invariants.disable()  # its default, which otherwise warns
    first = rng.standard_normal((sizes.rows, sizes.width), np.float32)
    targets = rng.standard_normal((sizes.batch, sizes.width), np.float32)
    for name in ("SGD", "Adagrad", "SparseAdam"):
        (ours, eager), (theirs, pytorch) = rabbet_step(name, first), pytorch_step(name, first)
        times: dict[Any, list[float]] = {"jit": [], "eager": [], "PyTorch": []}
        steps = {"jit": rb.jit(eager), "eager": eager}
        for _, mode in itertools.product(range(ROUNDS), steps):
            batches = rng.integers(0, sizes.rows, (BURST, sizes.batch))
            times[mode].append(burst(steps[mode], batches, targets))
            times["PyTorch"].append(burst(pytorch, batches, targets))
        rows = np.unique(batches)
        difference = np.abs(np.asarray(ours[rows]) - theirs.numpy()[rows])
        assert np.quantile(difference, 0.999) < 1e-4, "the tables differ"
        jit, slow, other = map(statistics.median, times.values())
        print(
            f"{name:11}PyTorch {other:6.3f} ms; compiled {jit:6.3f} ms, {other / jit:5.2f}x as "
            f"fast; eager {slow:6.3f} ms, {other / slow:5.2f}x"
        )
        del ours, eager, theirs, pytorch, steps


if __name__ == "__main__":
    main()
