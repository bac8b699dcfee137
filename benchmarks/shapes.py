"""No cliffs: compiled products and convolutions of many shapes, against NumPy and PyTorch.

    python benchmarks/shapes.py [matmul] [conv] [linear]

Each library is timed in a process of its own, so that no other's idle threads spin beside it.
A figure is the better peer's best time over Rabbet's.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

# (batch, m, k, n, which operands are transposed, dtype)
PRODUCTS = [
    *[(1, n, n, n, "nn", "float32") for n in (16, 64, 127, 256, 509, 1024, 2048)],
    *[(1, 509, 509, 509, turned, "float32") for turned in ("tn", "nt", "tt")],
    *[(1, n, n, n, "nn", "float64") for n in (127, 1024)],
    *[(1, m, 2048, 2048, turned, "float32") for m in (1, 2, 8, 32) for turned in ("nn", "nt")],
    *[(1, 2048, 2048, n, turned, "float32") for n in (1, 3, 16) for turned in ("nn", "tn")],
    *[(1, 2048, k, 2048, "nn", "float32") for k in (1, 8, 64)],
    *[(1, n, 65536, n, turned, "float32") for n in (4, 64) for turned in ("nt", "tn")],
    (1, 100_000, 16, 16, "nn", "float32"),
    (1, 16, 16, 100_000, "nn", "float32"),
    (4096, 4, 4, 4, "nn", "float32"),
    (1024, 13, 17, 19, "nn", "float32"),
    (64, 128, 64, 128, "nt", "float32"),
    (64, 1, 512, 512, "nn", "float32"),
    (8, 300, 301, 302, "tn", "float64"),
]
# (batch, channels in, channels out, side, kernel, stride, groups, dtype)
CONVOLUTIONS = [
    (32, 3, 64, 112, 7, 2, 1, "float32"),
    (32, 1, 32, 28, 5, 1, 1, "float32"),
    (32, 64, 64, 56, 3, 1, 1, "float32"),
    (32, 64, 128, 56, 3, 2, 1, "float32"),
    (32, 512, 512, 7, 3, 1, 1, "float32"),
    (32, 256, 64, 28, 1, 1, 1, "float32"),
    (32, 96, 96, 28, 3, 1, 96, "float32"),
    (16, 128, 128, 28, 3, 1, 8, "float32"),
    (7, 13, 37, 31, 3, 1, 1, "float32"),
    (16, 64, 3, 64, 3, 1, 1, "float32"),
    (1, 64, 64, 56, 3, 1, 1, "float32"),
    (1, 256, 256, 14, 3, 1, 1, "float32"),
    (8, 32, 32, 32, 3, 1, 1, "float64"),
]
# What comes before a Linear(8192, 128): its operands' shapes for a batch of m, and the work.
LAYOUTS: dict[str, tuple[Callable[[int], Any], Callable[..., Any]]] = {
    "dense": (lambda m: [(m, 8192)], lambda f, x: x),
    "transposed": (lambda m: [(8192, m)], lambda f, x: x.mT),
    "strided": (lambda m: [(m, 16384)], lambda f, x: x[:, ::2]),
    "conv, flatten": (
        lambda m: [(m, 3, 16, 16), (32, 3, 3, 3)],
        lambda f, x, w: f.conv2d(x, w, None, 1, 1).reshape(-1, 8192),
    ),
    "conv, pool, flatten": (
        lambda m: [(m, 3, 32, 32), (32, 3, 3, 3)],
        lambda f, x, w: f.max_pool2d(f.conv2d(x, w, None, 1, 1), 2).reshape(-1, 8192),
    ),
}
LINEARS = [(layout, batch) for layout in LAYOUTS for batch in range(1, 9)]
CASES: dict[str, list[Any]] = {"matmul": PRODUCTS, "conv": CONVOLUTIONS, "linear": LINEARS}
PEERS = {"matmul": ("numpy", "torch"), "conv": ("torch",), "linear": ("torch",)}


def prepare(kind: str, library: str, case: Any) -> Callable[[], Any]:
    xp = __import__(library)
    if kind == "matmul":
        batch, m, k, n, turned, dtype = case
        sides = [side[:: -1 if t == "t" else 1] for side, t in zip([(m, k), (k, n)], turned)]
        shapes = [(batch, *side) if batch > 1 else side for side in sides]

        def function(a: Any, b: Any) -> Any:
            return (a.mT if turned[0] == "t" else a) @ (b.mT if turned[1] == "t" else b)
    elif kind == "linear":
        (operands, before), batch = LAYOUTS[case[0]], case[1]
        shapes, dtype = [(128, 8192), *operands(batch)], "float32"

        def function(a: Any, *b: Any) -> Any:  # type: ignore[misc]
            return xp.nn.functional.linear(before(xp.nn.functional, *b), a)
    else:
        batch, inputs, outputs, side, size, stride, groups, dtype = case
        shapes = [(batch, inputs, side, side), (outputs, inputs // groups, size, size)]

        def function(a: Any, b: Any) -> Any:
            return xp.nn.functional.conv2d(a, b, None, stride, size // 2, 1, groups)

    arrays = [xp.asarray(np.random.default_rng(0).random(shape, dtype)) for shape in shapes]
    run = xp.jit(function) if library == "rabbet" else function
    return lambda: run(*arrays)


def best_time(run: Callable[[], Any]) -> float:
    run()
    times: list[float] = []
    while len(times) < 5 or sum(times) < 0.15:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def times_of(kind: str, library: str) -> list[float]:
    """From the running script, in a process of its own."""
    command = [sys.executable, sys.argv[0], "--child", kind, library]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def compare(kind: str, cases: list[Any], libraries: tuple[str, ...]) -> None:
    ours, *peers = (times_of(kind, library) for library in ("rabbet", *libraries))
    ratios = np.min(peers, axis=0) / ours
    for case, seconds, ratio in zip(cases, ours, ratios):
        print(f"{kind} {case!s:52} {seconds * 1e6:10.1f} us {ratio:6.2f}x")
    mean = np.exp(np.log(ratios).mean())
    print(f"{kind}: geometric mean {mean:.2f}x, lowest {ratios.min():.2f}x")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        kind, library = sys.argv[2:]
        print(json.dumps([best_time(prepare(kind, library, case)) for case in CASES[kind]]))
    else:
        for kind in sys.argv[1:] or CASES:
            compare(kind, CASES[kind], PEERS[kind])
