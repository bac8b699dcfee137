"""ONNX's operators as functions of arrays, by family."""

from rabbet.interop.onnx.operators import control, creation, indexing, sequences, shapes
from rabbet.interop.onnx.operators.table import Table

_FAMILIES = (
    control,
    creation,
    indexing,
    sequences,
    shapes,
)
TABLE = Table.joined(family.table for family in _FAMILIES)
