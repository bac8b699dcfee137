"""From a graph to a job for each step. CUDA and OpenCL share all of it."""

from collections.abc import Callable, Mapping

from rabbet.backends.gpu import attention, loops, sorting, windows
from rabbet.backends.gpu.kernel import Job, Kernel
from rabbet.backends.gpu.matmul import matmul, stack_shape
from rabbet.backends.gpu.scatter import scatter
from rabbet.base import dtypes
from rabbet.base.sizes import Dim, greatest, product
from rabbet.graph.nodes import Graph, Node
from rabbet.graph.values import Type
from rabbet.kernels.evaluate import can_evaluate
from rabbet.passes.members import Device
from rabbet.passes.pipeline import optimize
from rabbet.passes.places import Storage
from rabbet.passes.plan import plan
from rabbet.passes.steps import Call, Loop, Matmul, Step, leaves, walk

# Gives a job to a vendor's library, and tells whether it did.
Offload = Callable[[Job, Step], bool]

_GENERATORS: dict[str, tuple[Callable[[Job, Call], None], str]] = {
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
    "searchsorted": (sorting.search, "dense"),
}


def _operands_of(node: Node) -> str | None:
    real = all(var.dtype not in dtypes.COMPLEX for var in node.inputs)
    name = node.primitive.name
    return _GENERATORS[name][1] if real and name in _GENERATORS else None


class Schedule:
    """`jobs` has every step that holds no others, but for those that the host runs.

    The status word holds the number of the check that failed, from 1 on, and the value at fault.
    """

    def __init__(
        self, graph: Graph, reusable: Mapping[int, int], threads: int, offload: Offload
    ) -> None:
        self.graph = optimize(graph)
        self.plan = plan(self.graph, reusable, Device(can_evaluate, _operands_of))
        self.steps = list(leaves(self.plan.steps))
        self.checks = [step for step in self.steps if isinstance(step, Loop) and step.checks]
        self.status = Storage(Type(dtypes.int64, (2,)), "status").whole() if self.checks else None
        self.jobs: dict[Step, Job] = {}
        self.nbytes = self.plan.nbytes
        for step in self.steps:
            if isinstance(step, Call) and _operands_of(step.node) is None:
                continue
            written = [place.storage for _, place in step.writes]
            job = Job(threads, self.plan.arena, self.plan.nbytes, self.status, written)
            if any(0 not in place.shape for _, place in step.writes) and not offload(job, step):
                self._generate(job, step)
            self.jobs[step], self.nbytes = job, greatest(self.nbytes, job.end)
        self.kernels = [p for job in self.jobs.values() for p in job.parts if isinstance(p, Kernel)]

    def _generate(self, job: Job, step: Step) -> None:
        if isinstance(step, Call):
            _GENERATORS[step.node.primitive.name][0](job, step)
            return
        assert isinstance(step, Loop)
        roles = {axis.role for axis in step.axes}
        if isinstance(step, Matmul):
            matmul(job, step)
        elif step.checks:
            loops.checked(job, step, self.checks.index(step) + 1)
        elif "ordered" in roles:
            scatter(job, step)
        elif any(expr.kind == "total" for expr in walk(value for _, value in step.inner)):
            loops.running(job, step)
        elif any(expr.kind == "total" for expr in step.expressions()) or "reduced" in roles:
            loops.reduced(job, step)
        else:
            loops.pointwise(job, step)


def flops_of(step: Step) -> Dim:
    """The arithmetic that a step stands for, however its kernels go about it."""
    if isinstance(step, Matmul):
        return 2 * product(stack_shape(step)) * step.a.shape[-1]
    if isinstance(step, Loop):
        operations = sum(expr.kind in ("apply", "total") for expr in step.expressions())
        return operations * loops.count_of(step.axes)
    assert isinstance(step, Call)
    name, shapes = step.node.primitive.name, [p.shape for p in step.operands + step.results]
    if name in ("conv", "conv_input", "conv_weight"):
        results, weights = {"conv": (2, 1), "conv_input": (0, 1), "conv_weight": (1, 2)}[name]
        return 2 * product(shapes[results]) * product(shapes[weights][1:])
    if name in ("attention", "attention_backward"):
        q, k, v = shapes[:3]
        depth = q[-1] + v[-1] if name == "attention" else 3 * q[-1] + 2 * v[-1]
        return 2 * product(q[:-1]) * k[-3] * depth
    return 0
