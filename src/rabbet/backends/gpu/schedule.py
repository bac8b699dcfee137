"""From a graph to a job for each step. CUDA and OpenCL share all of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rabbet.backends.gpu import attention, loops, sorting, windows
from rabbet.backends.gpu.kernel import Job, Kernel
from rabbet.backends.gpu.launch import Traits
from rabbet.backends.gpu.matmul import matmul
from rabbet.backends.gpu.persistent import PersistentJob, in_persistent_blocks, is_persistent
from rabbet.backends.gpu.scatter import scatter
from rabbet.base import dtypes
from rabbet.base.settings import config
from rabbet.base.sizes import at_most, greatest
from rabbet.graph.nodes import Graph, Node
from rabbet.graph.values import Type
from rabbet.kernels.evaluate import can_evaluate
from rabbet.passes.pipeline import optimize
from rabbet.schedule.buffers import Storage
from rabbet.schedule.kinds import Capabilities, Layout
from rabbet.schedule.plan import plan
from rabbet.schedule.steps import Call, Loop, Matmul, Product, Step, bodies, leaves, walk

# Gives a job to a vendor's library, and tells whether it did.
Offload = Callable[[Job, Step], bool]

_GENERATORS: dict[str, tuple[Callable[[Job, Any], None], Layout]] = {
    "conv": (windows.convolve, "dense"),
    "conv_input": (windows.convolve, "dense"),
    "conv_weight": (windows.weight_gradient, "dense"),
    "max_pool": (windows.max_pool, "strided"),
    "sum_pool": (windows.sum_windows, "strided"),
    "unpool": (windows.sum_windows, "strided"),
    "attention": (attention.forward, "strided"),
    "attention_backward": (attention.backward, "strided"),
    "sort": (sorting.sort, "dense"),
    "argsort": (sorting.sort, "dense"),
    "arg_top_k": (sorting.sort, "dense"),
    "first_occurrence": (sorting.first_occurrence, "dense"),
    "searchsorted": (sorting.search, "dense"),
}


def _operands_of(node: Node) -> Layout | None:
    real = all(var.dtype not in dtypes.COMPLEX for var in node.inputs)
    name = node.primitive.name
    if name.startswith("conv") and node.outputs[0].dtype in dtypes.INTEGER:
        return None  # the tiles are for floats
    return _GENERATORS[name][1] if real and name in _GENERATORS else None


def _takes_epilogue(node: Node) -> bool:
    """Not a gradient's convolutions: what follows those is better fused with a reduction."""
    return node.primitive.name == "conv" and _operands_of(node) is not None


class Schedule:
    """`steps` are those that run as a whole, and `jobs` has all but those that the host runs.

    The status word holds the number of the check that failed, from 1 on, and the value at fault.
    """

    def __init__(
        self, graph: Graph, reusable: Mapping[int, int], traits: Traits, offload: Offload
    ) -> None:
        device = Capabilities(can_evaluate, _operands_of, traits.spare_bytes, _takes_epilogue)
        # Debug mode looks at the values between steps.
        self._persists = "blocks" not in config.disabled_passes and not config.debug
        own = {"blocks": lambda graph: in_persistent_blocks(graph, device, traits.units)}
        self.graph = optimize(graph, own if self._persists else {})
        self.plan = plan(self.graph, reusable, device)
        self.steps = list(self._wholes(self.plan.steps))
        self.checks = [step for step in self.steps if isinstance(step, Loop) and step.checks]
        self.status = Storage(Type(dtypes.int64, (2,)), "status").whole() if self.checks else None
        self.jobs: dict[Step, Job] = {}
        self.nbytes = self.plan.nbytes
        for step in self.steps:
            if not isinstance(step, Call) or _operands_of(step.node) is not None:
                self.jobs[step] = job = self._job(step, traits, offload)
                self.nbytes = greatest(self.nbytes, job.end)
        self.kernels = [p for job in self.jobs.values() for p in job.parts if isinstance(p, Kernel)]

    def _wholes(self, steps: Sequence[Step]) -> Iterator[Step]:
        for step in steps:
            if not bodies(step) or (self._persists and is_persistent(step)):
                yield step
            else:
                for body in bodies(step):
                    yield from self._wholes(body)

    def _job(self, step: Step, traits: Traits, offload: Offload) -> Job:
        inner = list(leaves([step]))
        written = [view.storage for leaf in inner for _, view in leaf.writes]
        status = self.status if any(map(_must_heed_checks, inner)) else None
        start = self.nbytes if at_most(self.nbytes, 2 * traits.spare_bytes) else self.plan.nbytes
        settings = traits, self.plan.arena, start, status, written
        if bodies(step):
            persistent = PersistentJob(*settings, step)
            persistent.run([step], self._generate)
            return persistent
        job = Job(*settings)
        if any(0 not in view.shape for _, view in step.writes) and not offload(job, step):
            self._generate(job, step)
        return job

    def _generate(self, job: Job, step: Step) -> None:
        if isinstance(step, Matmul):
            matmul(job, step)
            return
        if isinstance(step, Call | Product):
            _GENERATORS[step.node.primitive.name][0](job, step)
            return
        assert isinstance(step, Loop)
        roles = {axis.role for axis in step.axes}
        if step.checks:
            loops.checked(job, step, self.checks.index(step) + 1)
        elif "ordered" in roles:
            scatter(job, step)
        elif any(expr.kind == "total" for expr in walk(value for _, value in step.inner)):
            loops.running(job, step)
        elif any(expr.kind == "total" for expr in step.expressions()) or "reduced" in roles:
            loops.reduced(job, step)
        else:
            loops.pointwise(job, step)


def _must_heed_checks(step: Step) -> bool:
    """After a failed check, any other step only makes values that nothing will look at."""
    if any(view.storage.role == "input" for _, view in step.writes):
        return True
    indexes = isinstance(step, Loop) and any(
        e.kind == "load" and e.operands for e in step.expressions()
    )
    return indexes or (isinstance(step, Loop) and bool(step.checks))
