"""Writing a program. Each statement is run as it is written, and kept only if it is valid."""

import contextlib
import itertools
import math
import random

import numpy as np
from support.edges import DTYPES
from support.programs import layers
from support.programs import statements as forms
from support.programs.program import Program, finite, names_in, run, small_and_whole
from support.programs.scope import COMPILED, EAGER, UnsoundError, numbers, require

import rabbet as rb
from rabbet.base import dtypes

SIZES = [1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 31, 33, 48, 64, 70, 130]
MOST_ELEMENTS = 40_000
INVALID = (rb.RabbetError, UnsoundError)
_PRODUCTS = [*forms.PRODUCTS, layers.narrow_product, layers.narrow_product]
_ARRAYS = [forms.ARITHMETIC, forms.REDUCTIONS, _PRODUCTS, forms.VIEWS, forms.INDEXING]
# The families of statements that a program is mostly made of.
_THEMES = {
    "arrays": [*_ARRAYS, *_ARRAYS, forms.SMOOTH, forms.EMPTY],
    "rows": [*[forms.CELLS] * 10, *[forms.SMOOTH] * 3, *_ARRAYS],
    "images": [*[layers.IMAGES] * 12, forms.ARITHMETIC, forms.SMOOTH, *_ARRAYS],
    "heads": [*[[layers.attention]] * 6, forms.PRODUCTS, forms.SMOOTH, *_ARRAYS],
}


def _listed(names):
    return f"({''.join(f'{name}, ' for name in names).rstrip()})"


def _defined(name, parameters, body, results):
    return [f"def {name}({parameters}):", *(f"    {line}" for line in [*body, f"return {results}"])]


class Writer:
    def __init__(self, seed):
        self.random = random.Random(repr(seed))
        self.rng, self.pick = np.random.default_rng(seed), self.random.choice
        self.theme = self.pick(["arrays"] * 4 + ["rows"] * 3 + ["images"] * 2 + ["heads"])
        self.families = _THEMES[self.theme]
        self.exact = self.chance({"arrays": 0.8, "heads": 0}.get(self.theme, 0.3))
        self.sizes = [self.pick(SIZES[:8]), self.pick(SIZES), self.pick(SIZES)]
        self.sizes += [0] * self.chance(0.1)
        floats = [*[rb.float32] * 14, *[rb.float64] * 5, rb.float16, rb.bfloat16]
        dtype = self.pick(floats + DTYPES * (self.exact and self.theme == "arrays"))
        shapes = [self._shape() for _ in range(4 if self.theme == "arrays" else 1)]
        self.named = self.pick([None, None, self.pick([*shapes[0][:1], *shapes[0], None])])
        self.numbers, self.inputs, self.specs = itertools.count(), {}, {}
        names = [self.new_input(shape, dtype) for shape in shapes]
        if self.exact and self.theme == "arrays":
            names.append(self.new_input(self._shape(), self.pick(DTYPES)))
        self.arrays = {name: rb.asarray(self.inputs[name]) for name in names}
        self.frozen, self.written, self.within = set(), set(), []
        # The blocks that the next statements are, each inside the one before, as in training.
        self.planned = [self._gradient] * (self.theme != "arrays" and self.chance(0.6))
        if self.theme == "rows":
            self.planned += [self._scan, *self.pick([[]] * 6 + [[self._cond], [self._scan]])]

    def chance(self, probability):
        return self.random.random() < probability

    def _shape(self):
        pick, few = self.pick, [1, 2, 3, 4, self.sizes[-1] and 2]
        while True:
            if self.theme == "images":
                space = [pick([3, 4, 6, 7, 8, 12, 13, 18]) for _ in range(pick([1, 2, 2, 2, 3]))]
                shape = [pick(few), pick([1, 2, 3, 4, 6, 8, 12, 16, 17, 32, 32, 40, 70]), *space]
            elif self.theme == "heads":
                shape = [
                    *(pick(few) for _ in range(pick([0, 1, 2, 2]))),
                    *self.sizes[self.pick([0, 1, 1]) :][:2],
                ]
            else:
                ranks = [2, 2, 2, 3] if self.theme == "rows" else [0, 1, 2, 2, 2, 2, 3, 3, 4]
                shape = [pick(self.sizes) for _ in range(pick(ranks))]
            if math.prod(shape) <= MOST_ELEMENTS // 2:
                return shape

    def name(self, letter="v"):
        return f"{letter}{next(self.numbers)}"

    def new_input(self, shape, dtype, terms=1):
        require(math.prod(shape) <= 4 * MOST_ELEMENTS)
        if self.exact or dtype not in dtypes.FLOAT:
            most = 3 if terms == 1 else 1
            data = self.rng.integers(-most * (dtype.kind != "u"), most + 1, shape)
        else:
            data = self.rng.standard_normal(shape) / max(terms, 1) ** 0.5
        self.inputs[name := self.name()] = np.asarray(data).astype(dtype)
        self.specs[name] = rb.Spec(tuple("n" if n == self.named else n for n in shape), dtype)
        return name

    def value(self, name):
        return self.arrays[name] if name in self.arrays else rb.asarray(self.inputs[name])

    def _free(self, lines):
        """The arrays that some lines take from outside."""
        return [name for name in names_in(*lines) if name in self.arrays or name in self.inputs]

    def tried(self, lines, names, checked=True):
        """The values that some lines give to these names."""
        free = self._free(lines)
        if self.named is not None:

            def traced(arrays):
                scope = run(lines, COMPILED, arrays)
                return {name: scope[name] for name in names}

            self.specs |= rb.eval_shape(traced, {name: self.specs[name] for name in free})
        seen = (small_and_whole if self.exact else finite) if checked else None
        scope = run(lines, EAGER, {name: self.value(name) for name in free}, seen)
        require(all(scope[name].size <= 4 * MOST_ELEMENTS for name in names))
        return {name: scope[name] for name in names}

    def _operands(self):
        names = [name for name, x in self.arrays.items() if x.size <= MOST_ELEMENTS]
        require(names)
        rich = [name for name in names if self.arrays[name].size > 4]
        return forms.Operands(self, self.pick(names + rich + rich[-1:] * len(names) * 2))

    def _filled(self, form, operands):
        try:
            return form(operands) if callable(form) else form.format_map(operands)
        except (IndexError, ValueError):  # the array has too few axes for this form
            raise UnsoundError from None

    def _assignment(self, form):
        operands, name = self._operands(), self.name()
        inexact = callable(form) or form in forms.SMOOTH
        require(operands.type in dtypes.FLOAT or (self.exact and not inexact))
        text = self._filled(form, operands)
        require("vmap" not in self.within or not ("random" in text or "dropout" in text))
        if inexact and self.exact:
            text = f"whole({text})" if callable(form) else f"whole(({text}) * 7)"
        value = self.tried([f"{name} = {text}"], [name], checked=False)[name]
        require(value.size <= MOST_ELEMENTS)
        require(value.size or 0 in operands.shape or self.chance(0.5))
        largest = abs(numbers(value)).max(initial=0)
        require(largest < 2**20 or value.dtype.kind in "iu")
        if self.exact and largest > 15:
            text, value = f"({text}) % 7", value % 7
        elif not self.exact and value.dtype in dtypes.FLOAT and largest > 12:
            text, value = f"({text}) / {largest // 3}", value / float(largest // 3)
        self.arrays[name] = small_and_whole(value) if self.exact else value
        return [f"{name} = {text}"]

    def _write(self, form):
        operands = self._operands()
        require(operands.a not in self.frozen)
        self.tried(lines := [self._filled(form, operands)], [])
        self.written.add(operands.a)
        return lines

    def statement(self):
        """A form gets many tries, or those that take any operands would crowd out the rest."""
        for _ in range(20):
            blocks = [self._gradient] * 4 + [self._scan] * (8 if self.theme == "rows" else 3)
            blocks += [self._vmap, self._vmap, self._cond, self._while, self._checkpoint, self._jvp]
            if self.planned or self.chance([0.3, 0.2, 0.1, 0][len(self.within)]):
                with contextlib.suppress(*INVALID):
                    return (self.planned.pop(0) if self.planned else self.pick(blocks))()
            family = self.pick([*self.families, forms.WRITES] + [forms.INTEGRAL] * 2 * self.exact)
            form = self.pick(family)
            for _ in range(8):
                with contextlib.suppress(*INVALID):
                    return (self._write if family is forms.WRITES else self._assignment)(form)
        return []

    def _body(self, kind, **given):
        """Some statements, what they make, and what they take. The writer is left as it was."""
        before = self.arrays, self.frozen
        self.arrays = given | {name: x.copy() for name, x in self.arrays.items()}
        self.frozen = self.frozen | {*(given if kind in ("scan", "while", "cond") else self.arrays)}
        self.within.append(kind)
        count = self.pick([1, 2, 3, 4] if kind in ("scan", "while") else [1, 1, 2, 3])
        lines = [line for _ in range(count) for line in self.statement()]
        self.within.pop()
        made = {v: x for v, x in self.arrays.items() if v not in before[0] and v not in given}
        self.arrays, self.frozen = before
        require(made)
        return lines, made, [name for name in self._free(lines) if name not in given]

    def _ends(self, lines, made):
        """What nothing else reads, and a few more."""
        words = " ".join(lines)
        return [v for v in made if v not in names_in(words.replace(v, "", 1)) or self.chance(0.15)]

    def _some(self, names, probability):
        require(names)
        return [name for name in names if self.chance(probability)] or [self.pick(names)]

    def _floats(self, names):
        return [name for name in names if self.value(name).dtype in dtypes.FLOAT]

    def _called(self, lines, call, count, rounded=False, first=0):
        """The lines and a call of `count` results, of which those before `first` may be unused."""
        names = [self.name() for _ in range(count)]
        if rounded and self.exact:
            call = f"[whole(y) % 7 for y in {call}]"
        lines = [*lines, f"{_listed(names)} = {call}"]
        values = self.tried(lines, names)
        self.arrays |= {name: values[name] for name in names[first * self.chance(0.3) :]}
        return lines, names

    def _gradient(self):
        lines, made, free = self._body("gradient")
        f, ends = self.name("f"), self._ends(lines, made)
        require(any(made[name].dtype in dtypes.FLOAT for name in ends))
        taken = ", ".join(by := self._some(self._floats(free), 0.8))
        call, count = f"gradients({f}, {self.pick([1, 2, 2])}, {taken})", len(ends + by)
        if self.chance(0.2):
            call, count = f"gradients(lambda {taken}: {call}, 1, {taken})", count + len(by)
        function = _defined(f, taken, lines, _listed(ends))
        lines, names = self._called(function, call, count, True, len(ends))
        if not self.within and self.chance(0.3):  # an optimizer's step
            for name, slope in zip(by, names[len(ends) :]):
                if name in self.inputs:
                    lines.append(f"{name}[...] -= {slope}" + " / 8" * (not self.exact))
                    self.arrays[name] = self.tried(lines[-1:], [name], False)[name]
                    self.written.add(name)
        return lines

    def _jvp(self):
        lines, made, free = self._body("jvp")
        ends = [name for name in self._ends(lines, made) if made[name].dtype in dtypes.FLOAT]
        f, by = self.name("f"), self._some(self._floats(free), 0.5)
        require(ends)
        tangents = [self.new_input(self.value(v).shape, self.value(v).dtype) for v in by]
        call = f"rb.jvp({f}, {_listed(by)}, {_listed(tangents)})[1]"
        return self._called(
            _defined(f, ", ".join(by), lines, _listed(ends)), call, len(ends), True
        )[0]

    def _checkpoint(self):
        lines, made, free = self._body("checkpoint")
        f, ends, taken = self.name("f"), self._ends(lines, made), ", ".join(self._some(free, 0.5))
        function = _defined(f, taken, lines, _listed(ends))
        return self._called(function, f"rb.checkpoint({f})({taken})", len(ends))[0]

    def _stack(self, name, length, axis=0):
        """Some rows like a variable."""
        x = self.value(name)
        if length and self.chance(0.3):
            rows = [
                self.pick(["{}", "rb.flip({})", "rb.roll({}, 1)"]).format(name)
                for _ in range(length)
            ]
            return f"rb.stack([{', '.join(rows)}], {axis})"
        if not axis and self.chance(0.15):
            return f"rb.broadcast_to({name}, ({length}, *{name}.shape))"
        if not axis and x.ndim and self.chance(0.2):
            table, ids = (
                self.new_input((3, x.shape[-1]), x.dtype),
                self.new_input((length, *x.shape[:-1]), rb.int32),
            )
            return f"{table}[{ids} % 3]"
        return self.new_input((*x.shape[:axis], length, *x.shape[axis:]), x.dtype)

    def _length(self):
        return self.pick(
            [1, 2, 2, 3, 3, 4, 5] * 3 + [0] + [self.named] * 8 * (self.named in range(9))
        )

    def _vmap(self):
        lines, made, free = self._body("vmap")
        f, ends, by = self.name("f"), self._ends(lines, made), self._some(free, 0.5)
        axes = [self.pick([0, self.random.randint(0, self.value(name).ndim)]) for name in by]
        stacks = ", ".join(map(self._stack, by, [self._length()] * len(by), axes))
        call = f"rb.vmap({f}, {_listed(axes)}, {self.pick([0, 0, -1])})({stacks})"
        return self._called(_defined(f, ", ".join(by), lines, _listed(ends)), call, len(ends))[0]

    def _updates(self, made, free):
        """Carries, and what they become: values of their types if there are any."""
        updates = {}
        for name in free:
            x = self.value(name)
            alike = [v for v, y in made.items() if (y.shape, y.dtype) == (x.shape, x.dtype)]
            if alike and self.chance(0.7):
                updates[name] = self.pick(alike + alike[-1:] * 3)
            elif self.chance(0.1):  # unchanged, or as another carry was
                updates[name] = f"like({self.pick([*updates, name])}, {name})"
        if not updates or self.chance(0.2):
            name = self._some(free, 0)[0]
            updates[name] = f"like({self.pick(list(made))}, {name})"
        for name, text in updates.items():
            if self.value(name).dtype in dtypes.FLOAT and (
                text.startswith("like") or self.chance(0.4)
            ):
                updates[name] = f"{text} % 7" if self.exact else f"rb.tanh({text})"
        return updates

    def _starts(self, carries):
        return _listed(self.pick([v] * 5 + [f"rb.zeros_like({v})"]) for v in carries)

    def _counter(self):
        self.specs[name := self.name()] = rb.Spec((), rb.int64)
        return name

    def _scan(self):
        f, t, length = self.name("f"), self._counter(), self._length()
        lines, made, free = self._body("scan", **{t: rb.asarray(1)})
        updates = self._updates(made, free)
        rows = [name for name in free if name not in updates and self.chance(0.3)]
        ys = [v for v in self._ends(lines, made) if v not in names_in(*updates.values())]
        ys += [v for v in [*made, *updates] if self.chance(0.15)]
        stacks = [self._stack(name, length) for name in rows]
        if length == self.named:
            steps = self.new_input((length,), rb.int64)
        else:
            steps = f"rb.arange({length})"
        lines = [f"{_listed(updates)}, {_listed([t, *rows])} = carry, row", *lines]
        function = _defined(f, "carry, row", lines, f"{_listed(updates.values())}, {_listed(ys)}")
        given = f"{self._starts(updates)}, {_listed([steps, *stacks])}"
        call = f"sum(rb.scan({f}, {given}, reverse={self.chance(0.3)}), ())"
        return self._called(function, call, len([*updates, *ys]), first=len(updates) * bool(ys))[0]

    def _while(self):
        require("gradient" not in self.within)
        f, t = self.name("f"), self._counter()
        lines, made, free = self._body("while", **{t: rb.asarray(1)})
        updates = self._updates(made, free)
        lines = [f"{t}, {_listed(updates)} = carry", *lines]
        function = _defined(f, "carry", lines, f"{t} + 1, {_listed(updates.values())}")
        test = f"lambda carry: carry[0] < {self._operands().integers()}.astype(int) % 4"
        call = f"rb.while_loop({test}, {f}, (rb.asarray(0), {self._starts(updates)}))[1]"
        return self._called(function, call, len(updates))[0]

    def _cond(self):
        lines, made, free = self._body("cond")
        f, g, updates = self.name("f"), self.name("f"), self._updates(made, free)
        taken, others = ", ".join(updates), _listed(updates)
        functions = _defined(f, taken, lines, _listed(updates.values()))
        if self.chance(0.5):
            lines, made, _ = self._body("cond")
            others = _listed(f"like({self.pick([*made, name])}, {name})" for name in updates)
        functions += _defined(g, taken, lines * ("like" in others), others)
        test = f"{self._operands().integers()} % 2 == {self.pick([0, 1])}"
        return self._called(functions, f"rb.cond({test}, {f}, {g}, {taken})", len(updates))[0]

    def program(self):
        with rb.config.override(backend="interpreter"):
            count = self.pick([2, 3, 5, 8] if self.theme == "arrays" else [1, 1, 2])
            lines = [line for _ in range(count) for line in self.statement()]
        outputs = self._ends(lines, [name for name in self.arrays if name not in self.inputs])
        used = names_in(*lines)
        inputs, roles = {v: x for v, x in self.inputs.items() if v in used}, {}
        for name, x in inputs.items():
            options = ["donated"] + ["scattered"] * (name not in self.written)
            options += ["captured", "constant"] * (self.named not in x.shape)
            if self.chance(0.35):
                roles[name] = self.pick(options)
        named = (
            () if self.named is None else (self.named, self.pick([0, 0, 1, 2, 9, self.named + 1]))
        )
        calls = 1 + bool(self.written & {*inputs})
        return Program(inputs, lines, outputs, self.exact, roles, named, calls)


def generated(seed):
    for attempt in itertools.count():
        with contextlib.suppress(*INVALID):
            if (program := Writer([seed, attempt]).program()).cases:
                return program
