#!/usr/bin/env python3
"""Time the race's convnet on one rank and on two, and model the efficiency of more.

    python ranks.py [--batch 128] [--rounds 5]

Needs mpi4py and its mpiexec. Every rank has one thread. Rounds alternate between the two
launches so that noise hits both alike. docs/distributed.md explains the model.
"""

import argparse
import contextlib
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import distributed, nn, optim

MODELLED_RANKS = (8, 128)
# Assumed, not measured: bytes a second, and seconds for one message.
LINKS = {"10 Gb/s, 25 us": (1.25e9, 25e-6), "100 Gb/s, 2 us": (12.5e9, 2e-6)}
CHECKED_STEPS, TIMED_STEPS = 5, 100


def convnet() -> nn.Module:
    layers = []
    for channels in (32, 64, 128):
        layers += [nn.Conv2d(None, channels, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(None, 10)).init((1, 1, 28, 28))


def measure(batch: int, exchange: bool = True) -> dict:
    """The median time of a step. Without `exchange`, ranks do the same work but never meet."""
    rb.random.seed(0)
    model, shard = convnet(), distributed.Shard(batch)
    adam = optim.Adam(model)
    rng = np.random.default_rng(0)
    x = rng.standard_normal((batch, 1, 28, 28), np.float32)[shard.rows]
    y = rng.integers(10, size=batch)[shard.rows]

    def objective(model, x, y):
        with shard if exchange else contextlib.nullcontext():
            return shard.weighted(F.cross_entropy(model(x), y))

    @rb.jit
    def step(x, y):
        loss, grads = rb.value_and_grad(objective)(model, x, y)
        if exchange and distributed.size() > 1:
            loss, grads = distributed.all_reduce((loss, grads), "mean")
        adam.step(grads)
        return loss

    losses, times = [float(step(x, y)) for _ in range(CHECKED_STEPS)], []
    distributed.all_reduce(0)
    for _ in range(TIMED_STEPS):
        start = time.perf_counter()
        step(x, y)
        times.append(time.perf_counter() - start)
    return {
        "seconds": float(distributed.all_reduce(statistics.median(times), "max")),
        "loss": losses[-1],
        "bytes": sum(np.asarray(parameter).nbytes for parameter in model.parameters()),
    }


def work(batch: int) -> None:
    if distributed.size() == 1:
        found = {n: measure(math.ceil(batch / n)) for n in (1, *MODELLED_RANKS)}
    else:
        found = {"two": measure(batch), "apart": measure(batch, exchange=False)}
    if distributed.rank() == 0:
        print(json.dumps(found))


def launch(ranks: int, batch: int) -> dict:
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    command = [mpiexec, "-n", str(ranks), sys.executable, __file__, "--work", f"--batch={batch}"]
    return json.loads(subprocess.check_output(command, env=os.environ | {"RABBET_THREADS": "1"}))


def network_seconds(ranks: int, nbytes: int, bandwidth: float, latency: float) -> float:
    """Two meetings, the loss's divisor, a reduce-scatter and an all-gather: five rounds."""
    return 5 * math.log2(ranks) * latency + 2 * (ranks - 1) / ranks * nbytes / bandwidth


def report(batch: int, rounds: list[dict]) -> None:
    took = {key: statistics.median(each[key]["seconds"] for each in rounds) for key in rounds[0]}
    one, two, apart, nbytes = took["1"], took["two"], took["apart"], rounds[0]["1"]["bytes"]
    gap = abs(rounds[0]["two"]["loss"] - rounds[0]["1"]["loss"])
    local = max(two - apart, 0)
    print(f"Measured, batch {batch}, {nbytes:,} bytes of gradients:")
    print(f"  one rank   {one * 1e3:7.2f} ms")
    print(f"  two ranks  {two * 1e3:7.2f} ms, {one / two:.2f}x; the loss differs by {gap:.1e}")
    print(f"  apart      {apart * 1e3:7.2f} ms, {one / apart:.2f}x: two ranks that never meet")
    print(f"  exchange   {local * 1e3:7.2f} ms of that, waiting included")
    for ranks in MODELLED_RANKS:
        print(f"  1/{ranks:<3} of it {took[str(ranks)] * 1e3:5.2f} ms on one rank")
    print(f"\nModelled efficiency:\n  ranks  {'link':16} batch {batch} in all  {batch} a rank")
    for ranks in MODELLED_RANKS:
        for name, link in LINKS.items():
            more = local + network_seconds(ranks, nbytes, *link)
            fixed, grown = one / ranks / (took[str(ranks)] + more), one / (one + more)
            print(f"  {ranks:5}  {name:16} {fixed:16.0%}  {grown:10.0%}")
    if gap > 1e-3:
        sys.exit("Two ranks did not learn what one did.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--work", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.work:
        return work(given.batch)
    rounds = [launch(1, given.batch) | launch(2, given.batch) for _ in range(given.rounds)]
    report(given.batch, rounds)


if __name__ == "__main__":
    main()
