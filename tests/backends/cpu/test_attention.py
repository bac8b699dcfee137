import re
import tracemalloc

import numpy as np
import pytest
from support.attention import TOLERANCES, Problem, assert_right
from support.comparing import assert_near

import rabbet as rb
import rabbet.nn.functional as F
from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.backends.cpu.backend import Cpu
from rabbet.backends.cpu.runtime import native
from rabbet.backends.cpu.target import TARGETS, host_targets
from rabbet.graph.interpreter import build
from rabbet.graph.values import Type
from rabbet.primitives.attention import attention, attention_backward

attend = F.scaled_dot_product_attention


@pytest.fixture(params=host_targets())
def target(request):
    with rb.config.override(target=request.param, threads=3, guard_pages=True):
        yield


@pytest.mark.parametrize(
    ("problem", "dtype"),
    [
        (Problem(128, 128, 32, 32, causal=True), "float32"),
        (Problem(70, 211, 19, 81, heads=4, mask="bool bls"), "float32"),
        (Problem(150, 101, 5, 3, 1, 1, 1, causal=True, mask="float s"), "float64"),
        (Problem(41, 100, 24, 1, groups=1, batch=1, causal=True, mask="float hls"), "float16"),
        (Problem(9, 1, 1, 17, mask="bool l", scale=-2.0), "bfloat16"),
        (Problem(1, 77, 64, 150, heads=4, mask="bool bs"), "float32"),
        (Problem(2, 35, 7, 9, causal=True, mask="float hls"), "float32"),
        (Problem(1, 803, 40, 21, heads=1, groups=1, batch=1, mask="float s"), "float32"),
    ],
)
def test_kernels_give_pytorchs_values_and_gradients(problem, dtype, target):
    assert_right(problem, dtype)


@pytest.mark.parametrize("queries", [1, 37])
def test_elementwise_work_on_the_result_is_done_in_attentions_kernel(queries, target):
    rng = np.random.default_rng(queries)
    q, k, v = (rng.normal(size=(2, 3, n, 19)).astype(np.float32) for n in (queries, 50, 50))
    gate = rng.normal(size=(2, queries, 3, 19))

    def gated(q, k, v, gate):
        return attend(q, k, v).swapaxes(1, 2) * rb.tanh(gate)

    weights = np.exp(q.astype(float) @ k.swapaxes(2, 3) / 19**0.5)
    out = weights / weights.sum(-1, keepdims=True) @ v
    assert_near(rb.jit(gated)(q, k, v, gate), out.swapaxes(1, 2) * np.tanh(gate), 1e-5)
    (kernel,) = re.findall(r" cpu .*: (.*) ->", rb.explain(gated, q, k, v, gate))
    assert {"attention", "tanh", "multiply"} <= set(kernel.split())


@pytest.mark.full
@pytest.mark.parametrize("seed", range(100))
def test_random_problems_give_pytorchs_values_and_gradients(seed, target):
    rng = np.random.default_rng(seed)
    sizes = [int(np.exp(rng.uniform(0, np.log(most)))) for most in (400, 400, 150, 150)]
    groups, repeats, batch = rng.integers(1, 4, 3).tolist()
    axes = "".join(axis for axis in "bhls" if rng.random() < 0.6) or "s"
    mask = str(rng.choice(["", f"bool {axes}", f"float {axes}"]))
    problem = Problem(*sizes, groups * repeats, groups, batch, rng.random() < 0.5, mask)
    assert_right(problem, str(rng.choice(list(TOLERANCES))), seed)


@pytest.mark.parametrize(
    "problem", [Problem(1, 110), Problem(50, 110), Problem(1, 600, 32, 32, 1, 1, 1)], ids=str
)
def test_dropout_drops_what_the_reference_drops(problem, target, monkeypatch):
    problem = problem._replace(mask="bool s")
    results = []
    for backend in (rb.config.backend, "interpreter"):
        monkeypatch.setattr(rb.config, "backend", backend)
        rb.random.seed(1)
        results.append(rb.jit(lambda *arrays: problem.ours(*arrays, 0.3))(*problem.arrays()))
    assert_near(*results)


@pytest.mark.parametrize("queries", [1, 21])
def test_operands_may_have_any_strides(queries, target):
    problem = Problem(queries, 55, 6, 20, mask="float ls")
    q, k, v, g, mask = problem.arrays()
    g = np.repeat(g[..., :1], 20, -1)
    stored = np.repeat(q, 2, -1), k.swapaxes(2, 3), v[..., ::-1, ::-1], g, mask.swapaxes(2, 3)

    def function(q, k, v, g, mask):
        repeated = rb.broadcast_to(g[..., :1], g.shape)
        return problem.ours(q[..., ::2], k.mT, v[..., ::-1, ::-1], repeated, mask.mT)

    results = rb.jit(function)(*map(np.ascontiguousarray, stored))
    assert_near(results, problem.theirs(q, k, v, g, mask))


@pytest.mark.parametrize("queries", [1, "l"])
def test_one_program_serves_every_named_size(queries, target):
    problem = Problem(1, 1, heads=4, causal=queries != 1, mask="bool bls")
    shapes = [
        ("b", 4, queries, "d"),
        ("b", 2, "s", "d"),
        ("b", 2, "s", "e"),
        ("b", 4, queries, "e"),
    ]
    specs = [rb.Spec(shape, rb.float32) for shape in shapes]
    function = rb.jit(problem.ours).compile(*specs, rb.Spec(("b", 1, queries, "s"), rb.bool))
    for batch, length, keys, depth, value_depth in ((1, 70, 130, 5, 40), (3, 7, 2, 33, 2)):
        sized = Problem(1 if queries == 1 else length, keys, depth, value_depth, 4, 2, batch)
        arrays = sized._replace(mask=problem.mask).arrays()
        assert_near(function(*arrays), problem.theirs(*arrays))
    for empty in ("batch", "keys", "value_depth", *["queries"] * (queries != 1)):
        arrays = sized._replace(mask=problem.mask, **{empty: 0}).arrays()
        assert not any(x.any() for x in function(*arrays))


@pytest.mark.parametrize("queries", [1, 20])
def test_a_nan_spoils_only_the_queries_that_see_it(queries):
    q, k, v, _, _ = Problem(queries, 60).arrays()
    seen = np.arange(60) != np.array([7, 8]).reshape(2, 1, 1, 1)
    expected = np.asarray(attend(q, k, v, seen))
    k[:, :, 7, 0] = np.nan
    actual = np.asarray(attend(q, k, v, seen))
    assert np.array_equal(actual[0], expected[0])
    assert np.isnan(actual[1]).all()


@pytest.mark.parametrize("problem", [Problem(1, 30, 9, 40), Problem(70, 90, 9, 40, causal=True)])
def test_the_schedule_for_neons_registers_is_right(problem, monkeypatch):
    host, neon = TARGETS[host_targets()[-1]], TARGETS["neon"]
    like_neon = host._replace(vector_bytes=neon.vector_bytes, registers=neon.registers)
    monkeypatch.setitem(TARGETS, host.name, like_neon)
    with rb.config.override(target=host.name, guard_pages=True, threads=5):
        assert_right(problem._replace(mask="bool ls"), "float32")


@pytest.mark.parametrize("queries", [1, 20])
def test_the_kernels_become_vector_code_for_neon(queries):
    def both(q, k, mask):
        out, peak, share = attention.bind(q, k, k, mask, scale=1.0, causal=True)
        operands = q, k, k, out, peak, share, share, mask
        return attention_backward.bind(*operands, scale=1.0, causal=True)

    types = [Type(rb.float32, (length, 2, 16)) for length in (queries, 30)]
    graph, neon = build(both, [*types, Type(rb.bool, (2, queries, 30))]), TARGETS["neon"]
    assembly = native.assemble(Cpu(neon, 2).compiler().text(graph, {}), neon, readable=True)
    assert re.search(r"fmla\s+v\d+\.4s", assembly)
    assert "expf" not in assembly


@pytest.mark.parametrize("queries", [1, 20])
def test_the_statistics_are_right_when_the_result_is_unused(queries):
    def peaks(q, k):
        return wrap(attention.bind(*map(as_value, (q, k, k)), scale=1.0, causal=False)[1])

    q, k = (np.random.default_rng(n).normal(size=(n, 2, 16)) for n in (queries, 30))
    expected = np.einsum("qhd,khd->qhk", q, k).max(axis=-1)
    np.testing.assert_allclose(np.sort(rb.jit(peaks)(q, k), None), np.sort(expected, None))


def test_memory_is_linear_in_the_length():
    length, problem = 4096, Problem(4096, 4096, 4, 4, 1, 1, 1, causal=True, mask="bool s")
    arrays, function = problem.arrays(), rb.jit(problem.ours)
    function.compile(*arrays)
    tracemalloc.start()
    try:
        function(*arrays)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < length**2 // 2
