"""A model with its encoder as one ONNX file, which answers as the Predictor does, or fails.

`rabbet.onnx.export` writes the model. The nodes that read cells go before it, and those that name
the class or restore the units after it.
"""

import json
import tempfile
from pathlib import Path

import rabbet.onnx  # First, since it says which extra to install.

# isort: split
import numpy as np
import onnx
from onnx import compose, helper

import rabbet as rb
from rabbet import nn
from rabbet.data import Encoder
from rabbet.data.array_inputs import ArrayInputs
from rabbet.data.columns import Dates
from rabbet.data.errors import listed, note, quoted
from rabbet.data.features import FeatureInputs
from rabbet.data.table_inputs import TableInputs
from rabbet.data.targets import Quantities
from rabbet.interop.onnx.exporter.files import save
from rabbet.train.exporting import dates, tables
from rabbet.train.exporting.builder import DOUBLE, ML_OPSET, STRING, Builder, Value
from rabbet.train.steps import evaluating

_ROWS = "rows"
_OUTPUTS = ("prediction", "probabilities")
Described = list[onnx.ValueInfoProto]


def export(model: nn.Module, encoder: Encoder, path: Path) -> None:
    """Write the file, with a note for whatever it takes otherwise than the Predictor does."""
    builder, form = Builder(), encoder._inputs
    if isinstance(form, ArrayInputs):
        dtype = np.dtype(form.precision)
        inputs, rows = _array_rows(builder, form, dtype)
    else:
        dtype = np.dtype(np.float32)
        inputs, rows = _table_rows(builder, form, encoder._missing)
    whole = _exported(model, rb.Spec((_ROWS, *encoder.shape), dtype))
    inner = whole.graph
    builder.name(rows, inner.input[0].name)
    builder.nodes += inner.node
    outputs = _answers(Value(builder, inner.output[0].name).cast(DOUBLE), encoder)
    initializers = [*builder.initializers, *inner.initializer]
    inner.CopyFrom(helper.make_graph(builder.nodes, "predictor", inputs, outputs, initializers))
    if any(each.type.tensor_type.elem_type == STRING for each in inputs):
        whole.opset_import.append(ML_OPSET)
    if encoder.classes is not None:
        helper.set_model_props(whole, {"classes": json.dumps(encoder.classes)})
    save(whole, {}, {}, path)


def _exported(model: nn.Module, rows: rb.Spec) -> onnx.ModelProto:
    """The model alone, under names that are no column's."""
    with tempfile.TemporaryDirectory() as folder, evaluating(model):
        rabbet.onnx.export(model, path := Path(folder, "model.onnx"), rows)
        return compose.add_prefix(onnx.load(path), "rabbet/model/")


def _array_rows(builder: Builder, form: ArrayInputs, dtype: np.dtype) -> tuple[Described, Value]:
    """Rows come in the shape of training's file, and pictures as (C, H, W)."""
    shape, stored, rows = form.shape, form.stored_shape, Value(builder, "input")
    rows = rows.refusing(rows.op("IsNaN") | rows.op("IsInf"), "input: give finite numbers")
    if len(shape) == 3 and stored != shape and stored == (*shape[1:], shape[0]):
        rows = rows.op("Transpose", perm=[0, 3, 1, 2])
    elif stored != shape:
        rows = rows.op("Reshape", [-1, *shape])
    if form.decoding is not None:
        note(
            f"The file cannot decode or resize pictures. Give it {dtype} levels from 0 to 255, of "
            f"shape (rows, {', '.join(map(str, stored))})."
        )
    element = helper.np_dtype_to_tensor_dtype(dtype)
    return [helper.make_tensor_value_info("input", element, [_ROWS, *stored])], rows


def _table_rows(
    builder: Builder, form: TableInputs | FeatureInputs, missing: tables.Missing
) -> tuple[Described, Value]:
    types = tables.column_types(form)
    if unused := [name for name in form.names if name not in types]:
        note(f"The file has no input for {listed(unused)}, which training left out.")
    cells = {name: Value(builder, _input_name(name, form.names)) for name in types}
    inputs = [helper.make_tensor_value_info(cells[n].name, types[n], [_ROWS]) for n in types]
    if isinstance(form, TableInputs):
        return inputs, tables.one_hot_rows(cells, form, missing)
    for column in form.columns:
        if isinstance(column, Dates):
            note(
                f"The file cannot express every spelling of a date. In column {quoted(column.name)}"
                f" it reads those like {dates.spellings(column.spelling)}, and fails on others."
            )
    return inputs, tables.feature_rows(cells, form, missing)


def _input_name(column: str, columns: list[str]) -> str:
    name = column
    if not name or name in _OUTPUTS or name.startswith("rabbet/"):
        while name in columns or name == column:
            name = f"_{name}"
        note(f"Column {quoted(column)} is the input {quoted(name)}, as its name is reserved.")
    return name


def _answers(outputs: Value, encoder: Encoder) -> Described:
    """`Encoder.decode` and `softmax`."""
    overflows = outputs.op("IsNaN") | outputs.op("IsInf")
    outputs = outputs.refusing(overflows, "the model overflows: check the values' units")
    width, targets = [encoder.outputs], encoder._targets
    if encoder.classes is None:
        assert isinstance(targets, Quantities)
        values = outputs * np.array(targets.scale, float) + np.array(targets.mean, float)
        answers = [(values.column(0), DOUBLE, []) if width == [1] else (values, DOUBLE, width)]
    else:
        labels = np.array(encoder.classes)
        element = (
            STRING if labels.dtype.kind == "U" else helper.np_dtype_to_tensor_dtype(labels.dtype)
        )
        best = outputs.op("ArgMax", axis=1, keepdims=0)
        (label,) = outputs.builder.node("Gather", [labels.tolist(), best])
        answers = [(label, element, []), (outputs.op("Softmax", axis=1), DOUBLE, width)]
    described = []
    for name, (value, element, shape) in zip(_OUTPUTS, answers):
        outputs.builder.name(value, name)
        described.append(helper.make_tensor_value_info(name, element, [_ROWS, *shape]))
    return described
