"""Models of the dot-product instructions, so that any processor can run the code around them.

They follow Intel's and Arm's descriptions of the instructions, lane by lane, and are loop IR that
takes the instruction's place. All other code is what the real target gets.
"""

import contextlib
import itertools

import numpy as np
import pytest
from support import qemu

import rabbet as rb
from rabbet.backends.cpu.dots import DOTS, Dot
from rabbet.backends.cpu.target import TARGETS, host_features, host_targets
from rabbet.base.dtypes import float32, float64, int32, int64, uint32

TINY = 2.0**-126
# The signs of each byte instruction's first and second operand.
SIGNED = {"vpdpbusd": (False, True), "sdot": (True, True), "udot": (False, False)}


def _bytes(x, signed):
    x = x if signed else x.bitcast(uint32)
    return [((x << 24 - 8 * n) >> 24).bitcast(int32) for n in range(4)]


def _flushed(k, x):
    return k.select(k.op("abs", x) < TINY, x * 0, x)


def _halves(k, x):
    bits = x.bitcast(uint32)
    return [_flushed(k, half.bitcast(float32)) for half in (bits << 16, bits & 0xFFFF0000)]


def _to_odd(k, x, y):
    """The float32 x + y, of two float64s: truncated, with the last bit set if that lost any."""
    total = x + y
    part = total - x
    lost = (x - (total - part)) + (y - part)  # exactly, by Knuth's two-sum
    bits, inexact = total.bitcast(int64), (lost < 0) | (lost > 0)
    bits = k.select(inexact & ((lost < 0) ^ (total < 0)), bits - 1, bits)
    kept = bits & -(1 << 29)
    odd = k.select(inexact | kept.ne(bits), kept | 1 << 29, kept).bitcast(float64)
    return _flushed(k, odd).convert(float32).convert(float64)


def modelled(k, instruction, sums, a, b):
    if instruction in SIGNED:
        for x, y in zip(*map(_bytes, (a, b), SIGNED[instruction])):
            sums = sums + x * y
        return sums
    pairs, sums = list(zip(_halves(k, a), _halves(k, b))), _flushed(k, sums)
    if instruction == "vdpbf16ps":  # two FMAs, the upper pair first
        for x, y in reversed(pairs):
            sums = _flushed(k, k.fma(x, y, sums))
        return sums
    assert instruction == "bfdot"  # each product, their sum, and the total are rounded to odd
    low, high = (
        _flushed(k, x.convert(float64) * y.convert(float64)).convert(float32).convert(float64)
        for x, y in pairs
    )
    return _to_odd(k, sums.convert(float64), _to_odd(k, low, high)).convert(float32)


class _Modelling:
    """A builder whose `dot` is the model."""

    def __init__(self, k):
        self.k = k

    def dot(self, instruction, sums, a, b):
        a, b = (self.k.splat(x, sums.lanes) for x in (a, b))
        return modelled(self.k, instruction.removeprefix("modelled "), sums, a, b)


class Model(Dot):
    def add(self, k, sums, a, b):
        return super().add(_Modelling(k), sums, a, b)


def models(features):
    dots = [dot for feature in features for dot in DOTS[feature][1]]
    return [Model(f"modelled {dot.instruction}", "", dot.a, dot.b) for dot in dots]


def modelled_target(name, features):
    """A target that this processor runs, with the schedule of `name` and models of `features`."""
    wanted = TARGETS[name]
    host = TARGETS[name if name in host_targets() else host_targets()[-1]]
    kept = wanted.dots if wanted.architecture == host.architecture else ()
    shape = {"vector_bytes": wanted.vector_bytes, "registers": wanted.registers}
    if wanted.vector_bytes > host.vector_bytes:  # No instruction has vectors so wide.
        shape, kept = {"registers": wanted.registers}, host.dots
    return host._replace(**shape, dots=(*models(features), *kept))


@contextlib.contextmanager
def on(name, *features, model=False):
    """Run on a target with these features: the real instructions where the processor has them.

    The target "qemu" is Arm's own code.
    """
    if name == "qemu":
        with qemu.on_arm(*features):
            yield
        return
    if name in host_targets() and set(features) <= set(host_features()) and not model:
        with rb.config.override(target=name, features=features):
            yield
        return
    target = modelled_target(name, features)
    with pytest.MonkeyPatch.context() as patch, rb.config.override(target=target.name, features=()):
        patch.setitem(TARGETS, target.name, target)
        yield


def machines(*features):
    """Arguments of `on`: each of these features, on the target that it extends."""
    return [(DOTS[feature][0], feature) for feature in features]


BYTE_MACHINES = [
    *machines("avx512vnni", "avxvnni", "dotprod"),
    ("avx512",),
    ("avx2",),
    ("neon",),
    ("qemu", "dotprod"),
    ("qemu",),
]
BFLOAT_MACHINES = [*machines("avx512bf16", "bf16"), ("avx512",), ("avx2",), ("qemu", "bf16")]
SIGNS = list(itertools.product(["uint8", "int8"], repeat=2))


def named(machine):
    return "+".join(machine)


def some_bytes(rng, dtype, shape):
    """Half of them are extremes, which an instruction that saturates would get wrong."""
    info = np.iinfo(dtype)
    anywhere = rng.integers(info.min, info.max + 1, shape)
    return np.where(
        rng.random(shape) < 0.5, rng.choice([info.min, info.max], shape), anywhere
    ).astype(dtype)


def varied(rng, machine):
    """Settings for one case."""
    guarded = bool(rng.integers(2)) and machine[0] != "qemu"
    return rb.config.override(threads=rng.integers(1, 4), guard_pages=guarded)


def each_of(machines, quick, full):
    """`machine`, `seed` and `count`: one case for the first `quick` machines, or many for all."""
    cases = [pytest.param(each, n, 1, id=named(each)) for n, each in enumerate(machines[:quick])]
    cases += [
        pytest.param(each, n, full, id=f"{named(each)}-all", marks=pytest.mark.full)
        for n, each in enumerate(machines)
    ]
    return pytest.mark.parametrize(("machine", "seed", "count"), cases)
