"""Templates of statements on arrays. Each field is a property of `Operands`."""

import math
from functools import cached_property

from support.edges import DTYPES
from support.programs.scope import require

import rabbet as rb

ARITHMETIC = [
    *("{a} + {b}", "{a} * {b}", "{a} - {b} * {c}", "{a} * 2 + 1", "-{a}", "F.relu({a})"),
    *("rb.where({b} > 0, {a}, {c})", "{a} * {a}", "{a} + {row}", "{a} * {twin} + {twin}"),
    *("rb.maximum({a}, {b})", "abs({a})", "rb.clip({a}, 0, 2)", "rb.stop_gradient({a}) * {b}"),
    *("{a} * ({flags} != {k0})", "rb.where({flags} > {k0}, {a}, {twin})", "{a} * {constant}"),
    *("{a} + {constant}", "rb.where({flags} == {k0}, {a}, {k0})"),
    "{a} + {a}.sum({x}, keepdims=True)",
    *("{a} - {a}.min({x}, keepdims=True)", "{a}.cumsum({x})", "rb.roll({a}, {k}, {x})"),
]
REDUCTIONS = [
    *("{a}.sum({x})", "{a}.sum()", "{a}.sum((0, -1))", "({a} * {b}).sum({x})", "{a}.max({x})"),
    *("{a}.argmax({x})", "{a}.argmin()", "{a}.any({x})", "rb.sign({a}).prod({x})"),
    *("{scalar} + ({a} * {twin}).sum()", "rb.sort({a}, {x})"),
    *("rb.top_k({a}, {k}, {x}).values", "rb.top_k({a}, {k0}, {x}, mode='smallest').indices"),
]
PRODUCTS = [
    *("{a} @ {b}", "{a} @ {b}.mT", "{a}.mT @ {b}", "{a} @ {b} + {c}", "({a} @ {weight}).mT"),
    *("{a} @ {weight}", "{a} @ {square} + {row}", "{a} @ {stack}", "{a}.mT @ {twin}"),
    *("F.relu({a} @ {square} + {twin})", "rb.concat([{a}, {twin}], -1) @ {tall}"),
    *("({a} @ {tall}.T)[..., {half}]", "{a} @ {row}", "{row} @ {a}.mT", "{a}[..., None] * {row}"),
    "rb.einsum('...ij,...kj->...ki', {a}, {twin})",
    *("sparse({entries}, {n}, {a}.shape[-2]) @ {a}", "{a} @ sparse({entries}, {a}.shape[-1], {n})"),
    "sparse({entries}, {a}.shape[0], {a}.shape[-2])[{lines}] @ {a}",
    "sampled(sparse({entries}, {a}.shape[0], {a}.shape[0]), {a}, {twin}.T)",
]
VIEWS = [
    *("{a}.T", "rb.moveaxis({a}, {x}, 0)", "{a}.reshape(-1)", "{a}.reshape(-1, {n})"),
    *(
        "{a}.reshape({a}.shape[::-1])",
        "{a}.reshape(*{a}.shape[:1], math.prod({a}.shape[1:]))",
        "{a}[:, None] * {b}",
    ),
    *("rb.broadcast_to({a}, ({n}, *{a}.shape))", "rb.flip({a}, {x})", "rb.tril({a})"),
    *("rb.concat([{a}, {b}], {x})", "rb.concat([{a} + 1, {a}, {b} * 2], {x})", "{a}.diagonal()"),
    *("rb.stack([{a}, {b}], {x})", "rb.repeat({a}, {k}, {x})", "rb.tile({a}, {k})"),
    *("rb.pad({a}, {k})", "rb.pad({a}, 1, 'reflect')", "rb.diff({a}, 1, {x})", "{a}[..., {half}]"),
    *("rb.concat([{a}[..., :{k0}], {twin}[..., {k0}:]], -1)", "{constant}"),
]
EMPTY = [
    *("rb.concat([1 - {a}[{nothing}], {a}], {x})", "({a}[{nothing}] * 2).sum({x})"),
    "{a}[{nothing}]",
    *(
        "{a}[..., :0] @ {weight}[:0]",
        "{a}.at[{nothing}].add(1)",
        "rb.ones_like({a}[{nothing}]) + 1",
    ),
    "rb.broadcast_to({constant}[..., :0], {a}[..., :0].shape) + {a}[..., :0]",
]
INDEXING = [
    *("{a}[{key}]", "{a}[{key}]", "{a}[{key}] + {b}", "{a}.take({index}, {x})"),
    *("{a}.at[{key}].set({b})", "{a}.at[{key}].add({a}[{key}])", "{a}.at[{key}].add({b})"),
    *("{a}.at[{key}].set(1)", "{a}.at[{key}].set({a}[{key}] * 2)", "{a}.at[:-1].set({a}[1:])"),
    *("{a}.at[{key}].max({b})", "{a}.at[{place}].set({part})", "{a}.at[{place}].add({part})"),
    *("{a}[{place}] * {part}", "{a} + {looked_up}", "{looked_up} @ {square} + {row}"),
    *("rb.take_along_axis({a}, rb.argsort({a}, {x}), {x})", "{a}[rb.arange({a}.shape[0]), {each}]"),
    "{a}.at[rb.arange({a}.shape[0]), {each}].add({a}[:, 0])",
    *("{a} * {sparse_rows}", "F.embedding_bag({picks}[None], {a}, mode='max', padding_idx=0)"),
    "(lambda ids: F.embedding_bag(ids, {a}, rb.minimum(rb.asarray([0, 0, 1]), ids.shape[0]), "
    "mode='sum', sparse=True))({picks})",
]
# These would lose a real number's meaning, or widen it.
INTEGRAL = [
    *("{a}.astype('{dtype}')", "{a}.astype({any}.dtype) + {any}", "{a} < {b}", "{a} // 2"),
    *(
        "{a} ^ {b}",
        "{a} << 1",
        "{a} + rb.arange({a}.size).reshape({a}.shape)",
        "{a} + {typed}",
        "{a} % 3",
    ),
    *("({a} + {typed}) * ({any}.sum() != {typed})", "{a} + rb.random.integers(3, size={a}.shape)"),
]
# These leave the whole numbers.
SMOOTH = [
    *("rb.tanh({a})", "rb.exp({a} / 8)", "F.softmax({a}, {x})", "{a}.mean({x})", "{a}.var({x})"),
    *("F.layer_norm({a}, {a}.shape[-1:], {row}, {row})", "F.log_softmax({a}, {x})", "F.gelu({a})"),
    *("F.sigmoid({a}) * {twin}", "rb.tanh({a} @ {square} + {twin})", "{a} / ({twin} ** 2 + 1)"),
    *("{a} - {a}.mean(0)", "F.rms_norm({a}, {a}.shape[-1:])", "F.dropout({a}, 0.5)"),
    "F.embedding({picks}, {a}.copy(), max_norm=1.5, scale_grad_by_freq=True, sparse=True)",
    *("F.cross_entropy({a}, {each})", "rb.cumulative_prod(rb.cos({a}), axis={x})"),
    *("S.erfc({a}) + S.ndtr({twin})", "S.erfcx({a} * {a}) * S.log_ndtr({twin})"),
    "S.erfinv(rb.sin({a}) / 2) + S.erfcinv(1 + rb.cos({twin}) / 2) * S.ndtri(S.expit(rb.sin({a})))",
    *("S.gammaln({a} * {a} + 1) + S.digamma({twin} * {twin} + 1)", "S.logsumexp({a}, {x})"),
    "S.polygamma({k0}, {a} * {a} + 1)",
    "rb.linalg.solve_triangular(rb.tanh({square}) / 64, {a}.mT, upper=True, unit_diagonal=True)",
]
# As in a recurrent network's step, these keep a shape, so that they can make a carry.
CELLS = [
    *("rb.concat([{a}, {twin}], -1) @ {tall}", "rb.concat([{twin}, {a}], -1) @ {tall} + {row}"),
    *(
        "(r := {a} @ {tall}.T)[..., :{a}.shape[-1]] * r[..., {a}.shape[-1]:]",
        "{a} * {twin} + {row}",
    ),
    *("{a} @ {square} + {twin} @ {square}", "{a} + {looked_up} @ {square}", "{a}.cumsum(-1)"),
    *("{a}.at[{place}].set({part})", "{a}.at[{place}].add({a}[{place}] * {part})", "F.relu({a})"),
    *("rb.where({flags} != {k0}, {a}, {twin}) * ({flags} != {k0})", "{a} - {a}.sum(0) * {scalar}"),
]
WRITES = [
    *("{a}[{key}] = {b}", "{a}[...] += {b}", "{a}[...] = rb.flip({a}, {x})", "{a}[{key}] *= 2"),
    *("{a}[{place}] = {part}", "rb.copyto({a}, {twin})", "{a}[...] = {a}.T", "{a}[1:] = {a}[:-1]"),
    "{a}[...] -= {twin}",
]
_INTEGERS = [rb.int8, rb.int8, rb.uint8, rb.int16, rb.int32, rb.int64, rb.int64, rb.bool]


class Operands:
    """What one statement works on. A field that is cached is the same wherever it appears."""

    def __init__(self, writer, a):
        self.writer, self.pick, self.arrays = writer, writer.pick, writer.arrays
        self.a, self.shape, self.type = a, self.arrays[a].shape, self.arrays[a].dtype

    def __getitem__(self, field):
        return getattr(self, field)

    def among(self, test):
        return [name for name, x in self.arrays.items() if test(x)]

    def of_shape(self, *shape, terms=1):
        """An old array, a new input, or a view of one. `terms` of it will be summed."""
        old = self.among(lambda x: (x.shape, x.dtype) == (shape, self.type))
        if old and self.writer.chance(0.6 if terms == 1 else 0.2):
            return self.pick(old)
        ways = [(shape, "{}")] * 6 + [(shape[::-1], "{}.T")]
        if shape:
            ways += [((*shape[:-1], 2 * shape[-1]), "{}[..., ::2]"), (shape, "{}[::-1]")]
            ways += [((*shape[1:], shape[0]), "rb.moveaxis({}, -1, 0)")]
        stored, text = self.pick(ways)
        return text.format(self.writer.new_input(stored, self.type, terms))

    def integers(self, *shape):
        old = self.among(lambda x: x.shape == shape and x.dtype.kind in "biu")
        if old and self.writer.chance(0.7):
            return self.pick(old)
        return self.writer.new_input(shape, self.pick(_INTEGERS))

    def within(self, axis, name):
        """Indices that only the running program knows."""
        require(self.shape[axis])
        return f"({name}.real.astype(int) % {self.a}.shape[{axis}])"

    def _index(self, axis):
        usable = "biufc" if self.writer.exact else "biu"
        small = self.among(lambda x: x.size <= 200 and x.dtype.kind in usable)
        return self.within(axis, self.pick(small) if small else self.integers(self.n))

    @cached_property
    def key(self):
        def part(axis):
            i = self.writer.random.randrange(max(self.shape[axis], 1))
            slices = [":", ":", f"{i}:", f":{i}", f":{i + 1}", "1:", "::2", "::-1", f"{i}::-3"]
            return self.pick(
                [*slices, "None", f"{i}", "-1", f"[{i}, 0, {i}]", None]
            ) or self._index(axis)

        return ", ".join(map(part, range(len(self.shape))[: self.pick([1, 2, 4])])) or "..."

    @cached_property
    def constant(self):
        shape = f"{self.a}.shape[{self.pick([0, 0, -1, 1])}:]"
        counted = f"(rb.arange({self.a}.size) % 3).astype('{self.type}').reshape({self.a}.shape)"
        return self.pick([f"rb.full({shape}, {self.k0}, dtype='{self.type}')"] * 3 + [counted])

    @property
    def looked_up(self):
        rows = self.pick([2, 3, 7])
        table = self.of_shape(rows, self.shape[-1])
        return f"{table}[{self.integers(*self.shape[:-1])}.astype(int) % {rows}]"

    @property
    def sparse_rows(self):
        table = self.of_shape(self.n, self.shape[-1])
        ids = f"{self.integers(*self.shape[:-1])}.astype(int) % {self.n}"
        return f"F.embedding({ids}, {table}, sparse=True)"

    @property
    def entries(self):
        """A sparse matrix's format, values, rows and columns. The oracle's matrix is dense."""
        require(len(self.shape) >= 2)
        count = self.pick(self.writer.sizes)
        parts = self.of_shape(count, terms=count), self.integers(count), self.integers(count)
        return ", ".join([repr(self.pick(["csr", "coo"])), *parts])

    def _matrix(self, *shape):
        return self.of_shape(*shape, terms=shape[-2])

    b = cached_property(lambda self: self.pick(self.among(lambda x: x.dtype == self.type)))
    c = property(b.func)
    any = cached_property(lambda self: self.pick(list(self.arrays)))
    twin = property(lambda self: self.of_shape(*self.shape))
    row = property(lambda self: self.of_shape(self.shape[-1]))
    scalar = property(lambda self: self.of_shape())
    weight = property(lambda self: self._matrix(self.shape[-1], self.n))
    square = property(lambda self: self._matrix(self.shape[-1], self.shape[-1]))
    tall = property(lambda self: self._matrix(2 * self.shape[-1], self.shape[-1]))
    stack = property(lambda self: self._matrix(*self.shape[:-2], self.shape[-1], self.n))
    half = property(
        lambda self: self.pick([":{}", "{}:"]).format(math.ceil(self.shape[-1] / self.k))
    )
    flags = property(lambda self: self.integers(*self.shape[self.pick([0, -1, 9]) :]))
    x = cached_property(lambda self: self.writer.random.randrange(max(len(self.shape), 1)))
    nothing = cached_property(lambda self: ":, " * self.x + ":0")
    lines = property(lambda self: self.within(0, self.integers(self.k)))
    index = property(lambda self: self._index(self.x))
    place = cached_property(lambda self: ":, " * self.x + self.within(self.x, self.integers()))
    part = property(lambda self: self.of_shape(*self.shape[: self.x], *self.shape[self.x + 1 :]))
    picks = property(lambda self: self.within(0, self.integers(self.n)))
    each = property(lambda self: self.within(1, self.integers(self.shape[0])))
    n = cached_property(lambda self: self.pick(self.writer.sizes))
    k = cached_property(lambda self: self.pick([1, 2, 3]))
    k0 = cached_property(lambda self: self.pick([0, 0, 1, 2]))
    dtype = property(lambda self: self.pick(DTYPES))
    typed = property(lambda self: f"rb.asarray({self.k0}, dtype='{self.dtype}')")
