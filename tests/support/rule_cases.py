"""Operands and parameters at which to test the rules of each core primitive."""

import numpy as np

from rabbet.arrays.convert import as_value
from rabbet.base import dtypes
from rabbet.graph.nodes import PRIMITIVES
from rabbet.primitives import elementwise, indexing, matmul, pointwise, reductions, shapes
from rabbet.transforms.leaves import fresh

RNG = np.random.default_rng(0)
CORE = sorted(
    {
        thing.name
        for module in (elementwise, indexing, matmul, pointwise, reductions, shapes)
        for thing in vars(module).values()
        if any(thing is primitive for primitive in PRIMITIVES.values())
    }
    - {"constant", "iota", "require", "size_value"}
)
BINARY = """add subtract multiply divide floor_divide remainder maximum minimum copysign nextafter
    equal not_equal less less_equal bitwise_and bitwise_or bitwise_xor left_shift right_shift
    make_complex power hypot atan2 logaddexp chain""".split()  # noqa: SIM905
POSITIVE = {"sqrt", "log", "log2", "log10", "power", "acosh"}


def real(*shape):
    return RNG.uniform(0.2, 0.9, shape) * RNG.choice([-1, 1], shape)


def complex_(*shape):
    return real(*shape) + 1j * real(*shape)


def with_zeros(*shape):
    return real(*shape) * (np.arange(np.prod(shape)).reshape(shape) % 4 != 1)


def elementwise_cases(name):
    accepted, count = PRIMITIVES[name].accepted, 1 + (name in BINARY)
    if dtypes.float64 in accepted:
        makes = [abs(real(2, 3)) if name in POSITIVE else real(2, 3) for _ in range(count)]
        yield [x + (name == "acosh") for x in makes], {}
    if dtypes.complex128 in accepted:
        yield [complex_(2, 3) for _ in range(count)], {}
    if not accepted & dtypes.INEXACT:
        yield [RNG.integers(0, 9, (2, 3)) for _ in range(count)], {}


ROWS, COLUMNS = np.array([[2, 0], [2, 2]]), np.array([[1, 3], [1, 0]])
WINDOW = {"starts": (2, 0), "steps": (-2, 3)}
ALONG = [{"axis": axis, "reverse": reverse} for axis in (0, 1) for reverse in (False, True)]
OVER = [{"axes": axes} for axes in [(), (1,), (0, 2), (0, 1, 2)]]
CASES = {
    "where": [([real(2, 3) > 0, real(2, 3), real(2, 3)], {})],
    "cast": [
        ([real(3)], {"dtype": dtypes.complex128}),
        ([complex_(3)], {"dtype": dtypes.float64}),
        ([real(3)], {"dtype": dtypes.float32}),
    ],
    "bitcast": [([real(3)], {"dtype": dtypes.int64})],
    "identity": [([real(3)], {})],
    "copy": [([real(3)], {})],
    "running_norm": [([real(3)], {})],
    "stop_gradient": [([ROWS], {})],
    "broadcast": [([real(3, 1)], {"shape": (2, 3, 4)}), ([real()], {"shape": (1, 0)})],
    "reshape": [([real(2, 3)], {"shape": (3, 1, 2)})],
    "transpose": [([real(2, 3, 4)], {"axes": (1, 2, 0)})],
    "slice": [([real(3, 4)], {**WINDOW, "shape": shape}) for shape in [(2, 2), (0, 1)]],
    "update_slice": [([real(3, 4), real(2, 2)], WINDOW)],
    "concat": [([real(2, 1), real(2, 0), real(2, 3)], {"axis": 1})],
    "check_index": [([-ROWS], {"size": 3, "wrap": True, "message": ""})],
    "gather": [
        ([real(3, 2, 4), ROWS, COLUMNS], {"axes": (0, 2)}),
        ([real(2, 3), np.array(1)], {"axes": (1,)}),
        ([real(2, 3), ROWS[:0]], {"axes": (1,)}),
    ],
    "scatter": [
        (operands, {"axes": axes, "mode": mode})
        for mode in ("set", "add", "multiply", "min", "max")
        for operands, axes in [
            ([real(3, 2, 4), real(2, 2, 2), ROWS, COLUMNS], (0, 2)),
            ([real(2, 3), real(2), np.array(1)], (1,)),
            ([real(3), real(0, 2), ROWS[:0]], (0,)),
        ]
    ]
    + [([real(3), with_zeros(2, 3), ROWS[:, [0, 0, 1]]], {"axes": (0,), "mode": "multiply"})],
    "matmul": [
        ([real(2, 3), real(3, 4)], {}),
        ([real(2, 1, 3), real(2, 3, 2)], {}),
        ([complex_(2, 3), complex_(3, 1)], {}),
        ([real(2, 0), real(0, 3)], {}),
    ],
    "reduce_sum": [([real(2, 3, 2)], params) for params in OVER],
    "reduce_prod": [([make(2, 3, 2)], p) for p in OVER for make in (with_zeros, complex_)]
    + [([real(2, 0)], {"axes": (1,)})],
    "reduce_max": [([real(2, 3, 2)], params) for params in OVER],
    "reduce_min": [([real(2, 3, 2)], params) for params in OVER],
    "cumulative_sum": [([real(2, 5)], params) for params in ALONG],
    "cumulative_prod": [([with_zeros(3, 7)], params) for params in ALONG]
    + [([complex_(n)], ALONG[0]) for n in (0, 1, 4)],
    "argmax": [([real(2, 3)], {"axis": 1})],
    "argmin": [([real(2, 3)], {"axis": 0})],
}
CASES |= {name: list(elementwise_cases(name)) for name in CORE if name not in CASES}


def applying(name, params):
    return lambda *operands: fresh(PRIMITIVES[name](*map(as_value, operands), **params))
