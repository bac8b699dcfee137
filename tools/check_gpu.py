#!/usr/bin/env python3
"""Run the CUDA tests, and the race against PyTorch, and write one report. It takes eight minutes
at most, carries on past failures, and uses the checkout's Rabbet whether or not one is installed.

It needs the extra `cuda`, pytest and a CUDA build of PyTorch. pytest-xdist makes it quicker.
"""

import argparse
import contextlib
import importlib.util
import os
import re
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
TESTS = (
    "tests/backends/cuda",
    "tests/backends/gpu",
    "tests/train/test_devices.py",
    "tests/backends/test_random_programs.py",
)
TESTS_END, RACE_END = 220, 470  # seconds from the start
LAST_WORDS = 8  # seconds between Ctrl-C, on which pytest prints its failures, and the kill
ALL_SKIPPED = re.compile(r"^\d+ skipped\b", re.MULTILINE)  # pytest counts what passed first
MACHINE = """if True:
    import nvmath, platform, torch
    from rabbet import cudnn
    from rabbet.backends.cuda import compiler
    from rabbet.backends.gpu.discovery import runtime_for
    print(runtime_for("cuda").description, "| Python", platform.python_version(), end=" | ")
    print("NVRTC", compiler.version(), "| cuDNN", cudnn.version(), end=" | ")
    print("nvmath", nvmath.__version__, "| PyTorch", torch.__version__)
"""


class Outcome(NamedTuple):
    title: str
    verdict: str
    output: str


def run(title: str, arguments: list[str], deadline: float) -> Outcome:
    """Python with these arguments, which is ended, with its children, at the deadline."""
    if time.monotonic() >= deadline:
        return Outcome(title, "no time left", "")
    paths = [str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    with subprocess.Popen(
        [sys.executable, "-u", *arguments],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        process_group=0,
    ) as child:
        try:
            output, _ = child.communicate(timeout=deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            return Outcome(title, "ran out of time", end(child))
        except KeyboardInterrupt:
            end(child)
            raise
    if child.returncode:
        return Outcome(title, "failed", output)
    return Outcome(title, "all skipped" if ALL_SKIPPED.search(output) else "passed", output)


def end(child: subprocess.Popen) -> str:
    """Stop a child and its children, and give all that they wrote."""
    os.killpg(child.pid, signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        return child.communicate(timeout=LAST_WORDS)[0]
    os.killpg(child.pid, signal.SIGKILL)
    return child.communicate()[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.txt"))
    report, start = parser.parse_args().report, time.monotonic()
    workers, outcomes = max(1, min(8, (os.cpu_count() or 1) // 2)), list[Outcome]()

    def note(outcome: Outcome) -> None:
        outcomes.append(outcome)
        print(f"{time.monotonic() - start:4.0f} s  {outcome.title}: {outcome.verdict}", flush=True)
        parts = [f"== {each.title}: {each.verdict}\n{each.output}" for each in outcomes]
        report.write_text("\n".join(parts), encoding="utf-8")

    note(run("machine", ["-c", MACHINE], start + TESTS_END))
    pytest = ["-m", "pytest", "-q", "-rfEs", "--tb=short", *TESTS]
    pytest += ["--continue-on-collection-errors", "-p", "no:cacheprovider"]
    pytest += ["-n", str(workers)] if importlib.util.find_spec("xdist") else []
    names = runpy.run_path(str(ROOT / "benchmarks" / "workloads.py"))["ALL"]
    with tempfile.TemporaryDirectory() as cache:

        def race(name: str, contenders: str, end: float) -> Outcome:
            options = ["--device", "cuda", "--rounds", "1", "--seconds", "0.5", "--cache", cache]
            return run(
                name, ["benchmarks/race.py", name, *options, "--contenders", contenders], end
            )

        # torch.compile fills its cache while the tests run. What is timed later runs alone.
        with ThreadPoolExecutor(workers) as pool:
            warm = [pool.submit(race, name, "torch.compile", start + TESTS_END) for name in names]
            note(run("tests", [*pytest, "-m", "gpu and not full"], start + TESTS_END))
            note(run("exhaustive tests", [*pytest, "-m", "gpu and full"], start + TESTS_END))
        for compiled in (future.result() for future in warm):
            name, peers = compiled.title, "torch.compile,torch"
            if compiled.verdict != "passed":  # It would take the others' figures, or time, with it.
                note(compiled._replace(title=f"{name} under torch.compile"))
                peers = "torch"
            note(race(name, f"rabbet,{peers}", start + RACE_END))
    print(f"The report is {report}.")
    sys.exit(any(outcome.verdict != "passed" for outcome in outcomes))


if __name__ == "__main__":
    main()
