"""The primitive that keeps a recomputation apart from the work that it repeats."""

from rabbet.graph.nodes import Primitive

# An identity over several values. The passes do not look through it until they have merged equal
# work, and nothing that reads a result can run before every operand exists.
barrier: Primitive = Primitive(
    "barrier",
    lambda *types: list(types),
    lambda *arrays: list(arrays),
    lambda step, *cotangents: list(cotangents),
    lambda size, inputs, batched: list(zip(barrier.bind(*inputs), batched)),
)
