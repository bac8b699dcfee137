"""The first half of a call path: whether the arguments and guards are as a program expects."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rabbet.arrays.core import Array
from rabbet.base import trees
from rabbet.base.dtypes import complex128
from rabbet.base.trees import Structure
from rabbet.jit import operands
from rabbet.jit.attributes import Place
from rabbet.jit.operands import Miss
from rabbet.jit.signature import Form, Identity, Signature, attributes_key, static_key
from rabbet.jit.staging import Staged, is_slice

MISS = object()
_MOST_PAIRED = 8  # containers that are cheaper to compare in pairs than to make a set of


def _children(box: Any, structure: Structure) -> list[Any]:
    children, around = trees.open_node(box)
    if around.keys != structure.keys or around.extra != structure.extra:
        raise Miss
    return children


_NAMES = {
    "MISS": MISS,
    "MISMATCH": (Miss, AttributeError, LookupError, ValueError),
    "Array": Array,
    "children": _children,
    "attributes_key": attributes_key,
    "static_key": static_key,
    "is_slice": is_slice,
    "is_number": operands.is_python_number,
}


def listed(names: Any) -> str:
    return "".join(f"{name}, " for name in names)


class Checker:
    """Writes the checks of a call path, which return MISS where one fails.

    In the text, `a3` is a leaf of the arguments, `t3` a container of theirs, and `p3` the array in
    an attribute.
    """

    def __init__(self, staged: Staged, signature: Signature, forms: list[Form]) -> None:
        self.staged, self.signature, self.forms = staged, signature, forms
        self.lines, self.indent = ["def call(t1, kwargs):"], " "
        self.namespace: dict[str, Any] = dict(_NAMES)
        self.constants: dict[int, str] = {}
        self.boxes, self.leaf_count = ["(t1, kwargs)"], 0
        self.handles = {i: f"a{n}" for i, n in enumerate(staged.leaves) if forms[n] is Form.ARRAY}
        self.kinds: list[Structure] = [signature.structure]  # of the boxes
        self.places: dict[Place, str] = {}
        # The inputs that the function got stand-ins for.
        self.plain = [i for i in self.handles if staged.leaves[i] not in staged.parameters]
        self.plain += staged.places()
        for i, x in enumerate(staged.captured, len(staged.leaves)):
            self.handles[i] = self.place(x) if isinstance(x, Place) else self.constant(x)
        for place in staged.kept_places():
            self.place(place)
        self.writes = {o: i for o, i in staged.writes.items() if i in self.handles}

    def constant(self, thing: Any) -> str:
        name = self.constants.setdefault(id(thing), f"k{len(self.constants)}")
        self.namespace[name] = thing
        return name

    def place(self, place: Place) -> str:
        return self.places.setdefault(place, f"p{len(self.places)}")

    def held_in(self, place: Place) -> str:
        indices = "".join(f"[{self.constant(index)}]" for index in place.indices)
        return f"{self.constant(place.attributes)}[{self.constant(place.name)}]{indices}"

    def looks(self) -> list[str]:
        return [f"{name} = {self.held_in(place)}" for place, name in self.places.items()]

    def add(self, *lines: str) -> None:
        self.lines += [self.indent + line for line in lines]

    def miss_if(self, condition: str) -> None:
        self.add(f"if {condition}: return MISS")

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.add(header)
        self.indent += " "
        self.add("pass")
        yield
        self.indent = self.indent[:-1]

    @contextmanager
    def checking(self) -> Iterator[None]:
        with self.block("try:"):
            yield
        self.add("except MISMATCH: return MISS")

    def check(self, versioned: Any, version: list[object]) -> None:
        """Take the arguments apart, and check all but the arrays' types."""
        positional, named = self.signature.structure.children
        with self.checking():
            self.kinds.append(positional)
            self.boxes.append("t1")
            self.unpack_children("t1", positional)
            self.kinds.append(named)
            self.boxes.append("kwargs")
            self.unpack_children("kwargs", named)
            known = self.constant(versioned)
            self.miss_if(f"{self.constant(version)}[0] is not {known}.seen and not {known}.hold()")
            for guard in self.staged.guards:
                if not guard.versioned:
                    self.add(*guard.code(self.constant))
            self.check_identities()
            self.check_containers()
            self.check_aliases()

    def unpack_children(self, box: str, structure: Structure) -> None:
        kind, names = structure.kind, []
        position = len(self.lines)
        for child in structure.children:
            names.append(self.unpack(child))
        inside = self.lines[position:]
        del self.lines[position:]
        if hasattr(kind, "_tree_unflatten") or (issubclass(kind, dict) and kind is not dict):
            self.add(f"[{listed(names)}] = children({box}, {self.constant(structure)})")
        elif not issubclass(kind, tuple | list | dict):
            # Only a dataclass whose dict has other names than before needs the longer look.
            own = f"getattr({box}, '__dict__', None)"
            self.add(
                f"if (names := {own}) and names.keys() != {self.constant({*structure.keys})}: "
                f"children({box}, {self.constant(structure)})"
            )
            for name, field in zip(names, structure.keys):
                self.add(f"{name} = getattr({box}, {self.constant(field)})")
        elif not names:
            self.miss_if(box)
        elif kind is dict:
            keys = self.constant(list(structure.keys))
            self.miss_if(f"[*{box}] != {keys}")
            if any(type(key) is not str for key in structure.keys):
                self.miss_if(
                    f"static_key((*{box},)) != {self.constant(static_key(structure.keys))}"
                )
            self.add(f"{listed(names)}= {box}.values()")
        else:
            self.miss_if(f"len({box}) != {len(names)}")
            self.add(f"{listed(names)}= {box}")
        self.lines += inside

    def unpack(self, structure: Structure) -> str:
        """Write the checks of a subtree, and give the name that they expect it under."""
        if structure.kind is None:
            self.leaf_count += 1
            return self.check_leaf(self.leaf_count - 1)
        if structure.kind is type(None):
            name = f"none{len(self.lines)}_{len(self.boxes)}_{self.leaf_count}"
            self.miss_if(f"{name} is not None")
            return name
        name = f"t{len(self.boxes)}"
        self.boxes.append(name)
        self.kinds.append(structure)
        self.miss_if(f"type({name}) is not {self.constant(structure.kind)}")
        self.unpack_children(name, structure)
        return name

    def check_leaf(self, n: int) -> str:
        name, key = f"a{n}", self.signature.leaves[n]
        if self.forms[n] is Form.NUMBER:
            exact = "complex" if key.dtype == complex128 else "float"
            self.miss_if(
                f"type({name}) is not {exact} and "
                f"not (is_number({name}) and isinstance({name}, {exact}))"
            )
        elif n in self.staged.parameters:
            self.check_parameter(n)
        elif self.forms[n] is Form.ARRAY:
            self.miss_if(f"type({name}) is not Array")
        elif self.forms[n] is not Form.STATIC:
            pass
        elif isinstance(key, Identity):
            self.miss_if(f"{name} is not {self.constant(key.get)}() or {name} is None")
        elif key[0] in (int, str, bool):
            kind, value = map(self.constant, key)
            self.miss_if(f"type({name}) is not {kind} or {name} != {value}")
        else:
            self.miss_if(f"static_key({name}) != {self.constant(key)}")
        return name

    def check_parameter(self, n: int) -> None:
        name, (kind, attributes, _) = f"a{n}", self.staged.parameters[n]
        self.miss_if(f"type({name}) is not {self.constant(kind)}")
        if [key for key, _ in attributes] == ["_requires_grad"] and not kind.__dictoffset__:
            trainable = attributes[0][1] == static_key(True)
            self.miss_if(f"{name}._requires_grad is not {trainable}")
        else:
            self.miss_if(f"attributes_key({name}) != {self.constant(attributes)}")

    def check_identities(self) -> None:
        """That the Parameters are those of the trace, or else that they are tied as those were."""
        parameters = self.staged.parameters
        for n, identity in zip(parameters, self.signature.parameters):
            self.miss_if(f"a{n} is not {self.constant(identity.get)}()")
        if self.staged.anonymous and len(parameters) > 1:
            firsts = sorted({likeness.first for likeness in parameters.values()})
            self.miss_if(f"len({{{listed(f'id(a{n})' for n in firsts)}}}) != {len(firsts)}")
            for n in parameters.keys() - firsts:
                self.miss_if(f"a{n} is not a{parameters[n].first}")

    def check_containers(self) -> None:
        """That containers are one another, or the function's own, just where they were."""
        staged, alike = self.staged, defaultdict(list)
        kinds = set(map(type, staged.reached.values()))
        for n, (box, structure) in enumerate(zip(self.boxes, self.kinds)):
            if n in staged.ties:
                self.miss_if(f"{box} is not {self.boxes[staged.ties[n]]}")
            elif n in staged.shared:
                self.miss_if(f"{box} is not {self.constant(staged.reached[staged.shared[n]])}")
            elif box != "kwargs" and not issubclass(structure.kind, tuple):
                alike[structure].append(box)
                if structure.kind in kinds:
                    self.miss_if(f"id({box}) in {self.constant(staged.reached)}")
        for boxes in alike.values():
            if 1 < len(boxes) <= _MOST_PAIRED:
                self.miss_if(" or ".join(map(" is ".join, itertools.combinations(boxes, 2))))
            elif len(boxes) > 1:
                self.miss_if(f"len({{{listed(f'id({box})' for box in boxes)}}}) != {len(boxes)}")

    def check_aliases(self) -> None:
        """The conditions of `Staged.entangled`, and that slices come where slices came."""
        staged, plain = self.staged, [self.handles[i] for i in self.plain]
        written, ids = [i for i in self.writes.values() if i in self.plain], staged.entangled_ids()
        if written or ids:
            self.add(*self.looks())
        if plain and ids:
            self.miss_if(" or ".join(f"id({a}) in {self.constant(ids)}" for a in plain))
        if written:
            names = [self.handles[i] for i in written]
            others = sorted(set(plain).difference(names))
            captured = self.constant(frozenset(map(id, staged.captured)))
            self.add(f"ids = {{{listed(f'id({name})' for name in names)}}}")
            self.miss_if(f"len(ids) != {len(names)} or not ids.isdisjoint({captured})")
            self.miss_if(f"not ids.isdisjoint(({listed(f'id({name})' for name in others)}))")
            for i, name in zip(written, names):
                self.miss_if(f"is_slice({name}) != {i in staged.slices}")
