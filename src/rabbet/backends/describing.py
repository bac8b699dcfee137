"""A plan in words, for `rb.explain`, `rb.profile` and debug mode."""

from collections import Counter

from rabbet.backends.protocol import KernelInfo
from rabbet.base.sizes import Dim, estimate
from rabbet.primitives.costs import VIEWS
from rabbet.schedule.plan import Plan
from rabbet.schedule.steps import Call, Loop, Matmul, Product, Step, bodies, leaves


def info_of(step: Step, number: int, place: str, flops: Dim) -> KernelInfo:
    """Operations are reported as if each named size were 1."""
    inner = list(leaves([step]))
    nodes = [node for leaf in inner for node in leaf.nodes]
    work = [n for n in nodes if n.inputs and n.primitive not in VIEWS] or nodes
    counts = Counter(node.primitive.name for node in work if node.inputs)
    names = " ".join(name if count == 1 else f"{name}×{count}" for name, count in counts.items())
    if isinstance(step, Call | Product) and not isinstance(step, Matmul):
        kind = step.node.primitive.name
        shape = ", ".join(str(var.type) for var in step.node.inputs)
    elif bodies(step):
        kind, shape = "scan", f"{len(inner)} steps in one kernel"
    else:
        assert isinstance(step, Loop)
        roles = {axis.role for axis in step.axes} - {"free"}
        kind = "matmul" if isinstance(step, Matmul) else "reduce" if "reduced" in roles else "loop"
        shape = "×".join(f"{a.size}{'' if a.role == 'free' else '*'}" for a in step.axes) or "1"
        shape += f" over {step.a.shape[-1]}*" if isinstance(step, Matmul) else ""
    made = step.nodes[0].outputs if bodies(step) else [var for var, _ in step.writes]
    results = ", ".join(str(var.type) for var in made)
    source = next((node.source for node in work if node.source), None)
    summary = f"{shape}: {names or 'copy'} -> {results}"
    return KernelInfo(f"{kind}_{number}", summary, place, estimate(flops, 1), source)


def memory_of(plan: Plan, nbytes: Dim) -> str:
    """`nbytes` is the arena's size with what the back end adds to it."""
    fresh = [storage for storage in plan.outputs if storage.role == "output"]
    return (
        f"arena for temporaries: {nbytes} bytes\n"
        f"new results: {len(fresh)}, {sum(storage.type.nbytes for storage in fresh)} bytes\n"
        f"results written in place of inputs: {len(plan.outputs) - len(fresh)}"
    )
