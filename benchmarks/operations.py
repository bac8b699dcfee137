"""Selection and linear algebra, compiled, against PyTorch.

    python benchmarks/operations.py [top_k] [gaussian_process]

Each library is timed in a process of its own, so that no other's idle threads spin beside it.
A figure is PyTorch's median time over Rabbet's, and the two must have given the same results.
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

# (rows, length, k, the order of each row)
SELECTIONS = [
    (64, 50_000, 50, "random"),
    *[(64, 50_000, k, "random") for k in (1, 1000, 25_000)],
    (64, 50_000, 50, "rising"),
    (1, 150_000, 40, "random"),
    (1, 4_000_000, 100, "random"),
    (2000, 2000, 10, "random"),
    *[(8192, length, k, "random") for length, k in ((8, 2), (128, 8))],
]
# (points, dtype)
PROCESSES = [(800, "float64"), (800, "float32"), (200, "float64"), (2000, "float64")]
CASES: dict[str, list[Any]] = {"top_k": SELECTIONS, "gaussian_process": PROCESSES}
ROUNDS = 2


def selection(xp: Any, rows: int, length: int, k: int, order: str) -> Callable[[], Any]:
    data = np.random.default_rng(0).standard_normal((rows, length), "float32")
    x = xp.asarray(np.sort(data) if order == "rising" else data)
    run = xp.jit(xp.top_k) if xp.__name__ == "rabbet" else xp.topk
    return lambda: run(x, k)[0]


def gaussian_process(xp: Any, points: int, dtype: str) -> Callable[[], Any]:
    """The gradient of the marginal likelihood, for four length scales, a variance and a noise."""
    rng, ours = np.random.default_rng(0), xp.__name__ == "rabbet"
    inputs = rng.standard_normal((points, 4), dtype)
    targets = np.sin(inputs.sum(1, keepdims=True)) + 0.1 * rng.standard_normal((points, 1), dtype)
    x, y, logs = map(xp.asarray, (inputs, targets, np.array([0, 0, 0, 0, 0, -2], dtype)))

    def loss(logs: Any) -> Any:
        z = x / xp.exp(logs[:4])
        squares = (z * z).sum(1)
        distances = squares[:, None] + squares - 2 * z @ z.T
        noise = xp.exp(logs[5]) * xp.eye(points, dtype=x.dtype)
        factor = xp.linalg.cholesky(xp.exp(logs[4] - distances / 2) + noise)
        whitened = xp.linalg.solve_triangular(factor, y, upper=False)
        return (whitened * whitened).sum() / 2 + xp.log(factor.diagonal()).sum()

    if ours:
        run = xp.jit(xp.grad(loss))
        return lambda: run(logs)
    logs.requires_grad_()
    return lambda: xp.autograd.grad(loss(logs), logs)[0]


def measure(run: Callable[[], Any]) -> tuple[float, list[float]]:
    """The median time, since threads that get in each other's way spare some calls; and results."""
    result = np.asarray(run()).ravel()
    times: list[float] = []
    while len(times) < 5 or sum(times) < 0.5:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times), result[:: 1 + result.size // 100].tolist()


def measure_apart(kind: str, library: str) -> list[Any]:
    command = [sys.executable, __file__, "--child", kind, library]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main(kinds: list[str]) -> None:
    for kind in kinds:
        runs = [measure_apart(kind, name) for _ in range(ROUNDS) for name in ("rabbet", "torch")]
        for case, *found in zip(CASES[kind], *runs):
            (ours, result), (theirs, expected) = min(found[::2]), min(found[1::2])
            np.testing.assert_allclose(result, expected, rtol=2e-3, err_msg=f"{kind} {case}")
            times = f"{ours * 1e3:8.3f} ms, PyTorch {theirs * 1e3:8.3f} ms"
            print(f"{kind} {case!s:32} {times} {theirs / ours:6.2f}x")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        kind, library = sys.argv[2:]
        prepare = {"top_k": selection, "gaussian_process": gaussian_process}[kind]
        print(json.dumps([measure(prepare(__import__(library), *case)) for case in CASES[kind]]))
    else:
        main(sys.argv[1:] or list(CASES))
