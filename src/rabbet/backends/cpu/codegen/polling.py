"""Where long work looks for Ctrl-C. Short work gets no code for it.

Work is counted in `slow_cycles`. Only the calling thread can ask Python for signals. It then
sets the call's status, at which the other threads return from their tasks.
"""

import math
from collections.abc import Iterable

from rabbet.backends.cpu.codegen.kernel import Kernel
from rabbet.backends.cpu.runtime import frame
from rabbet.base.dtypes import int64
from rabbet.base.sizes import USUAL_SIZE, Dim, ceil_div, estimate, substitute, value_range
from rabbet.kernels.ir import Block, For, Function, If, Op, Reg
from rabbet.schedule.costs import slow_cycles
from rabbet.schedule.steps import Blocks, Cond, Loop, Matmul, Scan, Step

LONG = 1 << 26  # work that may take a good part of a second, if it waits for memory
BETWEEN_POLLS = 1 << 22  # work that takes a millisecond or less
_STEP = 100  # the least work of a step
SLACK = "#slack"  # what is added to the length of a strip
_STRIP = 1 << 20  # statements between two polls in a kernel
_CALL = 1 << 13  # the least that a call counts for


def work_of(steps: Iterable[Step]) -> int:
    """A rough upper bound on the work of one run. Whatever has a named size counts as long."""
    total = 0
    for step in steps:
        if type(step) is Loop or isinstance(step, Matmul):
            size = slow_cycles(step)
        elif isinstance(step, Scan):
            size = step.length * work_of(step.body)
        elif isinstance(step, Blocks):
            size = ceil_div(step.total, step.size) * work_of(step.body)
        else:
            size = sum(map(work_of, step.branches)) if isinstance(step, Cond) else BETWEEN_POLLS
        total += _STEP + estimate(size, BETWEEN_POLLS)
    return total


def poll(k: Kernel) -> None:
    k.call("rabbet_poll", k.frame)
    frame.return_if_failed(k, k.frame)


def poll_every(k: Kernel, turn: Reg, period: int) -> None:
    """Poll at least once in so many turns."""
    with k.when((turn & ((1 << max(1, period).bit_length() - 1) - 1)).eq(0)):
        poll(k)


def slack_for(caller: Kernel, work: Dim) -> Reg:
    """The argument `SLACK`, for a kernel that polls and whose `work` has named sizes."""
    return caller.select(caller.index(work) > LONG, caller.index(0), 1 << 62)


def add_polls(k: Kernel, work: Dim) -> None:
    """Let a finished kernel stop between its tasks, and between strips of its long loops.

    If named sizes make its step's `work` short after all, each loop is a single strip.
    """
    if isinstance(work, int):
        k.names[SLACK] = k.index(0)
    slack = k.resolve(SLACK)
    statements = _poll_within(k, k.entry)
    k.block, body, k.entry.statements = k.entry, k.entry.statements, []
    frame.return_if_failed(k, k.frame)
    k.entry.statements += body
    with k.when(slack.eq(0)):
        poll_every(k, k.task + 1, _STRIP // statements)


def _poll_within(k: Kernel, block: Block) -> int:
    """Gives about how many statements the block runs. More than a strip's count as a strip."""
    total = 1
    for number, statement in enumerate(block.statements):
        if isinstance(statement, Op):
            total += max(_CALL, _called(statement)) if statement.code == "call" else 1
        elif isinstance(statement, If):
            total += _poll_within(k, statement.then) + _poll_within(k, statement.otherwise)
        elif isinstance(statement, For):
            body, extent = _poll_within(k, statement.body), statement.body.extent
            bounded = not math.isinf(value_range(extent)[1])
            turns = (
                ceil_div(estimate(extent), statement.step.number or 1) if bounded else USUAL_SIZE
            )
            if turns * body > _STRIP or not bounded:
                block.statements[number] = _in_strips(k, statement, max(1, _STRIP // body))
            total += turns * body
        else:
            total += USUAL_SIZE * _poll_within(k, statement.body)
    return min(total, _STRIP)


def _called(call: Op) -> int:
    """The statements that a function runs, as far as its literal arguments tell."""
    if not isinstance(function := call.attribute, Function):
        return 1
    given = {
        p: x.number for p, x in zip(function.parameters, call.operands) if x.number is not None
    }
    values = {
        name: x for p, x in given.items() for name, reg in p.builder.names.items() if reg is p
    }

    def count(block: Block) -> int:
        total = len(block.statements)
        for loop in block.statements:
            if isinstance(loop, For):
                extent = substitute(loop.body.extent, values)
                turns = ceil_div(extent, loop.step.number or 1) if isinstance(extent, int) else 1
                total += turns * count(loop.body)
        return total

    return count(function.body)


def _in_strips(k: Kernel, loop: For, turns: int) -> For:
    """The same turns in the same order, with a poll between each so many and the next."""
    body = loop.body
    k.block = strip = Block(body.parent, body.depth, True, body.certain, assigned=body.assigned)
    first, body.certain = Reg(k, int64, 1, strip), True
    span = k.emit("mul", (loop.step, k.index(turns)), (int64, 1)) + k.resolve(SLACK)
    following = first + span
    more = following < loop.stop
    strip.statements.append(loop._replace(start=first, stop=k.select(more, following, loop.stop)))
    with k.when(more):
        poll(k)
    return For(first, loop.start, loop.stop, span, strip)
