"""The dot-product instructions: choosing them, the code around them, and what they compute."""

import re

import numpy as np
import pytest
from support import dots, qemu
from support.graphs import graph_of

import rabbet as rb
import rabbet.nn.functional as F
from rabbet.backends.cpu import target as targets
from rabbet.backends.cpu.compiler import Compiler
from rabbet.backends.cpu.dots import DOTS
from rabbet.backends.cpu.runtime import native
from rabbet.backends.cpu.target import TARGETS
from rabbet.base import system
from rabbet.base.settings import FEATURES
from rabbet.base.system import linux

X86 = "avx2 avx512f avx512_vnni avx512_bf16 avx_vnni"


@pytest.mark.parametrize(
    ("lines", "name", "used"),
    [
        (f"vendor_id\t: AuthenticAMD\nflags\t\t: {X86}", "avx512", ["avx512bf16", "avx512vnni"]),
        (f"vendor_id\t: GenuineIntel\nflags\t\t: {X86}", "avx512", ["avx512vnni"]),
        (f"vendor_id\t: AuthenticAMD\nflags\t\t: {X86}", "avx2", ["avxvnni"]),
        ("Features\t: fp asimddp bf16\nCPU implementer\t: 0x41", "neon", ["bf16", "dotprod"]),
        ("Features\t: fp asimddp bf16\nCPU implementer\t: 0x61", "neon", ["dotprod"]),
        ("flags\t\t: avx2 fma\n\nflags\t\t: avx_vnni", "avx2", []),
    ],
)
def test_a_target_uses_the_features_that_its_processor_gains_from(
    lines, name, used, tmp_path, monkeypatch
):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/cpuinfo").write_text(lines + "\n")
    monkeypatch.setattr(system, "processor", lambda: linux.processor(tmp_path))
    monkeypatch.setattr(targets, "__cpu_features__", {})
    monkeypatch.setattr(targets, "host_targets", lambda: [name])
    with rb.config.override(target="native", features="native"):
        assert targets.selected_target().features == used
    with rb.config.override(target="native", features="none"):
        assert targets.selected_target() == TARGETS[name]


def test_a_feature_that_the_processor_lacks_is_refused():
    assert set(FEATURES) == set(DOTS)
    absent = next(name for name in DOTS if name not in targets.host_features())
    with rb.config.override(features=absent), pytest.raises(rb.SettingError, match=absent):
        rb.jit(rb.exp)(rb.ones(3))
    with pytest.raises(rb.SettingError, match="native only by itself"):
        rb.config.features = "native,bf16"


def assembly(feature, function, *specs):
    target = TARGETS[DOTS[feature][0]].with_features([feature])
    text = Compiler(target, 1).text(graph_of(function, *specs), {})
    return native.assemble(text, target, readable=True)


def inner_loops(text, instruction):
    """The basic blocks that have the instruction."""
    return [
        block for block in re.split(r"^\.?\w+:", text, flags=re.M) if f"\t{instruction}\t" in block
    ]


def product(a, b):
    return a @ b if a.dtype == rb.bfloat16 else a.astype(rb.int32) @ b.astype(rb.int32)


def convolution(x, w):
    if x.dtype != rb.bfloat16:
        return F.conv2d(x.astype(rb.int32), w.astype(rb.int32), stride=2)
    y, back = rb.vjp(lambda x, w: F.conv2d(x, w, stride=2), x, w)
    return back(y)


def attention(q, k):
    y, back = rb.vjp(F.scaled_dot_product_attention, q, k, k)
    return back(y)


WORK = {
    product: ((384, 512), (512, 384)),
    convolution: ((8, 64, 33, 33), (64, 64, 3, 3)),
    attention: ((2, 4, 256, 64), (2, 4, 256, 64)),
}


@pytest.mark.parametrize(
    ("feature", "function"),
    [
        pytest.param(feature, function, marks=[pytest.mark.full] * (function is not product))
        for feature in DOTS
        for function in WORK
        if function is not attention or "bf16" in feature
    ],
)
def test_inner_loops_have_the_instruction_and_keep_their_sums_in_registers(feature, function):
    dot = DOTS[feature][1][0]
    text = assembly(feature, function, *map(rb.Spec, WORK[function], (dot.a, dot.b)))
    loops = inner_loops(text, dot.instruction)
    assert max(loop.count(dot.instruction) for loop in loops) >= 12
    for loop in loops:
        assert not re.search(r"mm\d+.*%rsp|%rsp.*mm\d+|\b[qv]\d+.*\[sp", loop), "a spill"
        assert not re.search(r"vmov\w+\s+%.mm\d+, %.mm\d+|\bmov\s+v\d+\.16b", loop), (
            "sums are moved"
        )
        assert not re.search(r"fmadd|fmla", loop)


@pytest.mark.parametrize("feature", ["avx512bf16", "bf16"])
def test_a_float32_product_is_never_narrowed(feature):
    text = assembly(feature, rb.matmul, (48, 32), (32, 64))
    assert re.search("fmadd|fmla", text) and not inner_loops(text, DOTS[feature][1][0].instruction)


def dot_products(a, b):
    """Of each row of `a` with the same row of `b`, as the diagonal of a matmul."""
    a, b = (rb.asarray(np.float32(x)).astype(rb.bfloat16) for x in (a, b))
    return np.diagonal(np.asarray(rb.jit(lambda a, b: (a @ b.T).astype(rb.float32))(a, b)))


@pytest.mark.parametrize("machine", dots.BFLOAT_MACHINES[:3], ids=dots.named)
def test_the_instructions_take_subnormals_for_zero_and_keep_infinities_and_nans(machine):
    terms = [(2.0**-130, 2.0**100), (2.0**-100, 2.0**-30), (2.0**-100, 2.0**-26)]
    terms += [(np.inf, 2), (np.inf, 0), (np.nan, 1), (2.0**100, -(2.0**100))]
    a, b = np.zeros((2, len(terms), 5))
    a[:, -1], b[:, -1] = zip(*terms)
    small = [0, 0] if machine[1:] else [2.0**-30, 2.0**-130]
    with dots.on(*machine):
        results = dot_products(a, b)
    np.testing.assert_array_equal(results, [*small, 2.0**-126, np.inf, np.nan, np.nan, -np.inf])


@pytest.mark.full
def test_the_model_of_bfdot_gives_the_bits_that_qemu_does():
    """Pairs that cancel leave what the earlier roundings did, for bfloat16 to show."""
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, 300, 12)) * 2.0 ** rng.integers(-12, 12, (2, 300, 12))
    a, b = np.hstack([a, a]), np.hstack([b, -b])
    a[:60] *= 2.0**-118
    with dots.on("neon", "bf16", model=True):
        modelled = dot_products(a, b)
    with qemu.on_arm("bf16"):
        real = dot_products(a, b)
    assert np.count_nonzero(real) > 200
    np.testing.assert_array_equal(modelled, real)
    with dots.on("avx512", "avx512bf16"):
        assert np.mean(dot_products(a, b) != real) > 0.5, "the test cannot tell roundings apart"
