"""The Python between a caller and a program, written out for one signature.

A call path takes `(args, kwargs)`, and returns MISS, with nothing changed, unless they and the
guards are as it expects. Nothing of the user's is ever in its text: values go in as constants.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from rabbet.arrays import claims, stateful
from rabbet.arrays.handle import DONATED
from rabbet.arrays.moments import written_together
from rabbet.base import trees
from rabbet.base.ownership import COUNTS_TRUSTED, FREE_THREADED, references, shared_test
from rabbet.base.sizes import Size, is_name, substitute
from rabbet.base.trees import Structure
from rabbet.base.versions import note_writes, watched
from rabbet.graph.values import Const
from rabbet.jit import operands
from rabbet.jit.attributes import Place
from rabbet.jit.checking import Checker, listed
from rabbet.jit.host_state import host_updates
from rabbet.jit.leftovers import Origin, Source
from rabbet.jit.operands import Miss, slot_for
from rabbet.jit.placement import move
from rabbet.jit.prepacking import Prepacked
from rabbet.jit.programs import Shared
from rabbet.jit.signature import Form, Signature, form_of
from rabbet.jit.size_limits import size_check
from rabbet.jit.staging import Staged
from rabbet.jit.taped import apply_graph

Path = Callable[[tuple[Any, ...], dict[str, Any]], Any]


def _changes_outline(place: Place, new: Any) -> bool:
    old = place.attributes.get(place.name, stateful.MISSING)
    return not stateful.same_value(stateful.outline(old), stateful.outline(new))


def _numpy(leaf: Any) -> np.ndarray:
    if form_of(leaf) is not Form.NUMPY:
        raise Miss
    return np.asarray(leaf)


_NAMES = {
    "DONATED": DONATED,
    "Const": Const,
    "new": object.__new__,
    "ndarray": np.ndarray,
    "number": np.array,
    "references": references,
    "as_numpy": _numpy,
    "refill": trees.refill,
    "changes_outline": _changes_outline,
    "version": stateful.version,
    "rebuild": trees.rebuild,
    "substitute": substitute,
    "foreign": operands.foreign_value,
    "copied": operands.copied,
    "move": move,
    "Claim": claims.Claim,
    "lock": claims.lock,
    "acquisitions": claims.acquisitions,
    "live": claims.live,
    "awaited": claims.awaited,
    "values_of": claims.values_of,
    "thread_id": threading.get_ident,
    "apply_graph": apply_graph,
    "watched": watched,
    "note_writes": note_writes,
}


class Writer(Checker):
    """Writes a call path: `check`, then `run` or `run_taped`, then `finish`.

    In the text, `v3` and `d3` are an input's value and data; `r3`, `w3` and `y3` are an output's
    data, value and array.
    """

    def __init__(self, staged: Staged, signature: Signature, forms: list[Form]) -> None:
        super().__init__(staged, signature, forms)
        self.namespace |= _NAMES
        self.built = 0
        replaced = {store.place.key for store in staged.stores}
        self.rebound = [i for i, place in staged.places().items() if place.key in replaced]
        self.arrays: set[int] = set()  # the outputs that have an array by now
        self.stores: list[str] = []  # for the commit

    @contextmanager
    def locked(self, wanted: bool) -> Iterator[None]:
        if not wanted:
            yield
            return
        self.add("for _ in acquisitions: break")
        with self.block("try:"):
            yield
        self.add("finally: lock.release()")

    def load(self, claimed: list[int]) -> None:
        """Take every handle's value at one moment, when no other thread is writing `claimed`."""
        order = [*claimed, *sorted(self.handles.keys() - set(claimed))]
        if not order and not self.places:
            return
        values, handles = listed(f"v{i}" for i in order), listed(map(self.handles.get, order))
        loads = [f"v{i} = {self.handles[i]}._value" for i in order]
        with self.block("if live:"), self.block("while True:"):
            self.add(*self.looks(), f"[{values}] = values_of(({handles}), {len(claimed)})")
            # The call that this one waited for may have assigned the attributes.
            same = [f"{name} is {self.held_in(place)}" for place, name in self.places.items()]
            self.add(f"if {' and '.join(same) or True}: break")
        self.add(f"else: {'; '.join([*self.looks(), *loads])}")

    @contextmanager
    def claiming(self, claimed: list[int], overwrites: bool) -> Iterator[None]:
        """Load the values, and claim the handles that will change, as `arrays/claims.py` does."""
        if not claimed:
            with self.locked(FREE_THREADED), self.checking():
                self.load([])
            yield
            return
        handles = [self.handles[i] for i in claimed]
        written_together([self.namespace[name] for name in handles if name in self.namespace])
        self.add("claim = Claim()", f"claim.overwrites = {overwrites}")
        with self.block("try:"):
            with self.locked(True), self.checking():
                self.load(claimed)
                self.add(f"claim.handles = ({listed(handles)})")
                self.add(f"claim.values = held = ({listed(f'v{i}' for i in claimed)})")
                self.add("live[claim] = thread_id()")
                self.add("".join(f"{handle}._value = " for handle in handles) + "claim")
            yield
        with self.block("finally:"):
            with self.block("if claim in live:"):
                undo = [f"{handle}._value = held[{n}]" for n, handle in enumerate(handles)]
                self.add("; ".join([*undo, "del live[claim]"]))
            self.add("if claim in awaited: claim.hand_over()")

    def fetch(self, private: set[int], claimed: list[int]) -> list[str]:
        """Check the inputs' types, and give an expression for the data of each."""
        staged, data, places = self.staged, [], {i: n for n, i in enumerate(claimed)}
        self.add(*["sizes = {}"] * any(slot.named for slot in staged.slots))
        for i, slot in enumerate(staged.slots):
            fits, v = self.constant(slot), f"v{i}"
            data.append(f"{v}.data" if i in self.handles and not slot.named else f"d{i}")
            if i not in self.handles:
                self.fetch_foreign(i, i in private)
            elif slot.named:
                self.add(f"d{i} = {fits}.fit_named({v}, sizes)")
            elif i in private:
                # Every value is held by now, so an array given twice is seen as shared.
                shared = shared_test(f"held[{places[i]}]", names=1)
                self.add(
                    f"if {v}.checked is not {self.constant(slot.owned)} or {shared} "
                    f"or {shared_test(f'{v}.data')}:",
                    f" shared = {shared}",
                    f" {v} = {fits}.private({v}, shared)",
                )
            else:
                self.add(
                    f"if {v}.checked not in {self.constant(slot.marks)}: {v} = {fits}.fit({v})"
                )
        for size in {size for slot in staged.slots for size in slot.shape}:
            if isinstance(size, Size) and not is_name(size):
                given = f"sizes[{self.constant(repr(size))}]"
                self.miss_if(f"{given} != substitute({self.constant(size)}, sizes)")
        return data

    def fetch_foreign(self, i: int, private: bool) -> None:
        slot, n = self.staged.slots[i], self.staged.leaves[i]
        if self.forms[n] is Form.NUMBER:
            self.add(f"d{i} = number(a{n})")
            return
        array = f"a{n} if type(a{n}) is ndarray else as_numpy(a{n})"
        self.add(f"d{i} = {self.constant(slot)}.borrow({array}{', sizes' * slot.named})")
        if private:
            self.add(f"d{i} = copied(d{i})")

    def run(self, shared: Shared, run: Callable[..., list[Any]]) -> None:
        staged, program = self.staged, shared.program
        self.constant(shared)  # The program lives as long as the path does.
        donated = [i for i in sorted(staged.donated) if i in self.handles]
        claimed = list(dict.fromkeys([*donated, *self.writes.values(), *self.rebound]))
        kept = {o: i for o, i in program.in_place.items() if i in self.handles}
        overwrites = bool(kept) and COUNTS_TRUSTED
        with self.claiming(claimed, overwrites):
            self.prepare_stores(claimed, {i: o for o, i in kept.items()} if overwrites else {})
            with self.checking():
                data = self.fetch(set(program.in_place.values()), claimed)
            for i, slot in enumerate(staged.slots):
                if slot.device not in (staged.device, "cpu"):  # Programs upload host data.
                    data[i] = f"move({data[i]}, {self.constant(staged.device)})"
            sizes = listed(f"sizes[{self.constant(name)}]" for name in program.size_names)
            if check := size_check(staged.graph, program.size_names):
                self.add(f"{self.constant(check)}(({sizes}))")
            if program.prologue:
                weights = listed(f"v{i}" for i in program.prologue.inputs)
                results_for = self.constant(Prepacked(program.prologue).results)
                self.add(f"prepacked = {results_for}(({weights}))")
                data.append("*prepacked")
            if kept:
                self.add(f"if watched: note_writes(({listed(data[i] for i in kept.values())}))")
            hosted = host_updates(staged)
            for o, update in hosted.items():
                given = listed(data[i] for i in update.inputs)
                self.add(f"[r{o}] = {self.constant(update.shared)}.program.run(({given}), ())")
            outputs = range(len(staged.graph.outputs))
            results = listed("_" if o in kept or o in hosted else f"r{o}" for o in outputs)
            self.add(*[f"w{o} = new(Const)" for o in outputs if o not in kept])
            if claimed or self.stores:
                # Python looks for signals after a call, but not after a step of an iterator. From
                # here until the last write there is no call, so Ctrl-C cannot come between them.
                given = f"(({listed(data)}),), (({sizes}),)"
                self.add(f"[[{results}]] = map({self.constant(run)}, {given})")
            else:
                self.add(f"[{results}] = {self.constant(run)}(({listed(data)}), ({sizes}))")
            for o in outputs:
                if o in kept:
                    self.add(f"w{o} = v{kept[o]}")
                else:
                    self.fill(o, "cpu" if o in hosted else staged.device)
            self.commit(donated, claimed, overwrites)

    def prepare_stores(self, claimed: list[int], overwritten: dict[int, int]) -> None:
        """Make what the attributes are to hold, so that the commit needs no call."""
        for i in self.rebound:
            name, old = self.handles[i], f"held[{claimed.index(i)}]"
            if (o := overwritten.get(i)) in self.staged.successors():
                # Where the old array has another name, one more hold on its value gets that copied.
                # The handle is in the attribute, in a local variable and in the claim.
                shared = shared_test(self.held_in(self.staged.places()[i]), names=2)
                self.add(f"s{i} = {old} if {shared} else None")
                old = f"s{i} or w{o}"
            self.stores.append(f"{name}._value = {old}")
        for place, tree, origins in self.staged.stores:
            value = self.build(tree, iter(origins), self.stores)
            own, name = self.constant(place.attributes), self.constant(place.name)
            if place.is_buffer:
                changes = "True"
            elif tree.kind is None and origins[0][0] is Origin.OUTPUT:
                changes = f"type({own}.get({name})) is not Array"
            else:
                changes = f"changes_outline({self.constant(place)}, {value})"
            self.built += 1
            self.add(f"c{self.built} = {changes} and object()")
            self.stores += [f"{own}[{name}] = {value}", f"version[0] = c{self.built} or version[0]"]

    def fill(self, o: int, source: str) -> None:
        staged, type = self.staged, self.staged.graph.outputs[o].type
        device = staged.slots[self.writes[o]].device if o in self.writes else staged.device
        slot = slot_for(type, device)
        self.constant(slot)  # Its marks mean something only while it lives.
        data = f"r{o}" if device == source else f"move(r{o}, {self.constant(device)})"
        mark = "None" if slot.named else self.constant(slot.owned)
        self.add(f"w{o}.data = {data}; w{o}.weak = {type.weak}; w{o}.checked = {mark}")

    def commit(self, donated: list[int], claimed: list[int], overwrites: bool) -> None:
        """End the claim. It is one line, so that not even a debugger lets another thread in."""
        stores = self.stores + [f"{self.handles[i]}._value = DONATED" for i in donated]
        stores += [f"{self.handles[i]}._value = w{o}" for o, i in self.writes.items()]
        if stores:
            with self.locked(not overwrites):
                self.add("; ".join(stores + ["del live[claim]"] * bool(claimed)))

    def run_taped(self) -> None:
        """Run as one operation of the tapes, which keep the inputs, so nothing is donated."""
        staged, values = self.staged, []
        claimed = list(dict.fromkeys([*self.writes.values(), *self.rebound]))
        with self.claiming(claimed, False):
            self.prepare_stores(claimed, {})
            with self.checking():
                self.add(*[f"u{i} = v{i}" for i in self.handles])
                data = self.fetch(set(), [])
            for i, slot in enumerate(staged.slots):
                value = f"u{i}" if i in self.handles else f"foreign(a{staged.leaves[i]})"
                if slot.device != staged.device and slot.type.size != 1:
                    value = f"Const(move({data[i]}, {self.constant(staged.device)}))"
                values.append(value)
            sizes = "sizes" if any(slot.named for slot in staged.slots) else "{}"
            results = listed(f"w{o}" for o in range(len(staged.graph.outputs)))
            graph = self.constant(staged.graph)
            self.add(f"[{results}] = apply_graph({graph}, ({listed(values)}), {sizes})")
            for o, i in self.writes.items():
                if (home := staged.slots[i].device) != staged.device:
                    self.add(f"w{o} = Const(move(w{o}.data, {self.constant(home)}), w{o}.weak)")
            self.commit([], claimed, False)

    def build(
        self, structure: Structure, origins: Iterator[Source], later: list[str] | None = None
    ) -> str:
        """Write what makes a tree, and give an expression for it.

        Before the program has run, `later` takes the lines that give the arrays their values.
        """
        kind = structure.kind
        if kind is None:
            origin, what = next(origins)
            if origin is Origin.OUTPUT:
                if what not in self.arrays:
                    self.arrays.add(what)
                    self.add(f"y{what} = new(Array)")
                    (self.add if later is None else later.append)(f"y{what}._value = w{what}")
                return f"y{what}"
            if origin is Origin.ATTRIBUTE:
                return self.places[what]
            if origin is Origin.CONSTANT:
                return self.constant(what)
            return f"a{what}" if origin is Origin.LEAF else self.boxes[what]
        parts = [self.build(child, origins, later) for child in structure.children]
        if kind is dict:
            pairs = [f"{self.constant(key)}: {part}" for key, part in zip(structure.keys, parts)]
            made = f"{{{listed(pairs)}}}"
        elif kind in (tuple, list):
            made = f"({listed(parts)})" if kind is tuple else f"[{listed(parts)}]"
        else:
            made = f"rebuild({self.constant(structure)}, [{listed(parts)}])"
        self.built += 1
        self.add(f"b{self.built} = {made}")
        return f"b{self.built}"

    def finish(self, name: str) -> Path:
        (returned, changes), origins = self.staged.tree.children, iter(self.staged.origins)
        result = self.build(returned, origins)
        for n, contents in zip(changes.keys, changes.children):
            self.add(f"refill({self.boxes[n]}, {self.build(contents, origins)})")
        self.add(f"return {result}")
        # Named as a file of this package, so that searches for the user's line pass over it.
        exec(compile("\n".join(self.lines), f"{__file__}<{name!a}>", "exec"), self.namespace)
        return self.namespace.pop("call")
