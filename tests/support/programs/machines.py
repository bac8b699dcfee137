"""Compiling small programs as if they were large, and for each width of vector."""

import contextlib
import random

import pytest
from support import dots

import rabbet as rb
from rabbet.backends.cpu.attention import blocks as attention_blocks
from rabbet.backends.cpu.codegen import emitter, loops, totals
from rabbet.backends.cpu.convolution import depthwise, drivers, planning
from rabbet.backends.cpu.gemm import blocking, matmul
from rabbet.backends.cpu.target import TARGETS, host_targets
from rabbet.base import machine as constants
from rabbet.base.settings import PASSES
from rabbet.jit import prepacking
from rabbet.passes import layouts, lookups
from rabbet.passes.loops import pairing, products
from rabbet.passes.simplify import rules as simplify
from rabbet.primitives.control import histories
from rabbet.schedule import blocks, fusion, materialization

# Thresholds of cost, on which no result may depend. Those of one row are lowered together.
_PASSES = [
    [(pairing, "_LEAST_SAVED", 0), (pairing, "_LEAST_RATIO", 0)],
    [(products, "_NARROWEST", 1)],
    [(histories, "_LEAST_BYTES", 0)],
    [(layouts, "_FEW_CHANNELS", 0)],
    [(lookups, "_BY_ID", 0)],
    [(simplify, "_LARGE", 64)],
    [(fusion, "_MOST_NODES", 12), (materialization, "_DEEPEST", 6)],
]
_CPU = [
    [(blocking, "_DEEPEST", 128), (blocking, "_LEAST_TASK", 100)],
    [(blocking, "prepacked_bytes", lambda _: 2048), (blocking, "_AWAITED", 16)],
    [(loops, "_WIDEST_STRIP", 64), (loops, "_LEAST_TASK", 50)],
    [(depthwise, "_LONGEST_TILE", 4), (depthwise, "_MOST_TERMS", 4)],
    [(totals, "_MOST_TERMS", 16)],
    [(emitter, "_LONGEST", 4)],
    [(emitter, "_FEWEST_IN_TABLE", 2), (emitter, "_MOST_IN_CODE", 0)],
    [(attention_blocks, "_BLOCK_BYTES", 2048)],
    [(prepacking, "_LEAST_BYTES", 0)],
]
# The processor's own dot products, none, or models of each vendor's.
_FEATURES = [["native"], [], ["avx512vnni", "avx512bf16"], ["dotprod", "bf16"]]
_SHARING = [(blocks, "_LEAST_WORK", 0)]
_SHARING += [(module, "WORTH_SHARING", 20) for module in (constants, blocking, planning)]
_SHARING += [(module, "EACH_THREAD", 1) for module in (constants, blocking)]


def _lower(patch, rng, rows):
    for row in rows:
        for change in row if rng.random() < 0.5 else ():
            patch.setattr(*change)


def _misjudge_convolutions(patch, rng):
    """So that methods and boxes which win only on larger images get their turn."""
    options, factor = planning._options, rng.choice([0.1, 0.1, 1])

    def misjudged(method, *arguments):
        for cycles, plan in options(method, *arguments):
            error = random.Random(int(cycles)).uniform(1, 3)
            yield cycles * error * (factor if type(method).__name__ != "Direct" else 1), plan

    patch.setattr(planning, "_options", misjudged)


@contextlib.contextmanager
def machine(seed):
    """Settings that depend on the seed. One seed in four keeps the thresholds that users get."""
    rng = random.Random(seed)
    name = rng.choice(host_targets())
    target, neon = TARGETS[name], TARGETS["neon"]
    settings = {"target": name, "threads": rng.randint(1, 3), "guard_pages": rng.random() < 0.35}
    settings["disabled_passes"] = [each for each in PASSES if rng.random() < 0.03]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matmul, "blocking", blocking.blocking.__wrapped__)
        patch.setattr(drivers, "best_plan", planning.best_plan.__wrapped__)
        if name == host_targets()[-1] and rng.random() < 0.4:
            target = target._replace(vector_bytes=neon.vector_bytes, registers=neon.registers)
        if rng.random() < 0.75:
            _lower(patch, rng, _PASSES + _CPU)
            _misjudge_convolutions(patch, rng)
            for change in _SHARING:
                patch.setattr(*change)
            target = target._replace(cache_bytes=rng.choice([target.cache_bytes, 16 << 10]))
        # A generator of its own leaves a seed's other choices as they are.
        features = random.Random(f"features {seed}").choice(_FEATURES)
        if features != ["native"]:
            target = target._replace(dots=(*dots.models(features), *target.dots))
            settings["features"] = ()
        patch.setitem(TARGETS, name, target)
        with rb.config.override(**settings, cache_size=0):
            yield
