"""ONNX models, in and out. It needs the extra `onnx`."""

import importlib.util

if importlib.util.find_spec("onnx") is None:
    raise ModuleNotFoundError('rabbet.onnx needs: pip install "rabbet[onnx]"', name="onnx")

from rabbet.interop.onnx import backend
from rabbet.interop.onnx.exporter import export
from rabbet.interop.onnx.loading import load

__all__ = ["backend", "export", "load"]
