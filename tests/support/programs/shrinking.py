"""Taking from a program whatever its fault does not need."""

import re
from dataclasses import replace

from support.programs.program import ASSIGNMENT, names_in
from support.programs.stateful import StatefulProgram
from support.programs.writer import generated


def _without(program, number, **changes):
    """The program without a statement, and without the functions that then have no use."""
    lines = program.lines[:number] + program.lines[number + 1 :]
    for start, line in reversed(list(enumerate(lines))):
        if (head := re.match(r"( *)def (f\d+)", line)) and head[2] not in names_in(
            *lines[start + 1 :]
        ):
            while len(lines) > start + 1 and lines[start + 1].startswith(head[1] + " "):
                del lines[start + 1]
            del lines[start]
    return replace(program, lines=lines, **changes)


def _simpler(program, number):
    """Programs in which a statement is gone, or has become an input or one of its operands."""
    lines, outputs = program.lines, program.outputs
    if lines[number].lstrip().startswith(("def ", "return ")):
        return
    made = ASSIGNMENT.fullmatch(lines[number])
    targets = names_in(made[2]) if made else []
    read = [name for name in targets if name in names_in(*lines[number + 1 :], *outputs)]
    if not read:
        yield _without(program, number)
        return
    if not made[1]:
        head = replace(program, lines=lines[: number + 1], outputs=read, calls=1)
        values = head.eager(head.inputs)
        yield _without(program, number, inputs=program.inputs | {v: values[v] for v in read})
    if len(targets) == 1 and not re.fullmatch(r"v\d+", made[3]):
        for name in names_in(made[3]):
            line = f"{made[1]}{made[2]} = {name}"
            yield replace(program, lines=[*lines[:number], line, *lines[number + 1 :]])


def _smaller(program):
    if len(program.outputs) > 1:
        yield from (replace(program, outputs=[name]) for name in program.outputs)
    for name in program.outputs:
        yield replace(program, outputs=[other for other in program.outputs if other != name])
    for number in reversed(range(len(program.lines))):
        yield from _simpler(program, number)
    used = names_in(*program.lines, *program.outputs)
    if not {*program.inputs} <= {*used}:
        yield replace(program, inputs={v: x for v, x in program.inputs.items() if v in used})
    for field, plain in {"roles": {}, "named": (), "calls": 1}.items():
        if getattr(program, field) != plain:
            yield replace(program, **{field: plain})


def _smaller_stateful(program):
    for number, line in reversed(list(enumerate(program.lines))):
        if not line.lstrip().startswith(("def ", "return ")):
            yield _without(program, number)
        if (made := ASSIGNMENT.fullmatch(line)) and made[3] != "c * 1":
            lines = [
                *program.lines[:number],
                f"{made[1]}{made[2]} = c * 1",
                *program.lines[number + 1 :],
            ]
            yield _without(replace(program, lines=[*lines, ""]), len(lines))
    between = program.between
    for number, line in enumerate(between):
        if line != "pass":
            yield replace(program, between=[*between[:number], "pass", *between[number + 1 :]])
    if len(between) > 1:
        yield replace(program, between=between[:-1])
    if program.taped:
        yield replace(program, taped=False)


def shrunk(program, device="cpu"):
    """A program that fails in the same way, and from which nothing more can be taken."""

    def kind(program):
        try:
            fault = program.fault(device)
        except Exception:  # the oracle's: what was taken has left no valid program
            return None
        return fault and ("differs" if fault.endswith("differs") else fault.partition(":")[0])

    wanted = kind(program)
    candidates = _smaller_stateful if isinstance(program, StatefulProgram) else _smaller
    while smaller := next((p for p in candidates(program) if kind(p) == wanted), None):
        program = smaller
    return program


def assert_compiles_rightly(seed, device="cpu", generate=generated):
    program = generate(seed)
    if program.fault(device):
        program = shrunk(program, device)
        raise AssertionError(f"seed {seed}: {program.fault(device)}\n{program}")
