"""Programs that use Modules, optimizers and captured state, and are called again and again.

All their arrays have one type, so any statement may stand anywhere. What varies is who else has a
name for an array when it is assigned or written, and what the caller changes between calls.
"""

import dataclasses
import itertools
import random
import warnings

import numpy as np
from support.programs.scope import COMPILED, EAGER

import rabbet as rb
from rabbet import nn, optim

# Arrays that are never written in place, and those that are. A loop or a branch gives an attribute
# that it assigns an array of its own, so only the former are assigned there.
ASSIGNED = ["m.h", "m.g", "m.inner.h", "n.h"]
WRITTEN = ["x", "c", "m.total", "n.total", "table['a']"]
PARAMETERS = ["m.w", "m.inner.w", "p['a']", "p['b']"]
OTHERS = ["m.seen", "m.pair[0]", "m.pair[1]", "box.field", "box.extra", "d['h']"]
EXPRESSIONS = [
    *("rb.tanh({a} + {b})", "rb.sin({a} * {b})", "({a} - {b}) / 2", "rb.roll({a}, 1) * m.scale"),
    *("rb.tanh(m.linear({a}))", "m.inner({a})", "n({a})", "rb.cos({a}) * box.shift"),
    *("{a}.at[k % 3].set({b}[0])", "rb.sin({a} * {w})", "rb.tanh({w} + {a})"),
]
ASSIGNMENTS = [
    *("{h} = {new}", "{h} = {new}", "{h} = {name}", "{h}, {g} = {g}, {h}", "{h} = {g} = {new}"),
    *("m.seen = {new}", "m.pair = ({new}, m.pair[0])", "m.pair = ({name}, {new})"),
]
WRITES = ["{t}[...] = {new}", "{t}[k % 3] = {a}[1]", "{t}[...] *= 0.5", "m.total += rb.sin({a})"]
DRAWS = ["{h} = m.dropout({a})", "{h} = m.norm(rb.stack([{a}, {b} + 3, {a} - 3]))[0]"]
OUTERMOST = ["m.total = {new}", "m.total = {t}", "n.total, m.total = m.total, n.total"]
OUTERMOST += ["m.w = {new}", "d['h'] = {new}", "box.extra = {new}", "d['h'], {h} = {h}, d['h']"]
BETWEEN_CALLS = [
    *("pass", "pass", "m.h = fresh()", "m.g = m.h", "n.h = m.inner.h", "m.scale = -m.scale"),
    *("m.total = fresh()", "m.total = c", "n.total = m.total", "x = m.total", "x = fresh()"),
    *("c[0] = 2", "m.train(not m.training)", "m.w.requires_grad = not m.w.requires_grad"),
    *("p['b'] = p['a']", "p['a'] = m.w", "p['b'].requires_grad = False", "box.shift = 0.25"),
    *("optimizer.lr = 0.05", "m.kept = None", "m.pair = (fresh(), m.h)", "d = {'h': m.g}"),
]
OPTIMIZERS = ["SGD(m, lr=0.1)", "SGD(m, lr=0.1, momentum=0.5)", "AdamW(m, lr=0.1, eps=0.01)"]


class Cell(nn.Module):
    def __init__(self, fresh):
        super().__init__()
        self.w, self.h, self.total = nn.Parameter(fresh()), fresh(), fresh()

    def forward(self, x):
        before = self.h
        self.h = rb.tanh(before * self.w + x)
        return (self.h - before) / 2


@dataclasses.dataclass
class Box:
    field: rb.Array
    shift = 1.0

    def __post_init__(self):
        self.extra = -self.field


def _world(optimizer):
    """The variables that a program and its caller share."""
    rng = np.random.default_rng(0)
    rb.random.seed(0)

    def fresh():
        return rb.asarray(rng.standard_normal(3))

    m, n = Cell(fresh), Cell(fresh)
    m.inner, m.g, m.pair, m.scale = Cell(fresh), fresh(), (fresh(), fresh()), 0.5
    m.linear, m.norm = nn.Linear(3, 3, dtype=rb.float64), nn.BatchNorm1d(3, dtype=rb.float64)
    m.dropout = nn.Dropout(0.5)
    m.register_buffer("seen", fresh())
    world = {"m": m, "n": n, "c": fresh(), "table": {"a": fresh()}, "fresh": fresh}
    world |= {"x": fresh(), "box": Box(fresh()), "d": {"h": fresh()}}
    world |= {"p": {"a": nn.Parameter(fresh()), "b": nn.Parameter(fresh())}}
    return world | {"optimizer": eval(optimizer, vars(optim) | world)}


@dataclasses.dataclass
class StatefulProgram:
    lines: list[str]
    between: list[str]  # what the caller does after each call
    optimizer: str = OPTIMIZERS[0]
    taped: bool = False  # whether it is called under an eager `grad`

    def __str__(self):
        heading = [f"# optim.{self.optimizer}", *["# it is called under grad"] * self.taped]
        return "\n".join([*heading, *self.lines, *(f"# then {line}" for line in self.between)])

    def _results(self, scope):
        """What each call returns and leaves, and at the end, the arrays that the caller kept."""
        caller = _world(self.optimizer)
        m, n, found = caller["m"], caller["n"], {}
        names = scope | {name: caller[name] for name in ("m", "c", "table", "optimizer")}
        exec("\n    ".join(["def program(x, k, n, p, box, d):", *self.lines]), names)
        function, live = scope["rb"].jit(names["program"]), m.state_dict()

        def call(k, *_):
            results = function(caller["x"], rb.asarray(k), n, *map(caller.get, ("p", "box", "d")))
            return sum(map(rb.sum, [*results, m.h])), results

        for k, line in enumerate(self.between):
            given = rb.grad(call, 1, has_aux=True) if self.taped else call
            found[f"result {k}"] = rb.tree.map(rb.Array.copy, given(k, m))
            now = {name: eval(name, caller) for name in ASSIGNED + WRITTEN + PARAMETERS + OTHERS}
            now |= live if scope is COMPILED else m.state_dict()
            now["m.kept"] = getattr(m, "kept", None)
            found |= {f"{name} {k}": rb.tree.map(rb.Array.copy, x) for name, x in now.items()}
            if k % 2:  # At the other calls, memory is free to be reused.
                found |= {f"the old {name} {k}": now[name] for name in ASSIGNED}
            del now
            exec(line, caller)
        return {name: list(map(np.array, rb.tree.leaves(tree))) for name, tree in found.items()}

    def fault(self, device="cpu"):
        """What is wrong when it is compiled, or None."""
        with rb.config.override(backend="interpreter"):
            expected = self._results(EAGER)
        try:
            with warnings.catch_warnings(action="error", category=rb.RabbetWarning):
                warnings.filterwarnings("ignore", ".* has been recompiled")
                actual = self._results(COMPILED)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        for name, wanted in expected.items():
            if not _agree(actual[name], wanted):
                return f"{name} differs"
        return None


def _agree(got, wanted):
    shapes = [x.shape for x in got] == [x.shape for x in wanted]
    return shapes and all(np.allclose(a, b, 1e-7, 1e-8) for a, b in zip(got, wanted))


class Writer:
    def __init__(self, seed):
        self.random, self.numbers = random.Random(f"stateful {seed}"), itertools.count()
        self.pick, self.variables, self.within = self.random.choice, [], []
        self.taped = self.random.random() < 0.15

    def _inside(self, *kinds):
        return any(kind in self.within for kind in kinds)

    def _array(self):
        return self.pick(
            [*self.variables[-2:] * 6, *self.variables, *ASSIGNED * 2, *WRITTEN, *OTHERS]
        )

    def _new(self):
        # Calling a Cell changes it, which rows may not do.
        calls = ("m.inner(", "n(") * self._inside("vmap")
        form = self.pick([form for form in EXPRESSIONS if not form.startswith(calls)])
        return form.format(a=self._array(), b=self._array(), w=self.pick(PARAMETERS))

    def _name(self):
        return self.pick([*self.variables, *ASSIGNED, "m.pair[0]"])

    def _define(self, text):
        self.variables.append(name := f"v{next(self.numbers)}")
        return f"{name} = {text}"

    def statement(self):
        if self.random.random() < [0.4, 0.25, 0.15, 0][len(self.within)]:
            blocks = [self._scan, self._cond, self._call, self._call, self._gradient, self._vmap]
            blocks += [self._while] * (not self._inside("gradient") and not self.taped)
            return self.pick(blocks + [self._train] * 3 * (not self.within))()
        choice = self.random.random()
        if choice < 0.1 and not self._inside("cond", "while"):
            return [f"m.kept = ({self._new()})[: {self.pick([1, 2, 3]) if not self.within else 3}]"]
        if choice < 0.4 or self._inside("vmap"):
            return [self._define(self.pick([self._new(), self._name()]))]
        if choice < 0.45:
            return [f"old = m.seen; m.seen = {self._new()}; {self._define('old - m.seen')}"]
        forms = [*ASSIGNMENTS * 2, *WRITES, *DRAWS, *OUTERMOST * (not self.within)]
        h, g = self.random.sample(ASSIGNED, 2)
        fields = {"new": self._new(), "name": self._name(), "t": self.pick(WRITTEN)}
        return [self.pick(forms).format(h=h, g=g, a=self._array(), b=self._array(), **fields)]

    def _function(self, kind, parameters, returned="{}"):
        """A function's name and its lines. Where `parameters` has a `{}`, it takes an array."""
        before, name = list(self.variables), f"f{next(self.numbers)}"
        self.variables += [given := f"v{next(self.numbers)}"] * ("{}" in parameters)
        self.within.append(kind)
        body = [line for _ in range(self.pick([1, 2, 2, 3])) for line in self.statement()]
        body.append(f"return {returned.format(self._new())}")
        self.within.pop()
        self.variables = before
        return name, [f"def {name}({parameters.format(given)}):", *(f"    {x}" for x in body)]

    def _scan(self):
        f, lines = self._function("scan", "{}, row", "(y := {}) + row / 4, y")
        rows = f"(rb.arange({self.pick([1, 2, 3])}.0),)"
        call = f"rb.scan(lambda carry, rows: {f}(carry, *rows), {self._new()}, {rows})"
        return [*lines, self._define(f"(r := {call})[0] + r[1].mean(0)")]

    def _while(self):
        f, lines = self._function("while", "t, {}", "t + 1, {}")
        test, start = "lambda carry: carry[0] < k % 3", f"(rb.asarray(0), {self._new()})"
        return [*lines, self._define(f"rb.while_loop({test}, lambda c: {f}(*c), {start})[1]")]

    def _cond(self):
        (f, first), (g, second) = (self._function("cond", "{}") for _ in range(2))
        call = f"rb.cond(k % {self.pick([2, 3])} == 0, {f}, {g}, {self._new()})"
        return [*first, *second, self._define(call)]

    def _call(self):
        transform = self.pick(["rb.checkpoint", "rb.jit", "ruled"])
        f, lines = self._function("call", "" if transform == "ruled" else "{}")
        return [*lines, self._define(f"{transform}({f})({self._new()})")]

    def _vmap(self):
        rows = f"rb.stack([{self._new()}, {self._new()}])"
        f, lines = self._function("vmap", "{}", "[{}]")
        return [*lines, self._define(f"rb.vmap({f}, (0,), 0)({rows})[0].mean(0)")]

    def _gradient(self):
        if self.random.random() < 0.5:
            f, lines = self._function("gradient", "{}", "({}).sum()")
            return [*lines, self._define(f"rb.tanh(rb.grad({f})({self._new()}))")]
        f, lines = self._function("gradient", "p", "({} * p['b']).sum()")
        return [*lines, self._define(f"rb.tanh(sum(rb.grad({f})(p).values()))")]

    def _train(self):
        f, lines = self._function("gradient", "m", "(m.inner(m.linear({})) * m.w).sum()")
        return [*lines, f"optimizer.step(rb.grad({f})(m))"]

    def program(self):
        lines = [line for _ in range(self.pick([3, 4, 6, 8])) for line in self.statement()]
        lines.append(f"return [{', '.join(f'{name} * 1' for name in ['x', *self.variables])}]")
        between = [self.pick(BETWEEN_CALLS) for _ in range(4)]
        return StatefulProgram(lines, between, self.pick(OPTIMIZERS), self.taped)


def stateful_program(seed):
    return Writer(seed).program()
