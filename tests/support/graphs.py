"""Tracing a function into a graph, and asking what is in it."""

from support.loops import scalar_of

import rabbet as rb
from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.arrays.tracing import trace


def graph_of(function, *shapes, dtype=rb.float32):
    """Each argument is given as a Spec, or as the shape of an array of `dtype`."""

    def flat(*values):
        return [as_value(leaf) for leaf in rb.tree.leaves(function(*map(wrap, values)))]

    specs = [each if isinstance(each, rb.Spec) else rb.Spec(each, dtype) for each in shapes]
    return trace("jit", flat, [spec._type for spec in specs]).graph


def operations(function, *shapes):
    """The names of the primitives that a function traces to."""
    return [node.primitive.name for node in graph_of(function, *shapes).nodes]


def trained(function, argnums=None):
    def gradients(*args):
        chosen = tuple(range(len(args))) if argnums is None else argnums
        return rb.value_and_grad(lambda *args: scalar_of(function(*args)), chosen)(*args)

    return gradients


def named(graph, name):
    return [node for node in graph.nodes if node.primitive.name == name]


def products(graph):
    return [(*node.inputs[0].shape, node.inputs[1].shape[-1]) for node in named(graph, "matmul")]
