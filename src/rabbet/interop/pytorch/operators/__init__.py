"""ATen's operators as functions of arrays, by family."""

from rabbet.interop.pytorch.operators import (
    creation,
    elementwise,
    indexing,
    linalg,
    neural,
    products,
    recurrent,
    reductions,
    sampling,
    shapes,
)
from rabbet.interop.pytorch.operators.table import Table

_FAMILIES = (
    creation,
    elementwise,
    indexing,
    linalg,
    neural,
    products,
    recurrent,
    reductions,
    sampling,
    shapes,
)
TABLE = Table.joined(family.table for family in _FAMILIES)
