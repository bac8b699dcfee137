"""The race's tables and chart for docs/performance.md, with each workload's share of the limit.

    python benchmarks/report.py steps [--chart docs/race.svg]
    python benchmarks/report.py starts

The limit is the rate at which the threads run the register tile on operands in the first-level
cache. A workload's operations are those that `rb.profile` counts.
"""

import argparse
import ctypes
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import contenders
import numpy as np
import race
import workloads


def peak_gflops() -> float:
    from rabbet.backends.cpu.gemm.microkernel import Matrix, MicroKernel, best_tile
    from rabbet.backends.cpu.runtime import native
    from rabbet.backends.cpu.target import selected_target, thread_count
    from rabbet.base.memory import allocate
    from rabbet.kernels.builder import Builder

    target, threads, dtype = selected_target(), thread_count(), np.dtype(np.float32)
    tile, lanes, steps = best_tile(target, 600, 12), target.lanes(dtype), 5_000_000
    k, columns = Builder("limit"), tile.vectors * lanes
    k.target = target
    a, b, c = (k.parameter(None) for _ in range(3))
    # Strides of 0 that are passed at run time, so that every step loads its operands again.
    still = k.name(k.parameter(np.dtype(np.int64)))
    operands = Matrix(a, 1, still), Matrix.of_vectors(b, lanes, by_step=still)
    MicroKernel(dtype, tile, *operands, Matrix.of_vectors(c, lanes, columns), steps).call(k)
    text = native.new_module(target).text({"limit": k.function})
    library = native.load(native.assemble(text, target), "limit")
    run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(library["limit"])

    def rate(_: int) -> float:
        arrays = [allocate((1024,), dtype) for _ in range(3)]
        for x in arrays:
            x[:] = np.linspace(-1, 1, x.size)
        start = time.perf_counter()
        run(*(x.ctypes.data for x in arrays), 0)
        return 2e-9 * tile.rows * columns * steps / (time.perf_counter() - start)

    with ThreadPoolExecutor(threads) as pool:
        return max(sum(pool.map(rate, range(threads))) for _ in range(20))


def operations(name: str) -> int:
    import rabbet as rb

    counts, contender = [], contenders.Rabbet()

    def counting(function: Any, **_: Any) -> Any:
        def step(state: Any, batch: Any) -> Any:
            counts.extend(kernel.flops for kernel in rb.profile(function, state, batch))
            return state, 0

        return step

    contender.jit = counting
    contender.trainer(workloads.ALL[name]())[0]()
    return sum(counts)


def warm_first_call(name: str) -> float:
    with tempfile.TemporaryDirectory() as cache:
        runs = [race.measure_apart(name, "rabbet", 0, "cpu", cache) for _ in range(4)]
    return statistics.median(run["first"] for run in runs[1:])


def draw(ratios: dict[str, float], path: str) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams["svg.fonttype"] = "none"
    axes = (figure := Figure((6.4, 3.2), layout="constrained")).subplots()
    axes.bar_label(axes.barh(list(ratios), list(ratios.values())), fmt="%.1f×", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Speed of a training step, as a multiple of the fastest peer's")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None, "Format": None, "Type": None})


def steps(chart: str | None) -> None:
    names = list(contenders.ALL)
    results = {name: race.race(name, names, 2, 1.5) for name in workloads.ALL}
    ratios, peak = {name: race.speedup(result) for name, result in results.items()}, peak_gflops()
    mean = statistics.geometric_mean(ratios.values())
    print(f"Limit: {peak:.0f} GFLOP/s. Geometric mean: {mean:.2f}×")
    for name, result in results.items():
        ours, *peers = runs = [result[contender] for contender in names]
        cells = [*(f"{run['step'] * 1e3:.3g}" for run in runs), f"{ratios[name]:.2f}×"]
        cells.append(f"{operations(name) / ours['step'] / 1e9 / peak:.0%}")
        cells.append(f"{ours['peak_mb']:.0f} / {min(peer['peak_mb'] for peer in peers):.0f}")
        print(f"| `{name}` | {' | '.join(cells)} |")
    if chart:
        draw(ratios, chart)


def starts() -> None:
    for name in workloads.ALL:
        result = race.race(name, ["rabbet", "jax"], 1, 0)
        seconds = result["rabbet"]["first"], warm_first_call(name), result["jax"]["first"]
        print(f"| `{name}` | {' | '.join(f'{x:.2f}' for x in seconds)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", choices=["steps", "starts"])
    parser.add_argument("--chart")
    arguments = parser.parse_args()
    if arguments.table == "steps":
        steps(arguments.chart)
    else:
        starts()


if __name__ == "__main__":
    main()
