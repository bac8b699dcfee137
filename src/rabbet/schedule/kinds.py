"""What kind of kernel a node needs, on a given back end."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Literal, NamedTuple

from rabbet.base import dtypes
from rabbet.graph.nodes import Node
from rabbet.graph.values import Var
from rabbet.primitives import shapes
from rabbet.primitives.blocks import blocks
from rabbet.primitives.checks import require
from rabbet.primitives.control import CONTROL
from rabbet.primitives.costs import SOURCES, VIEWS
from rabbet.primitives.indexing import check_index, gather, scatter
from rabbet.primitives.matmul import matmul
from rabbet.primitives.pointwise import Elementwise
from rabbet.primitives.reductions import Cumulative, Reduction

Layout = Literal["dense", "strided"]


class Capabilities(NamedTuple):
    """What planning must know about a back end."""

    computes: Callable[[Node], bool]  # whether its loops have this Elementwise node
    # The operands of a node with a kernel of its own, whose results are dense. None: the host's.
    operands_of: Callable[[Node], Layout | None]
    spare_bytes: int = 0  # what a program's temporaries may take before they share memory
    takes_epilogue: Callable[[Node], bool] = lambda _: False  # whether such a kernel does


class Kind(Enum):
    MAP = auto()  # each element can be computed alone, so it need not be materialised
    REDUCE = auto()
    CUMULATIVE = auto()
    CONCAT = auto()
    UPDATE = auto()
    SCATTER = auto()
    CHECK = auto()
    PRODUCT = auto()  # a matmul, or another kernel that takes an epilogue
    CONTROL = auto()
    CALL = auto()  # of a kernel of its own, or of the host
    NONE = auto()  # no work: it only orders other work


_KINDS = {shapes.concat: Kind.CONCAT, shapes.update_slice: Kind.UPDATE, scatter: Kind.SCATTER}
_KINDS |= {matmul: Kind.PRODUCT, check_index: Kind.CHECK, require: Kind.CHECK}
_KINDS |= dict.fromkeys([*VIEWS, gather], Kind.MAP)


def side_results(product: Node) -> list[Var]:
    """Those of another shape than the first, which go straight to memory, past the epilogue."""
    return [var for var in product.outputs if var.shape != product.outputs[0].shape]


def has_complex(node: Node) -> bool:
    """No register holds a complex number, so no kernel takes such a node."""
    return any(var.dtype in dtypes.COMPLEX for var in node.inputs + node.outputs)


def kind_of(node: Node, device: Capabilities) -> Kind:
    primitive = node.primitive
    if primitive in CONTROL or primitive is blocks:
        return Kind.CONTROL
    if primitive in SOURCES:
        return Kind.MAP
    if has_complex(node):
        return Kind.MAP if primitive in VIEWS else Kind.CALL
    if isinstance(primitive, Elementwise):
        return Kind.MAP if device.computes(node) else Kind.CALL
    if isinstance(primitive, Reduction | Cumulative):
        return Kind.REDUCE if isinstance(primitive, Reduction) else Kind.CUMULATIVE
    return Kind.PRODUCT if device.takes_epilogue(node) else _KINDS.get(primitive, Kind.CALL)
