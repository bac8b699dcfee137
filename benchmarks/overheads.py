"""The fixed costs: small eager operations beside PyTorch's, a jitted call, and the import.

python benchmarks/overheads.py
"""

import itertools
import math
import statistics
import subprocess
import sys
import timeit
from typing import Any

import numpy as np
import torch

import rabbet as rb
import rabbet.nn.functional

# x and y are 8 by 8, v is a row, m is a mask, and k has an index for each row.
OPERATIONS = [
    *("x + y", "x * 2.0", "x < y", "x += y", "xp.exp(x)", "x @ y", "xp.where(m, x, y)"),
    *("x.sum()", "x.mean(0)", "x.max()", "x.argmax(1)"),
    *("x[1]", "x[:, 1]", "x[k]", "x[m]", "x[0] = v"),
    *("x.reshape(64)", "x.T", "xp.concat([x, y])", "xp.stack([x, y])", "xp.roll(x, 1, 0)"),
    *("xp.zeros((8, 8))", "xp.arange(1, 8)", "xp.asarray([1.0, 2.0])"),
    *("F.relu(x)", "F.softmax(x, -1)", "F.linear(x, y, v)", "F.cross_entropy(x, k)"),
    *("F.gelu(x)", "xp.einsum('ij,jk->ik', x, y)"),
]
# These are timed at ordinary sizes too.
HEAVY, SHAPES = ["F.softmax(x, -1)", "F.cross_entropy(x, k)"], [(64, 10), (256, 1000)]


def timer(statement: str, xp: Any, shape: tuple[int, int] = (8, 8)) -> timeit.Timer:
    data = np.linspace(-1, 1, math.prod(shape), dtype=np.float32).reshape(shape)
    labels = np.arange(shape[0]) % shape[1]
    arrays = {"first": data, "y": data, "v": data[0], "m": data > 0, "k": labels}
    names = {name: xp.asarray(array.copy()) for name, array in arrays.items()}
    names |= {"xp": xp, "F": xp.nn.functional, "f": rb.jit(lambda x: x + 1)}
    return timeit.Timer(statement, "x = first", globals=names)  # `+=` needs x to be local


def microseconds(*timers: timeit.Timer, calls: int = 100) -> list[float]:
    """The best of many short runs, taken in turn so that a busy moment slows all alike."""
    rounds = [[each.timeit(calls) / calls * 1e6 for each in timers] for _ in range(100)]
    return [min(times) for times in zip(*rounds)]


def import_seconds(name: str) -> float:
    code = f"import time; t = time.perf_counter(); import {name}; print(time.perf_counter() - t)"
    return min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(9))


def main() -> None:
    (call,) = microseconds(timer("f(x)", rb))
    print(f"{'a jitted call':30}{call:6.2f} us")
    ours, theirs = map(import_seconds, ("rabbet", "numpy"))
    print(f"{'import':30}{ours:6.3f} s, {ours / theirs:.2f}x NumPy's")
    torch.set_num_threads(1)  # its threads only slow such small operations
    ratios = {}
    for statement in OPERATIONS:
        ours, theirs = microseconds(timer(statement, rb), timer(statement, torch))
        ratios[statement] = ours / theirs
        print(f"{statement:30}{ours:6.2f} us, PyTorch {theirs:5.2f} us, {ours / theirs:5.2f}x")
    mean, worst = statistics.geometric_mean(ratios.values()), max(ratios, key=ratios.__getitem__)
    print(f"geometric mean {mean:.2f}x PyTorch's time, worst {ratios[worst]:.2f}x for {worst}")
    for statement, shape in itertools.product(HEAVY, SHAPES):
        ours, theirs = microseconds(*[timer(statement, xp, shape) for xp in (rb, torch)], calls=10)
        print(f"{statement} {shape}: {ours:.1f} us, PyTorch {theirs:.1f} us, {ours / theirs:.2f}x")


if __name__ == "__main__":
    main()
