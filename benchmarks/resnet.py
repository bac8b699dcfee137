"""A training step of ResNet-18, with batch norm and SGD with momentum, against PyTorch.

    python benchmarks/resnet.py [--batch 16] [--side 224] [--steps 8]

Each contender runs in a process of its own, from the same weights, with an empty cache.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import optim
from rabbet.train import resnet

CONTENDERS = ("rabbet", "torch", "torch-channels-last")
SGD: dict[str, Any] = {"lr": 1e-3, "momentum": 0.9}


def prepare(contender: str, batch: int, side: int) -> Callable[[], Any]:
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((batch, 3, side, side), np.float32), rng.integers(1000, size=batch)
    rb.random.seed(0)
    model = resnet.network()
    if contender != "rabbet":
        return prepare_torch(model.state_dict(), x, y, contender.endswith("last"))
    sgd = optim.SGD(model, **SGD)

    @rb.jit
    def step(x: Any, y: Any) -> Any:
        loss, grads = rb.value_and_grad(lambda m: F.cross_entropy(m(x), y))(model)
        sgd.step(grads)
        return loss

    return lambda: step(x, y)


def prepare_torch(weights: Any, x: Any, y: Any, channels_last: bool) -> Callable[[], Any]:
    torch = __import__("torch")
    layout = torch.channels_last if channels_last else torch.contiguous_format
    block = type("Block", (torch.nn.Sequential,), {"forward": resnet.Block.forward})
    model = resnet.network(nn=torch.nn, block=block).to(memory_format=layout)
    model.load_state_dict({name: torch.tensor(np.array(w)) for name, w in weights.items()})
    x, y = torch.tensor(x).to(memory_format=layout), torch.tensor(y)
    sgd = torch.optim.SGD(model.parameters(), **SGD)

    def step() -> Any:
        sgd.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        sgd.step()
        return loss.detach()

    return step


def measure(step: Callable[[], Any], steps: int) -> dict[str, Any]:
    times, losses = [], []
    for _ in range(steps + 1):
        start = time.perf_counter()
        losses.append(float(step()))
        times.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"first": times[0], "step": statistics.median(times[1:]), "peak": peak, "losses": losses}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in (("batch", 16), ("side", 224), ("steps", 8)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--child", choices=CONTENDERS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(measure(prepare(args.child, args.batch, args.side), args.steps)))
        return
    found = []
    for contender in CONTENDERS:
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, __file__, *sys.argv[1:], "--child", contender]
            output = subprocess.check_output(command, env=os.environ | {"RABBET_CACHE_DIR": cache})
        found.append(row := json.loads(output))
        times = f"{row['step'] * 1e3:8.1f} ms a step, first call {row['first']:.1f} s"
        print(f"{contender:20} {times}, peak {row['peak']:.0f} MB")
    ours, *peers = found
    if not np.allclose(ours["losses"][:3], peers[0]["losses"][:3], rtol=2e-3):
        sys.exit(f"The losses differ: {ours['losses']}, {peers[0]['losses']}")
    print(f"{min(peer['step'] for peer in peers) / ours['step']:.2f}x the faster PyTorch")


if __name__ == "__main__":
    main()
