"""The fixed costs: small eager operations beside PyTorch's, a jitted call, and the import.

python benchmarks/overheads.py
"""

import subprocess
import sys
import timeit
from typing import Any

import numpy as np
import torch

import rabbet as rb

OPERATIONS = ["x + y", "x * 2.0", "xp.exp(x)", "x @ y", "x.sum()", "x[1]", "x.reshape(64)"]


def microseconds(statement: str, **names: Any) -> float:
    return min(timeit.repeat(statement, globals=names, number=2000, repeat=15)) / 2000 * 1e6


def import_seconds(name: str) -> float:
    code = f"import time; t = time.perf_counter(); import {name}; print(time.perf_counter() - t)"
    return min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(9))


def main() -> None:
    data = np.ones((8, 8), np.float32)
    for statement in OPERATIONS:
        ours, theirs = (
            microseconds(statement, xp=xp, x=xp.asarray(data), y=xp.asarray(data))
            for xp in (rb, torch)
        )
        print(f"{statement:14} {ours:5.2f} us, PyTorch {theirs:5.2f} us")
    call = microseconds("f(x)", f=rb.jit(lambda x: x + 1), x=rb.asarray(data))
    print(f"a jitted call  {call:5.2f} us")
    ours, theirs = map(import_seconds, ("rabbet", "numpy"))
    print(f"import         {ours:.3f} s, {ours / theirs:.2f}x NumPy's")


if __name__ == "__main__":
    main()
