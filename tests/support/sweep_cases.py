"""The sweep's register. Every primitive enters in one of three ways:

- an elementwise one by having an oracle (see `support/oracles.py`);
- any other by a function here, under `@enters(name)`, that yields its cases for one dtype;
- or by a line in TESTED_ELSEWHERE, where edge values of every dtype say nothing about it.
"""

import importlib
import re
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
from scipy import special
from support import sweep_elementwise
from support.edges import combinations, edge_values, identical, ulps, widened
from support.special import oracle
from support.sweep import Case

import rabbet as rb
from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.base import dtypes
from rabbet.base.errors import ShapeError
from rabbet.base.sizes import named
from rabbet.graph.interpreter import build
from rabbet.graph.nodes import PRIMITIVES
from rabbet.graph.values import Literal, Type

# A primitive's name, and its test file under tests/.
TESTED_ELSEWHERE = {"callback": "jit/test_callbacks.py"}
TESTED_ELSEWHERE |= {"cast_matmul": "backends/cpu/test_narrow_matmul.py"}
TESTED_ELSEWHERE |= dict.fromkeys(
    ["conv", "conv_input", "conv_weight"], "nn/functional/test_convolution.py"
)
TESTED_ELSEWHERE |= dict.fromkeys(
    ["max_pool", "sum_pool", "unpool"], "nn/functional/test_pooling.py"
)
TESTED_ELSEWHERE |= dict.fromkeys(
    ["attention", "attention_backward"], "backends/cpu/test_attention.py"
)
TESTED_ELSEWHERE |= dict.fromkeys(
    ["fused_conv", "fused_conv_input", "fused_conv_weight"], "backends/cpu/test_convolution.py"
)
TESTED_ELSEWHERE["checked_matvec"] = "backends/cpu/test_sparse.py"
TESTED_ELSEWHERE |= dict.fromkeys(
    ["all_reduce", "all_gather", "broadcast_ranks"], "distributed/test_collectives.py"
)
TESTED_ELSEWHERE |= dict.fromkeys(
    ["once", "pack_panels", "packed_matmul", "pack_filters", "packed_conv"],
    "passes/test_prepacking.py",
)
ENTRIES = {}
ROW = 19  # longer than any vector, with a tail


def enters(*names, only=dtypes.ALL):
    def register(function):
        ENTRIES.update(dict.fromkeys(names, (function, only)))
        return function

    return register


@cache
def all_primitives():
    """The names of the primitives, those of modules that are imported on use too.

    Those of `interop/` need PyTorch, and are tested with it.
    """
    root = Path(rb.__file__).parent
    for file in sorted({*root.rglob("*.py")} - {*root.glob("interop/**/*.py")}):
        if re.search(r"\b(Primitive|Composite|Elementwise)\(", file.read_text()):
            importlib.import_module(".".join(file.relative_to(root.parent).with_suffix("").parts))
    return sorted(
        name
        for name, primitive in PRIMITIVES.items()
        if re.match(r"rabbet(?!\.interop)", getattr(primitive.infer, "__module__", "rabbet"))
    )


def is_entered(name):
    return name in ENTRIES or name in TESTED_ELSEWHERE or sweep_elementwise.is_entered(name)


@cache
def cases(dtype):
    all_primitives()
    found = list(sweep_elementwise.cases(dtype))
    with np.errstate(all="ignore"):
        for name, (function, only) in ENTRIES.items():
            found += function(name, dtype) if dtype in only else ()
    return found


def _matrix(dtype):
    edges = edge_values(dtype)
    return np.resize(edges, (max(len(edges) // 8, ROW + 2), ROW))


def _pairs(dtype, filler):
    """Rows that begin and end with each pair of edge values, so order cannot change the result."""
    edges = edge_values(dtype)
    first, last = combinations(edges, edges[::7] if dtype in dtypes.COMPLEX else edges)
    rows = np.repeat((first if filler is None else np.full_like(first, filler))[:, None], ROW, 1)
    rows[:, 0], rows[:, -1] = first, last
    return rows


def _accumulated(function, x, *others, **arguments):
    """Half types accumulate in float32."""
    wide = np.float32 if x.dtype in dtypes.HALF else x.dtype
    return function(x.astype(wide), *[y.astype(wide) for y in others], **arguments)


def _with_any_zero(name, operands, expected, params):
    return Case(name, operands, expected, params, lambda got: identical(got, expected, False))


@enters("identity", "copy", "stop_gradient", "barrier", "running_norm")
def _unchanged(name, dtype):
    yield Case(name, (_matrix(dtype),), _matrix(dtype))


@enters("transfer")
def _transfer(name, dtype):
    yield Case(name, (_matrix(dtype),), _matrix(dtype), {"source": "cpu"})


@enters("nan_search")
def _stand_in(name, dtype):
    x = _matrix(dtype)
    yield Case(name, (x,), x, {"run": lambda y: [y], "types": (Type(dtype, x.shape),)})


@enters("constant")
def _constant(name, dtype):
    yield Case(name, (), _matrix(dtype), {"value": Literal(_matrix(dtype)), "weak": False})


@enters("iota", "size_value", only={dtypes.int64})
def _sizes(name, dtype):
    for size in (0, 1, ROW):
        yield Case(name, (), np.arange(size) if name == "iota" else np.array(size), {"size": size})


@enters("require", only=dtypes.BOOL)
def _require(name, dtype):
    yield Case(name, (np.ones(ROW, dtype),), np.ones(ROW, dtype), {"message": "never"})


@enters("conform")
def _conform(name, dtype):
    x = _matrix(dtype)
    yield Case(name, (x,), x, {"shape": x.shape, "message": "never", "error": ShapeError})


@enters("check_index", only=dtypes.INTEGER)
def _check_index(name, dtype):
    index = edge_values(dtype)
    index = index[(index >= -(2**40)) & (index < 2**40)]
    params = {"size": 2**40, "wrap": True, "message": "never"}
    yield Case(name, (index,), index.astype(np.int64) % 2**40, params)


@enters("broadcast")
def _broadcast(name, dtype):
    column = edge_values(dtype)[:, None]
    shape = (2, len(column), ROW)
    yield Case(name, (column,), np.broadcast_to(column, shape), {"shape": shape})


@enters("reshape")
def _reshape(name, dtype):
    x = _matrix(dtype)
    yield Case(name, (x,), x.reshape(ROW, -1), {"shape": x.shape[::-1]})


@enters("transpose")
def _transpose(name, dtype):
    yield Case(name, (_matrix(dtype),), _matrix(dtype).T, {"axes": (1, 0)})


@enters("slice", "update_slice")
def _windows(name, dtype):
    x = _matrix(dtype)
    part, params = x[1::2, :0:-1], {"starts": (1, ROW - 1), "steps": (2, -1)}
    if name == "slice":
        yield Case(name, (x,), part, params | {"shape": part.shape})
    else:
        updated = x[::-1].copy()
        updated[1::2, :0:-1] = part
        yield Case(name, (x[::-1], part), updated, params)


@enters("concat")
def _concat(name, dtype):
    x = _matrix(dtype)
    yield Case(name, (x, x[:, :3]), np.concatenate([x, x[:, :3]], 1), {"axis": 1})


@enters("gather")
def _gather(name, dtype):
    edges = edge_values(dtype)
    (index,) = combinations(np.arange(len(edges))[::-1])
    yield Case(name, (edges, index), edges[index], {"axes": (0,)})


@enters("sparse_lookup", "overwrite_rows", "share_gradient")
def _table_rows(name, dtype):
    x = _matrix(dtype)
    index = np.arange(len(x))[::-1].copy()
    if name == "sparse_lookup":
        yield Case(name, (x, index), x[index], {"axes": (0,)})
    elif name == "overwrite_rows":
        yield Case(name, (np.zeros_like(x), x, index), x[index])
    else:
        yield Case(name, (x, index // 2), x)


@enters("first_occurrence", only={dtypes.int64})
def _first_occurrence(name, dtype):
    crowded = np.random.default_rng(0).integers(-150, 150, (2, 400)) << np.array([[0], [40]])
    for keys in np.tile(edge_values(dtype), 2), crowded, crowded[:, :1], crowded[:, :0]:
        firsts = [[list(row).index(key) for key in row] for row in np.atleast_2d(keys)]
        yield Case(name, (keys,), np.array(firsts, dtype).reshape(keys.shape))


@enters("scatter")
def _scatter(name, dtype):
    rows = _pairs(dtype, None)
    x, update, index = rows[:, 0], rows[:, -1], np.arange(len(rows))[::-1]
    modes = {"add": np.add, "multiply": np.multiply, "min": np.minimum, "max": np.maximum}
    for mode, ufunc in {"set": None, **modes}.items():
        expected = update[::-1] if ufunc is None else x.copy()
        if ufunc is not None:
            ufunc.at(expected, index, update)
        yield _with_any_zero(name, (x, update, index), expected, {"axes": (0,), "mode": mode})


@enters("reduce_sum", "reduce_prod", "reduce_max", "reduce_min")
def _reduction(name, dtype):
    word = name.removeprefix("reduce_")
    rows = _pairs(dtype, {"sum": 0, "prod": 1}.get(word))
    for axis, x in enumerate([rows.T.copy(), rows]):
        expected = _accumulated(getattr(np, word), x, axis=axis).astype(dtype)
        yield _with_any_zero(name, (x,), expected, {"axes": (axis,)})


@enters("cumulative_sum", "cumulative_prod")
def _cumulative(name, dtype):
    x = _pairs(dtype, int(name == "cumulative_prod"))
    expected = _accumulated(getattr(np, name), x, axis=1).astype(dtype)
    yield _with_any_zero(name, (x,), expected, {"axis": 1, "reverse": False})


@enters("argmax", "argmin")
def _position(name, dtype):
    rows = _pairs(dtype, None)
    for axis, x in enumerate([rows.T.copy(), rows]):
        yield Case(name, (x,), _accumulated(getattr(np, name), x, axis=axis), {"axis": axis})


@enters("matmul")
def _matmul(name, dtype):
    """One term of each sum is a product of edge values, and the others are zero."""
    edges, smallest = edge_values(dtype), 0
    if dtype in dtypes.INEXACT:
        # A matmul may treat subnormals as zero, and BLAS has its own complex infinities.
        smallest, size = float(ml_dtypes.finfo(dtype).smallest_normal), abs(widened(edges))
        edges = edges[~((size > 0) & (size < smallest))]
    if dtype in dtypes.COMPLEX:
        edges = edges[np.isin(abs(edges.real), (0, 1, 2.5)) & np.isin(abs(edges.imag), (0, 1, 2.5))]
    a = np.zeros((len(edges), ROW), dtype)
    a[:, -1] = edges
    sums = _accumulated(np.outer, edges, edges)
    expected = sums.astype(dtype)

    def accepts(result):
        # bfloat16 has float32's range, so a subnormal sum may round up to its least normal number.
        flushed = (result == 0) & (abs(widened(sums)) < smallest)
        return identical(result, expected, False) | flushed

    yield Case(name, (a, a.T.copy()), expected, None, accepts)


@enters("sparse_matmul", "sampled_matmul")
def _sparse_products(name, dtype):
    """The dense product's case, with only the terms that are not zero stored."""
    (dense,) = _matmul("matmul", dtype)
    (a, b), count = dense.operands, len(dense.expected)
    last, each = np.full(count, ROW - 1, np.int32), np.arange(count)
    if name == "sampled_matmul":
        rows, columns = np.divmod(np.arange(count**2), count)
        for compressed, major in [(True, np.arange(count + 1) * count), (False, rows)]:
            yield Case(
                name,
                (a, a, columns, major),
                dense.expected.ravel(),
                {"compressed": compressed},
                lambda result: dense.accepts(result.reshape(count, count)).ravel(),
            )
        return
    for pattern, compressed, transposed in [
        ((last, np.arange(count + 1)), True, False),
        ((each, np.array([0] * ROW + [count])), True, True),
        ((last, each), False, False),
    ]:
        params = {"compressed": compressed, "transposed": transposed, "size": count}
        yield Case(name, (a[:, -1].copy(), b, *pattern), dense.expected, params, dense.accepts)


@enters("sort", "argsort", "searchsorted")
def _sorting(name, dtype):
    x = _matrix(dtype)
    order = _accumulated(np.argsort, x, stable=True)
    ordered = np.take_along_axis(x, order, 1)
    if name == "searchsorted":
        places = _accumulated(np.searchsorted, ordered[0], x, side="right")
        yield Case(name, (ordered[0], x), places, {"side": "right"})
    else:
        yield Case(name, (x,), ordered if name == "sort" else order, {"descending": False})


@enters("arg_top_k")
def _top_k(name, dtype):
    x = np.resize(edge_values(dtype), (3, 4 * ROW))
    order = _accumulated(np.argsort, x, stable=True)
    yield Case(name, (x,), order[:, :ROW], {"k": ROW, "descending": False})
    backwards = x.shape[1] - 1 - _accumulated(np.argsort, x[:, ::-1], stable=True)[:, ::-1]
    yield Case(name, (x,), backwards[:, :ROW], {"k": ROW, "descending": True})


def _through_while(x):
    swap = lambda carry: (carry[0] + 1, carry[2], carry[1])  # noqa: E731
    return rb.while_loop(lambda carry: carry[0] < 3, swap, (0, rb.zeros_like(x), x))[1]


def _through_custom_vjp(x):
    function = rb.custom_vjp(lambda y: y.T)
    function.defvjp(lambda y: (y.T, None), lambda _, g: (g.T,))
    return function(x).T


_CONTROL = {
    "scan": lambda x: rb.scan(lambda last, row: (row, last), x[0], rb.roll(x, -1, axis=0))[1],
    "while": _through_while,
    "cond": lambda x: rb.cond(rb.any(x != 0), lambda y: y, rb.zeros_like, x),
    "checkpoint": lambda x: rb.checkpoint(lambda y: y.T)(x).T,
    "custom_vjp": _through_custom_vjp,
}


@enters(*_CONTROL)
def _carried(name, dtype):
    """Each hands its operand back, after passing it through a body."""
    x = _matrix(dtype)
    yield Case(name, (x,), x, function=lambda value: as_value(_CONTROL[name](wrap(value))))


@enters("jitted_call")
def _jitted_call(name, dtype):
    x = _matrix(dtype)
    graph = build(lambda y: [PRIMITIVES["transpose"](y, axes=(1, 0))], [Type(dtype, x.shape)])
    yield Case(name, (x,), x.T, {"graph": graph})


@enters("blocks")
def _blocks(name, dtype):
    """Each block of four rows, and the short one after them, comes back as it is."""
    x = _matrix(dtype)[:ROW]
    body = build(lambda y: [PRIMITIVES["copy"](y)], [Type(dtype, (named("rows"), ROW))])
    params = {"body": body, "size": 4, "total": ROW, "names": ("block", "rows")}
    yield Case(name, (x,), x, params | {"operands": ((0, 1),), "results": ((0, 1),)})


def _moderate(dtype):
    """The finite edge values whose squares do not overflow, in an order that mixes them."""
    edges = edge_values(dtype)
    return np.random.default_rng(0).permutation(edges[abs(edges) <= 41])


_FACTORISATIONS = {
    **{name: getattr(np.linalg, name) for name in ("det", "cholesky", "eigvalsh", "svdvals")},
    "slogdet": lambda a: np.linalg.slogdet(a)[0],
    "eigh": lambda a: np.linalg.eigh(a)[0],
    "eig": lambda a: np.linalg.eig(a)[0].astype(np.result_type(a, np.complex64)),
    "svd": lambda a: np.linalg.svd(a)[0],
    "qr": lambda a: np.linalg.qr(a)[0],
    "cofactors": lambda a: np.linalg.det(a) * np.linalg.inv(a).T,
    "solve": np.linalg.solve,
    "pinv": np.linalg.pinv,
}


@enters(*_FACTORISATIONS, only=dtypes.INEXACT - dtypes.HALF)
def _factorisation(name, dtype):
    """The first result, for a matrix that is positive definite in its lower triangle."""
    a = np.resize(_moderate(dtype), (5, 5))
    np.fill_diagonal(a, 200)
    others = {"solve": (a[::-1].copy(),), "pinv": (np.array(1e-6, a.real.dtype),)}.get(name, ())
    expected = np.asarray(_FACTORISATIONS[name](a, *others))
    params = {"full": True} if name in ("svd", "qr") else None
    yield Case(name, (a, *others), expected, params)


@enters("solve_triangular", only=dtypes.INEXACT - dtypes.HALF)
def _solve_triangular(name, dtype):
    """Whole numbers over a diagonal of powers of two, so that every step is exact."""
    a, x = np.random.default_rng(0).integers(1, 9, (2, 5, 5)).astype(dtype)
    np.fill_diagonal(a, [1, -2, 4, 8, -1])
    b = np.tril(a) @ x
    a[np.triu_indices(5, 1)] = np.resize(edge_values(dtype)[::-1], 10)
    yield Case(name, (a, b), x, {"upper": False}, lambda result: result == x)


@enters("fourier", only=dtypes.INEXACT - dtypes.HALF)
def _fourier(name, dtype):
    kind, x = "fft" if dtype in dtypes.COMPLEX else "rfft", _pairs(dtype, 0)
    params = {"kind": kind, "length": ROW, "axis": 1, "norm": "backward"}
    yield Case(name, (x,), getattr(np.fft, kind)(x), params)


_ACTIVATIONS = {
    "softplus": lambda x: np.logaddexp(x, 0),
    "softplus_slope": special.expit,
    "gelu": lambda x: x * special.ndtr(x.astype(np.float64)),
    "gelu_tanh": lambda x: (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2 * x,
}


def _near(name, x, truth, params=None):
    def accepts(result):
        return ulps(result, truth, floor=1) <= 4

    return Case(name, (x,), truth.astype(x.dtype), params, accepts)


@enters(*_ACTIVATIONS, only={dtypes.float32, dtypes.float64})
def _activation(name, dtype):
    (x,) = combinations(edge_values(dtype))
    yield _near(name, x, _ACTIVATIONS[name](widened(x)))


@enters("binary_entropy", only={dtypes.float32, dtypes.float64})
def _binary_entropy(name, dtype):
    edges = edge_values(dtype)
    chances = edges[~((edges < 0) | (edges > 1))]
    p, y = map(widened, operands := combinations(chances, chances))
    truth = (y - 1) * np.maximum(np.log1p(-p), -100) - y * np.maximum(np.log(p), -100)
    yield _near(name, operands[0], truth)._replace(operands=tuple(operands))


@enters("polygamma", only={dtypes.float32, dtypes.float64})
def _polygamma(name, dtype):
    (x,) = combinations(edge_values(dtype))
    truth = oracle("tetragamma")(x)
    floor = np.where(x < 0, 16, 0)  # the term of the nearest pole, at its least

    def accepts(result):
        return ulps(result, truth, floor) <= 8

    yield Case(name, (x,), truth.astype(dtype), {"n": 2}, accepts)


@enters("standardize", only={dtypes.float32, dtypes.float64})
def _standardize(name, dtype):
    x = np.resize(_moderate(dtype), (ROW, ROW))
    wide = widened(x)
    truth = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 2**-10)
    yield _near(name, x, truth, {"axes": (1,), "eps": 2**-10, "center": True})


@enters("batch_norm", only={dtypes.float32, dtypes.float64})
def _batch_norm(name, dtype):
    x = np.resize(_moderate(dtype), (ROW, ROW + 1))
    wide, (weight, bias) = widened(x), np.linspace([0.5, -1], [1, 1], ROW + 1, dtype=dtype).T
    truth = (wide - wide.mean(0)) / np.sqrt(wide.var(0) + 2**-10) * weight + bias
    case = _near(name, x, truth, {"axes": (0,), "eps": 2**-10})
    yield case._replace(operands=(x, weight, bias))


@enters("softmax", "log_softmax", only={dtypes.float32, dtypes.float64})
def _softmax(name, dtype):
    x = _pairs(dtype, -np.inf)
    lowered = widened(x) - widened(x).max(1, keepdims=True)
    truth = lowered - np.log(np.exp(lowered).sum(1, keepdims=True))
    yield _near(name, x, np.exp(truth) if name == "softmax" else truth, {"axis": 1})


def device_cases(dtype):
    """Only the CPU's back end splits work into `blocks`."""
    return [case for case in cases(dtype) if case.name != "blocks"]
