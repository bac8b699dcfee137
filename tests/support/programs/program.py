"""A program's text and inputs, and what is wrong with it when it is compiled.

In an exact program every variable holds small whole numbers, so no order of summing changes a
result, and none may differ at all. Any other holds real numbers. Edge values are the sweep's.
"""

import dataclasses
import re
from functools import cached_property

import numpy as np
from support.programs.scope import (
    COMPILED,
    EAGER,
    LARGEST,
    UnsoundError,
    never_run,
    numbers,
    require,
)

import rabbet as rb
from rabbet.base import dtypes

# Of an array's largest element, or of 1.
TOLERANCES = {rb.float64: 1e-10, rb.float32: 1e-4, rb.float16: 1e-2, rb.bfloat16: 8e-2}
ASSIGNMENT = re.compile(r"( *)([(), v\d]+) = (.*)")


def names_in(*texts):
    return list(dict.fromkeys(re.findall(r"\b[vf]\d+\b", " ".join(texts))))


def run(lines, scope, arrays, seen=None):
    """The variables after these lines. `seen` gets each new value, and gives one in its place."""

    def watched(line):
        made = ASSIGNMENT.fullmatch(line)
        return "; ".join([line, *(f"{v} = seen({v})" for v in names_in(made[2] if made else ""))])

    scope = scope | arrays | {"seen": seen}
    exec("\n".join(map(watched, lines) if seen else lines), scope)
    return scope


def finite(x):
    require(x.dtype not in dtypes.INEXACT or (abs(numbers(x)) < 1e4).all())
    return x


def small_and_whole(x):
    if x.dtype in dtypes.INEXACT:
        data = numbers(x)
        require((abs(data) <= LARGEST).all() and (data == data.round()).all())
    return x


def _shaking(seed, sign):
    """Errors of a few roundings, in each value and in its cotangent."""
    rng = np.random.default_rng(seed)

    def seen(x):
        if x.dtype not in dtypes.FLOAT or not x.size:
            return x
        data = numbers(x).real
        size = sign * rb.finfo(x.dtype).eps * (1 if x.dtype in dtypes.HALF else 16)
        factor, term = rng.standard_normal((2, *x.shape)) * size
        term *= abs(data).mean() * (data != 0)
        return x * np.asarray(1 + factor, x.dtype) + np.asarray(term, x.dtype)

    return seen


def _scattered(x):
    """The same elements, in NumPy's memory: backward, apart, and with the first axis fastest."""
    return np.flip(np.flip(x).T[..., None].repeat(2, -1)[..., 0].T) if x.ndim else x


@dataclasses.dataclass
class Program:
    inputs: dict[str, np.ndarray]
    lines: list[str]
    outputs: list[str]
    exact: bool = True
    # An input that is no plain argument is "captured", "constant", "donated" or "scattered".
    roles: dict[str, str] = dataclasses.field(default_factory=dict)
    # The inputs' size that is compiled as a name, and other values to call the program with.
    named: tuple[int, ...] = ()
    calls: int = 1

    def __str__(self):
        given = [
            f"# {name}: {x.dtype}{list(x.shape)} {self.roles.get(name, '')}".strip()
            for name, x in self.inputs.items()
        ]
        given += [f"# a named size takes the values {self.named}"] * bool(self.named)
        given += [f"# it is called {self.calls} times"] * (self.calls > 1)
        return "\n".join([*given, *self.lines, f"return {', '.join(self.outputs)}"])

    def _having(self, *roles):
        return [name for name in self.inputs if self.roles.get(name) in roles]

    def _function(self, state, scope, seen=None):
        """It takes the arguments, and finds what it captures in `state`."""
        names = self._having(None, "donated", "scattered")
        constants = {name: self.inputs[name] for name in self._having("constant")}
        lines, outputs = self.lines, self.outputs

        def function(*arguments):
            arrays = {name: rb.asarray(x) for name, x in constants.items()}
            arrays |= dict(zip(names, map(rb.asarray, arguments))) | state
            made = run(lines, scope, arrays, seen)
            return [made[name] for name in outputs]

        return function

    def _results(self, function, inputs, state, device):
        """What each call returns, and what it leaves in the arrays that it was given."""
        arrays = state | {v: rb.asarray(inputs[v], device=device) for v in self._having(None)}
        for name, x in state.items():
            if np.array(x.to_device("cpu")).tobytes() != inputs[name].tobytes():
                rb.copyto(x, inputs[name])
        found = {}
        rb.random.seed(0)
        for call in range(self.calls):
            given = arrays | {
                v: rb.asarray(inputs[v], device=device) for v in self._having("donated")
            }
            for name in self._having("scattered"):
                x = _scattered(inputs[name])
                given[name] = x if device == "cpu" else rb.asarray(x, device=device)
            results = function(*[given[v] for v in self._having(None, "donated", "scattered")])
            for name, x in [*zip(self.outputs, results), *arrays.items()]:
                found[name + "'" * call] = np.array(x.to_device("cpu"))
        return found

    def _state(self, device):
        return {v: rb.asarray(self.inputs[v], device=device) for v in self._having("captured")}

    def eager(self, inputs, seen=None):
        state, seen = self._state("cpu"), seen or (small_and_whole if self.exact else finite)
        with rb.config.override(backend="interpreter"):
            return self._results(self._function(state, EAGER, seen), inputs, state, "cpu")

    def _resized(self, shape, size):
        return tuple(size if (n,) == self.named[:1] else n for n in shape)

    @cached_property
    def cases(self):
        """Inputs and the right results, which are None at a size that must be refused."""
        cases = [(self.inputs, self.eager(self.inputs))]
        for size in self.named[1:]:
            inputs = {v: np.resize(x, self._resized(x.shape, size)) for v, x in self.inputs.items()}
            try:
                expected = self.eager(inputs)
                arguments = [inputs[name] for name in self._having(None, "donated", "scattered")]
                never_run(rb.eval_shape, self._function(self._state("cpu"), COMPILED), *arguments)
                cases.append((inputs, expected))
            except UnsoundError:
                continue
            except rb.RabbetError:
                cases.append((inputs, None))
        return cases

    def _compiled(self, state):
        names = self._having(None, "donated", "scattered")
        donated = tuple(map(names.index, self._having("donated")))
        function = rb.jit(self._function(state, COMPILED), donate_argnums=donated)
        if not self.named:
            return function
        arrays = [self.inputs[name] for name in names]
        return function.compile(*[rb.Spec(self._resized(x.shape, "n"), x.dtype) for x in arrays])

    def fault(self, device="cpu"):
        """What is wrong when it is compiled, or None."""
        state, function = self._state(device), None
        for inputs, expected in self.cases:
            try:
                function = function or self._compiled(state)
                actual = self._results(function, inputs, state, device)
            except Exception as error:
                if expected is None and isinstance(error, rb.RabbetError):
                    continue
                return f"{type(error).__name__}: {error}"
            if expected is None:
                return "accepted: a size at which eager code raises"
            for name, wanted in expected.items():
                if not self._agrees(name, actual[name], wanted, inputs):
                    return f"{name} differs"
        return None

    def _agrees(self, name, got, wanted, inputs):
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            return False
        if self.exact or np.array_equal(got, wanted):
            return np.array_equal(got, wanted)
        bound = TOLERANCES.get(got.dtype, 0) * abs(wanted.astype(float)).max(initial=1)
        errors = abs(got.astype(float) - wanted.astype(float))
        # Where terms cancel, or beside a kink, the oracle's own rounding moves its answer as far.
        for trial in range(8):
            if (errors <= bound).all():
                break
            shaken = self.eager(inputs, _shaking(trial // 2, (-1) ** trial))[name]
            bound = np.maximum(bound, 2 * abs(shaken.astype(float) - wanted.astype(float)))
        return (errors <= bound).all()
