"""Attention's kernels, which work on one head at a time, in cache."""

from rabbet.backends.cpu.attention.backward import backward
from rabbet.backends.cpu.attention.decoding import decode, decode_backward, has_few_queries
from rabbet.backends.cpu.attention.forward import forward
from rabbet.backends.cpu.codegen.kernel import Job, generator
from rabbet.graph.nodes import Node
from rabbet.primitives.attention import attention, attention_backward
from rabbet.schedule.steps import Call, Product


def _not_empty(node: Node) -> bool:
    return all(0 not in x.shape for x in node.inputs)


@generator(attention, "strided", _not_empty, epilogue=True)
def _attention(job: Job, step: Product) -> None:
    (decode if has_few_queries(job, step) else forward)(job, step)


@generator(attention_backward, "strided", _not_empty)
def _attention_backward(job: Job, call: Call) -> None:
    (decode_backward if has_few_queries(job, call) else backward)(job, call)
