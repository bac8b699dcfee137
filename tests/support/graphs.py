"""Tracing a function into a graph, and asking what is in it."""

from support.loops import scalar_of

import rabbet as rb
from rabbet.array.convert import as_value
from rabbet.array.core import wrap
from rabbet.array.tracing import trace
from rabbet.graph.values import Type


def graph_of(function, *shapes, dtype=rb.float32):
    def flat(*values):
        return [as_value(leaf) for leaf in rb.tree.leaves(function(*map(wrap, values)))]

    return trace("jit", flat, [Type(dtype, shape) for shape in shapes]).graph


def trained(function, argnums=None):
    def gradients(*args):
        chosen = tuple(range(len(args))) if argnums is None else argnums
        return rb.value_and_grad(lambda *args: scalar_of(function(*args)), chosen)(*args)

    return gradients


def named(graph, name):
    return [node for node in graph.nodes if node.primitive.name == name]


def products(graph):
    return [(*node.inputs[0].shape, node.inputs[1].shape[-1]) for node in named(graph, "matmul")]
