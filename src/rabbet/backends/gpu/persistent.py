"""Scans as persistent kernels: a block runs through all the steps, with barriers between them.

A launch costs more than a small step does. Where a scan's rows are independent, each block takes
some of them. A scan that is small enough runs in one block whatever it does.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

from rabbet.backends.gpu.kernel import VECTOR, Job, Kernel, power_of_two
from rabbet.backends.gpu.launch import Traits
from rabbet.backends.gpu.loops import count_of
from rabbet.base.dtypes import DType, uint8
from rabbet.base.sizes import Dim, ceil_div, estimate, greatest, least, substitute
from rabbet.graph.nodes import Graph
from rabbet.graph.values import Type
from rabbet.primitives import costs
from rabbet.primitives.blocks import block_count
from rabbet.primitives.control import scan
from rabbet.schedule.arena import aligned
from rabbet.schedule.blocks import Rows, split_scans
from rabbet.schedule.buffers import Storage, StridedView
from rabbet.schedule.kinds import Capabilities, Kind, kind_of
from rabbet.schedule.steps import Blocks, Loop, Matmul, Product, Scan, Step, leaves

# About what one block does in the time of a launch, in elements or multiplications.
_WORTH_A_LAUNCH = 32_768
_FEWEST_THREADS = 32


def in_persistent_blocks(graph: Graph, device: Capabilities, units: int) -> Graph:
    """Split the scans that are better run in one kernel."""

    def block_size(rows: Rows) -> Dim | None:
        nodes = list(rows.node.params["body"].walk())
        kinds = [kind_of(node, device) for node in nodes if node.primitive is not scan]
        if {Kind.CALL, Kind.CHECK, Kind.CONTROL}.intersection(kinds):
            return None
        if any(map(device.takes_epilogue, nodes)):
            return None
        size = greatest(ceil_div(rows.total, units), 1)
        launches = 1 + sum(kind is not Kind.MAP for kind in kinds)
        whole = sum(estimate(costs.multiply_adds(n)) // 2 or costs.points(n) for n in nodes)
        work = whole // max(1, min(estimate(rows.total), units))
        return size if work <= _WORTH_A_LAUNCH * launches else None

    return split_scans(graph, device, block_size)


def _points(loop: Step) -> int:
    assert isinstance(loop, Loop)
    return estimate(count_of(loop.axes) * (loop.a.shape[-1] if isinstance(loop, Matmul) else 1))


def _can_be_a_phase(step: Step) -> bool:
    if isinstance(step, Scan):
        return all(map(_can_be_a_phase, step.body))
    return isinstance(step, Loop) and not step.checks and type(step) is not Product


def is_persistent(step: Step) -> bool:
    if not isinstance(step, Scan) or not _can_be_a_phase(step):
        return isinstance(step, Blocks)
    points = list(map(_points, leaves([step])))
    return sum(points) <= _WORTH_A_LAUNCH // 2 * len(points)


class PersistentJob(Job):
    """Each kernel that a generator asks for becomes a phase of one, which each block runs whole."""

    one_block = True

    def __init__(
        self,
        traits: Traits,
        arena: Storage,
        start: Dim,
        status: StridedView | None,
        written: Collection[Storage],
        step: Step,
    ) -> None:
        super().__init__(traits, arena, start, status, written)
        most = max(map(_points, leaves([step])), default=1)
        self.threads = self.busy = power_of_two(
            max(most // VECTOR, _FEWEST_THREADS), traits.threads
        )
        blocks = block_count(step.total, step.size) if isinstance(step, Blocks) else 1
        self._whole = k = Kernel(self, "scan", blocks, self.threads)
        self._number = k.number
        self._largest = {step.rows: step.size} if isinstance(step, Blocks) else {}
        self.parts.append(k)
        if isinstance(step, Blocks):
            rows = least(step.size, step.total - k.number * step.size)
            k.names[step.number], k.names[step.rows] = k.index(k.number), k.index(rows)
            each = aligned(step.nbytes)
            step.scratch.base = self.temporary(Type(uint8, (blocks * each,)))
            step.scratch.offset = k.number * each

    def block_size(self, wanted: Dim) -> int:
        return self.threads

    @contextmanager
    def kernel(self, name: str, blocks: Dim, threads: int) -> Iterator[Kernel]:
        k = self._whole
        with k.loop(blocks) as k.number:
            yield k
        k.barrier()

    def scratch(self, dtype: DType, *shape: Dim) -> StridedView:
        room = super().scratch(dtype, self._whole.blocks, *substitute(shape, self._largest))
        return room.row(self._number)._replace(shape=shape)

    def run(self, steps: Sequence[Step], generate: Callable[[Job, Step], None]) -> None:
        k = self._whole
        for step in steps:
            if isinstance(step, Scan):
                with k.loop(step.length) as turn:
                    k.names[step.counter] = k.index(
                        step.length - 1 - turn if step.reverse else turn
                    )
                    self.run(step.body, generate)
            elif isinstance(step, Blocks):
                self.run(step.body, generate)
            else:
                generate(self, step)
