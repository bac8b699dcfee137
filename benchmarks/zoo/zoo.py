#!/usr/bin/env python3
"""Race Rabbet on other people's models, and check that its results are PyTorch's.

    python zoo.py train                     one AdamW step of every model
    python zoo.py infer bert vit            one row, from an ONNX file
    python zoo.py train gpt2 --contenders rabbet,torch --bfloat16

Needs torch and transformers, and for `infer` onnx, onnxscript, onnxruntime and openvino. Each
contender runs in a process of its own with an empty compile cache. A time is the median of the
better of two rounds. Training is timed with the models' own dropout, and checked without it.
"""

import argparse
import importlib
import os
import pickle
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import runners

OURS = ("rabbet", "backend")
CHECKED_STEPS = 3


def measure(args: argparse.Namespace) -> dict:
    """In the child: one contender's figures, or with no time given, its results."""
    if args.task == "infer" and args.child not in ("export", "torch"):
        run = runners.INFER[args.child](args.folder, args.bfloat16)
    else:
        from models import build

        entry = importlib.import_module(args.zoo).ALL[args.models[0]]
        model, inputs = build(entry, args.task == "train", dropout=args.seconds > 0)
        if args.child == "export":
            return runners.export(model, inputs, args.folder)
        if args.task == "train":
            run, moments = runners.TRAIN[args.child](model, inputs, args.bfloat16)
        else:
            run = runners.torch_forward(model, inputs, args.bfloat16)
        del model
    start = time.perf_counter()
    results = {"output": run()}
    first = time.perf_counter() - start
    if not args.seconds:
        if args.task == "train":
            results["gradient"] = np.concatenate([m.ravel() for _, m in sorted(moments().items())])
            results["output"] = [results["output"], *(run() for _ in range(CHECKED_STEPS - 1))]
        return results
    run()
    times, end = [], time.perf_counter() + args.seconds
    while len(times) < 5 or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    # Unlike getrusage's figure, this one does not start from the parent's.
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    return {"time": statistics.median(times), "first": first, "peak_mb": peak}


def apart(args: argparse.Namespace, model: str, name: str, folder: str, seconds: float) -> dict:
    command = [sys.executable, __file__, args.task, model, "--child", name, "--zoo", args.zoo]
    command += ["--folder", folder, "--seconds", str(seconds)]
    command += ["--bfloat16"] * (args.bfloat16 and (seconds > 0 or name in OURS))
    cache = f"{folder}/{name}-{seconds}"
    env = os.environ | {"RABBET_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{name} failed: {done.stderr[-1500:]}")
    return pickle.loads(Path(folder, "result").read_bytes())


def check(name: str, ours: dict, theirs: dict, bfloat16: bool) -> None:
    """Distances are relative to the norm. ReLUs that flip on a rounding widen the gradient's."""
    bounds = {"output": 0.1, "gradient": 0.3} if bfloat16 else {"output": 5e-3, "gradient": 5e-2}
    for key, want in theirs.items():
        distance = np.linalg.norm(np.subtract(ours[key], want)) / np.linalg.norm(want)
        if not distance <= bounds[key]:
            raise RuntimeError(f"{name}'s {key} is {distance:.2g} away from PyTorch's")


def race(args: argparse.Namespace, model: str, names: list[str]) -> dict[str, dict]:
    with tempfile.TemporaryDirectory() as folder:
        if args.task == "infer":
            apart(args, model, "export", folder, 0)
        if ours := [name for name in names if name in OURS]:
            want = apart(args, model, "torch", folder, 0)
            for name in ours:
                check(name, apart(args, model, name, folder, 0), want, args.bfloat16)
        rounds = range(args.rounds)
        runs = [{n: apart(args, model, n, folder, args.seconds) for n in names} for _ in rounds]
    return {n: runs[0][n] | {"time": min(run[n]["time"] for run in runs)} for n in names}


def speedups(results: dict[str, dict]) -> dict[str, float]:
    """The fastest peer's time over each of ours."""
    peers = [r["time"] for name, r in results.items() if name not in OURS]
    return {name: min(peers) / r["time"] for name, r in results.items() if name in OURS and peers}


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("task", choices=["train", "infer"])
    parser.add_argument("models", nargs="*")
    parser.add_argument("--contenders", help="with commas; by default all")
    parser.add_argument("--bfloat16", action="store_true", help="every contender's mixed precision")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=2.0)
    parser.add_argument("--zoo", default="models", help="the module whose ALL lists the models")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    return parser


def run_all(args: argparse.Namespace) -> dict[str, dict[str, dict] | None]:
    """Race and print each model. One that fails has None."""
    everyone = runners.TRAIN if args.task == "train" else [*runners.INFER, "torch"]
    names, table = args.contenders.split(",") if args.contenders else list(everyone), {}
    for model in args.models or importlib.import_module(args.zoo).ALL:
        print(model, flush=True)
        try:
            table[model] = results = race(args, model, names)
        except RuntimeError as error:
            table[model] = None
            print(f"  {error}", flush=True)
            continue
        ratios = speedups(results)
        for name, r in results.items():
            line = f"  {name:14}{r['time'] * 1e3:9.2f} ms  first {r['first']:6.2f} s"
            lead = f"  {ratios[name]:.2f}x the fastest peer" if name in ratios else ""
            print(f"{line}  peak {r['peak_mb']:5.0f} MB{lead}", flush=True)
    return table


def main() -> None:
    args = arguments().parse_args()
    if args.child:
        Path(args.folder, "result").write_bytes(pickle.dumps(measure(args)))
        return
    table = run_all(args)
    ratios = [speedups(results) for results in table.values() if results]
    for name in ratios[0] if ratios else ():
        own = [ratio[name] for ratio in ratios]
        print(
            f"{name}: geometric mean {statistics.geometric_mean(own):.2f}x, lowest {min(own):.2f}x"
        )
    sys.exit(None in table.values())


if __name__ == "__main__":
    main()
