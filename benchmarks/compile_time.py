"""The first call of a jitted AdamW step from an empty cache, by phase, as a model gets deeper.

python benchmarks/compile_time.py [model:layers ...]

Each row is the best of three fresh processes, in seconds of processor time on one thread.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import nn, optim
from rabbet.backends.cpu import compiler
from rabbet.backends.cpu.runtime import native
from rabbet.jit import staging
from rabbet.primitives.tape import Tape

ROWS = [
    *(f"{model}:{layers}" for model in ("transformer", "conv") for layers in (2, 20, 5, 50)),
    *("mlp:50", "mlp:500"),  # with 100 and 1,000 parameter arrays
]
PHASES = {
    "trace": (staging._Tracer, "run"),
    "gradient": (Tape, "backward"),
    "passes": (compiler, "optimize"),
    "plan": (compiler, "plan"),
    "loop IR": (compiler, "Emitter"),
    "text": (compiler.Compiler, "_text"),
    "LLVM": (native, "assemble"),
}
REPEATS = 3


class Residual(nn.Sequential):
    def forward(self, x: rb.Array) -> rb.Array:
        return F.relu(x + super().forward(x))


def conv_block() -> nn.Module:
    def half() -> list[nn.Module]:
        return [nn.Conv2d(32, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32)]

    return Residual(*half(), nn.ReLU(), *half())


MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "transformer": (lambda: nn.TransformerEncoderLayer(64, 4, 256, batch_first=True), (4, 32, 64)),
    "conv": (conv_block, (4, 32, 16, 16)),
    "mlp": (lambda: nn.Sequential(nn.Linear(32, 32), nn.Tanh()), (16, 32)),
}


def first_call(name: str, layers: int) -> Callable[[], object]:
    layer, shape = MODELS[name]
    model, x = nn.Sequential(*[layer() for _ in range(layers)]), rb.ones(shape, dtype=rb.float32)
    optimizer = optim.AdamW(model.parameters())

    @rb.jit
    def step(x: rb.Array) -> rb.Array:
        loss, gradients = rb.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
        optimizer.step(gradients)
        return loss

    return lambda: step(x)


def by_phase(call: Callable[[], object]) -> dict[str, float]:
    """A phase's time leaves out that of the phases within it."""
    spent: Counter[str] = Counter()

    def timed(phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            start = time.process_time() - spent.total()
            result = function(*args, **kwargs)
            spent[phase] += time.process_time() - spent.total() - start
            return result

        return run

    for phase, (owner, name) in PHASES.items():
        setattr(owner, name, timed(phase, getattr(owner, name)))
    warnings.filterwarnings("ignore", ".* changes spent")  # which is meant to happen only once
    timed("other", call)()
    return {phase: spent[phase] for phase in (*PHASES, "other")} | {"total": spent.total()}


def measured(row: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        settings = {"RABBET_CACHE_DIR": cache, "RABBET_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        command = [sys.executable, __file__, "--here", row]
        return json.loads(subprocess.check_output(command, env=os.environ | settings))


def main(rows: list[str]) -> None:
    print(" | ".join(["model:layers".ljust(15), *(f"{x:>8}" for x in (*PHASES, "other", "total"))]))
    for row in rows:
        best = min((measured(row) for _ in range(REPEATS)), key=lambda phases: phases["total"])
        print(" | ".join([row.ljust(15), *(f"{x:8.2f}" for x in best.values())]), flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        model, layers = sys.argv[2].split(":")
        print(json.dumps(by_phase(first_call(model, int(layers)))))
    else:
        main(sys.argv[1:] or ROWS)
