"""Random programs, whose compiled results must equal the interpreter's exactly.

Every variable holds small whole numbers, so no order of summing changes a result. Where an
operation leaves those, the statement rounds and folds its result back. Edge values are the sweep's.
"""

import contextlib
import random
import re
from typing import NamedTuple

import numpy as np
from support.edges import DTYPES

import rabbet as rb
import rabbet.nn.functional as F
from rabbet.base import dtypes

# {a} is any array, {b} and {c} are of its dtype if possible, {x} is one of its axes, {i} an integer
# index along that, {n} one of the program's sizes, {k} a small count, {key} a key for {a}.
SMOOTH = [
    *("{a} + {b}", "{a} * {b}", "{a} - {b} * {c}", "{a} * 2 + 1", "-{a}", "F.relu({a})"),
    *("rb.where({b} > 0, {a}, {c})", "{a} + {a}.sum({x}, keepdims=True)", "{a} * {a}"),
    *("{a}.sum({x})", "{a}.sum()", "{a}.sum((0, -1))", "({a} * {b}).sum({x})", "{a}.cumsum({x})"),
    *("{a} @ {b}", "{a} @ {b}.mT", "{a}.mT @ {b}", "{a} @ {b} + {c}", "({a} @ {b}).T"),
    *("{a}.T", "rb.moveaxis({a}, {x}, 0)", "{a}.reshape(-1)", "{a}.reshape(-1, {n})"),
    *("{a}.reshape({a}.shape[::-1])", "{a}.reshape(*{a}.shape[:1], -1)", "{a}[:, None] * {b}"),
    *("rb.broadcast_to({a}, ({n}, *{a}.shape))", "rb.flip({a}, {x})", "rb.roll({a}, {k}, {x})"),
    *("rb.concat([{a}, {b}], {x})", "rb.concat([{a} + 1, {a}, {b} * 2], {x})", "rb.tril({a})"),
    *("rb.stack([{a}, {b}], {x})", "rb.repeat({a}, {k}, {x})", "rb.tile({a}, {k})"),
    *("rb.pad({a}, {k})", "rb.pad({a}, 1, 'reflect')", "rb.diff({a}, 1, {x})", "{a}.diagonal()"),
    *("{a}[{key}]", "{a}[{key}]", "{a}[{key}] + {b}", "{a}.take({index}, {x})"),
    *("{a}.at[{key}].set({b})", "{a}.at[{key}].add({a}[{key}])", "{a}.at[{key}].add({b})"),
    *("{a}.at[{key}].set(1)", "{a}.at[{key}].set({a}[{key}] * 2)", "{a}.at[:-1].set({a}[1:])"),
]
EXACT = [
    *("{a}.astype('{dtype}')", "{a}.astype({any}.dtype) + {any}", "{a} < {b}", "{a} // 2"),
    *("{a} ^ {b}", "{a} << 1", "rb.maximum({a}, {b})", "abs({a})", "rb.sign({a}).prod({x})"),
    *("{a}.max({x})", "{a} - {a}.min({x}, keepdims=True)", "{a}.argmax({x})", "{a}.argmin()"),
    *("{a}.any({x})", "rb.sort({a}, {x})", "{a}.at[{key}].max({b})", "{a} + rb.arange({n})"),
    *("rb.take_along_axis({a}, rb.argsort({a}, {x}), {x})", "rb.ones_like({a})"),
]
# For float32 and float64.
ROUNDED = [
    *("rb.tanh({a}) * 7", "rb.exp({a} / 8)", "F.softmax({a}, {x}) * 7", "{a}.mean({x}) * 7"),
    *("F.layer_norm({a}, {a}.shape[-1:]) * 3", "F.log_softmax({a}, {x})", "{a}.var({x})"),
    "F.conv1d({a}, rb.moveaxis({a}, 2, 0)[:5, :3].mT, padding={k}, stride={k})",
    "F.conv2d({a}[None], rb.stack([{a}, -{a}, {a} % 2])[..., :3, :3], padding=1)",
    *("F.max_pool2d({a}, 2)", "F.avg_pool1d({a}, 3, {k}, 1) * 3"),
]
# {f} is a smooth expression of p, and {g} any exact one of p and q.
HIGHER = [
    "rb.grad(lambda p: ((r := {f}) * (rb.arange(r.size) % 3).reshape(r.shape)).sum())({a})",
    "rb.vmap(lambda p, q: {g})(rb.stack([{a}, -{a}, {a}]), rb.stack([{b}, {b}, {b} * 2]))",
    "rb.scan(lambda p, q: (like({g}, p), p), {a}, rb.stack([{b}, -{b}, {b}]))[{side}]",
    "rb.scan(lambda p, q: (like({g}, p), {f}), {a}, rb.stack([{b}, {b} * 2]), reverse=True)[1]",
    "rb.grad(lambda a: rb.scan(lambda p, q: (like({f}, p) + q, p), a, rb.stack([a] * 3))[{side}]"
    ".sum())({a})",
    "rb.while_loop(lambda s: s[0] < {k}, lambda s: (s[0] + 1, (lambda p, q: like({g}, p))(*s[1:]),"
    " s[2]), (0, {a}, {b}))[1]",
    "rb.cond({c}.sum() > 0, lambda p, q: like({g}, p), lambda p, q: p, {a}, {b})",
]
WRITES = ["{a}[{key}] = {b}", "{a} += {b}", "{a}[...] = rb.flip({a}, {x})", "{a}[{key}] *= 2"]
SIZES = [1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 31, 33, 48, 64, 70, 130]
MOST_ELEMENTS = 40_000


def like(x, model):
    """Something of x in the type of `model`, as a loop's carry must have."""
    x = x if x.shape == model.shape else model + x.sum()
    return (x % 5).astype(model.dtype)


SCOPE = {"rb": rb, "F": F, "like": like}


class Program(NamedTuple):
    inputs: dict[str, np.ndarray]
    lines: list[str]
    outputs: list[str]
    named: int | None  # the size that is compiled as a name, if the program allows that

    def __str__(self):
        given = [f"# {name}: {x.dtype}{list(x.shape)}" for name, x in self.inputs.items()]
        given += [f"# {self.named} is a named size"] * (self.named is not None)
        return "\n".join([*given, *self.lines, f"return {', '.join(self.outputs)}"])

    def function(self, *arrays):
        scope = SCOPE | dict(zip(self.inputs, arrays))
        exec("\n".join(self.lines), scope)
        return [scope[name] for name in self.outputs]

    def results(self, function, device="cpu"):
        """What it returns, and what it leaves in its arguments."""
        arrays = [rb.asarray(x, device=device) for x in self.inputs.values()]
        return [np.asarray(x.to_device("cpu")) for x in function(*arrays) + arrays]

    def compiled(self):
        if self.named is None:
            return rb.jit(self.function)
        shapes = [["n" if n == self.named else n for n in x.shape] for x in self.inputs.values()]
        specs = [rb.Spec(tuple(s), x.dtype) for s, x in zip(shapes, self.inputs.values())]
        try:
            rb.eval_shape(self.function, *specs)
        except rb.RabbetError:
            return rb.jit(self.function)
        return rb.jit(self.function).compile(*specs)

    def fault(self, device="cpu"):
        """What is wrong when it is compiled, or None."""
        with rb.config.override(backend="interpreter"):
            expected = self.results(self.function)
        try:
            actual = self.results(self.compiled(), device)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        for name, a, b in zip([*self.outputs, *self.inputs], actual, expected):
            if a.dtype != b.dtype or not np.array_equal(a, b):
                return f"{name} differs"
        return None


class _Writer:
    """It runs each line as it writes it, and so keeps only those that are valid."""

    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.pick = self.random.choice
        self.sizes = [self.pick(SIZES[:8]), self.pick(SIZES), self.pick(SIZES)]
        common = self.pick([*DTYPES, *[rb.float32] * 14, *[rb.float64] * 3])
        self.inputs = {f"v{n}": self.data(common if n < 4 else self.pick(DTYPES)) for n in range(5)}
        self.arrays = {name: rb.asarray(x) for name, x in self.inputs.items()}

    def data(self, dtype):
        shape = [self.pick(self.sizes) for _ in range(self.pick([0, 1, 2, 2, 2, 2, 3, 3, 4]))]
        while np.prod(shape) > MOST_ELEMENTS // 2:
            shape.pop()
        return np.asarray(self.rng.integers(-3 * (dtype.kind != "u"), 4, shape)).astype(dtype)

    def index(self, size, arrays):
        """Indices that only the running program knows."""
        small = [name for name, x in arrays.items() if x.size <= 200] or ["rb.arange(3)"]
        return f"({self.pick(small)}.real.astype(int) % {max(size, 1)})"

    def key(self, shape, arrays):
        def part(size):
            i = self.random.randrange(max(size, 1))
            slices = [":", ":", f"{i}:", f":{i + 1}", "1:", "::2", "::-1", f"{i}::-3", "None"]
            return self.pick([*slices, f"{i}", "-1", f"[{i}, 0, {i}]", self.index(size, arrays)])

        return ", ".join(map(part, shape[: self.pick([1, 2, 4])])) or "..."

    def filled(self, template, arrays, first=None):
        names = list(arrays)
        a = first or self.pick([v for v in names + names[-2:] * 3 if arrays[v].size > 4] + names)
        x = arrays[a]
        alike = [name for name in names if arrays[name].dtype == x.dtype]
        b, axis = self.pick(alike), self.random.randrange(max(x.ndim, 1))
        parts = {"a": a, "b": b, "c": self.pick(alike), "any": self.pick(names), "x": axis}
        parts |= {"n": self.pick(self.sizes), "k": self.pick([1, 2, 3]), "side": self.pick([0, 1])}
        parts |= {"key": self.key(x.shape, arrays), "dtype": self.pick(DTYPES)}
        parts["index"] = self.index(x.shape[axis] if x.ndim else 1, arrays)
        if "{f}" in template:
            parts["f"] = self.body(SMOOTH, arrays | {"p": x})
        if "{g}" in template:
            parts["g"] = self.body(SMOOTH + EXACT, arrays | {"p": x, "q": arrays[b]})
        if "rb.grad" in template or template in ROUNDED:
            assert x.dtype in (rb.float32, rb.float64)
        return template.format(**parts)

    def body(self, templates, arrays):
        """Two operations on p, one after the other."""
        text = "p"
        for _ in range(2):
            value = _value(text, arrays)
            outer = self.filled(self.pick(templates), arrays | {"it": value}, "it")
            text = re.sub(r"\bit\b", f"({text})", outer)
        _value(text, arrays)
        return text

    def line(self):
        """A template gets many tries, or those that take any operands would crowd out the rest."""
        while True:
            template = self.pick(self.pick([SMOOTH] * 5 + [EXACT, ROUNDED, WRITES] + [HIGHER] * 2))
            for _ in range(15):
                with contextlib.suppress(rb.RabbetError, AssertionError):
                    return self.line_from(template)

    def line_from(self, template):
        text = self.filled(template, self.arrays)
        if template in WRITES:
            exec(text, SCOPE | self.arrays)
            return text
        data = np.asarray(_value(text, self.arrays))
        wide = data.astype(complex).real
        assert np.isfinite(wide).all() and (data.dtype.kind in "iu" or (abs(wide) < 2**20).all())
        if template in ROUNDED or (wide != wide.round()).any():
            assert (abs(wide % 1 - 0.5) > 0.01).all() and data.dtype not in dtypes.HALF
            text = f"rb.round({text})"
        if (abs(wide) > 15).any():
            text = f"({text}) % 7"
        name = f"v{len(self.arrays)}"
        self.arrays[name] = _value(text, self.arrays)
        return f"{name} = {text}"


def _value(text, arrays):
    value = eval(text, SCOPE | arrays)
    assert value.size <= MOST_ELEMENTS
    return value


def generated(seed):
    writer = _Writer(seed)
    with rb.config.override(backend="interpreter"):
        lines = [writer.line() for _ in range(writer.pick([3, 6, 10, 16]))]
    made = list(writer.arrays)[len(writer.inputs) :]
    unused = [v for v in made if sum(bool(re.search(rf"\b{v}\b", line)) for line in lines) == 1]
    outputs = [v for v in made if v in unused or writer.random.random() < 0.2]
    return Program(writer.inputs, lines, outputs, writer.pick([None, None, writer.sizes[1]]))


def _smaller(program):
    """Programs with one thing less: an output, a line, or a line whose result becomes an input."""
    inputs, lines, outputs, named = program
    if named is not None:
        yield program._replace(named=None)
    for name in outputs:
        yield program._replace(outputs=[other for other in outputs if other != name])
    for number, line in reversed(list(enumerate(lines))):
        rest, made = lines[:number] + lines[number + 1 :], re.match(r"(v\d+) = ", line)
        if not made or not re.search(rf"\b{made[1]}\b", " ".join(rest + outputs)):
            yield program._replace(lines=rest)
        else:
            head = Program(inputs, lines[: number + 1], [made[1]], None)
            with rb.config.override(backend="interpreter"):
                value = head.results(head.function)[0]
            yield program._replace(inputs=inputs | {made[1]: value}, lines=rest)
    for name in inputs:
        if not re.search(rf"\b{name}\b", " ".join(lines + outputs)):
            yield program._replace(inputs={v: x for v, x in inputs.items() if v != name})


def shrunk(program, device="cpu"):
    """A program that still fails, and from which nothing more can be taken."""
    while smaller := next((p for p in _smaller(program) if p.fault(device)), None):
        program = smaller
    return program


def assert_compiles_rightly(seed, device="cpu"):
    program = generated(seed)
    if program.fault(device):
        program = shrunk(program, device)
        raise AssertionError(f"seed {seed}: {program.fault(device)}\n{program}")
