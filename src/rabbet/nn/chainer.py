"""Weights from the .npz files of `chainer.serializers.save_npz`."""

import math
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from rabbet.base.errors import FormatError
from rabbet.base.npy import read_header
from rabbet.nn import members
from rabbet.nn.layers.containers import Sequential
from rabbet.nn.module import Module

Arrays = dict[str, Any]
_NAMES = {
    "W": "weight",
    "b": "bias",
    "gamma": "weight",
    "beta": "bias",
    "avg_mean": "running_mean",
    "avg_var": "running_var",
    "N": "num_batches_tracked",
}
_WRAPPERS = ("updater/model:main/", "predictor/")  # a trainer's snapshot, and L.Classifier
_DAMAGE = (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError, OSError)


def load_chainer(
    module: Module, file: str | os.PathLike[str], path: str | None = None, strict: bool = True
) -> Any:
    """Load a Chainer model's weights into a Module whose layers have the same names.

    `path` is the model's place in the file, as in Chainer's `load_npz`. Without it, a trainer's
    snapshot and a Classifier are seen through. The rest is as for `load_state_dict`.
    """
    arrays = _read(file)
    children = dict(module.named_children())
    for prefix in _WRAPPERS if path is None else ():
        if prefix.rstrip("/") not in children:
            arrays = _below(arrays, prefix) or arrays
    if path and not (arrays := _below(arrays, path.strip("/") + "/")):
        raise FormatError(f"{file} has nothing under {path!r}")
    try:
        state = dict(_translated(module, arrays, ""))
    except (ValueError, IndexError, TypeError) as error:
        raise FormatError(f"{file}: a recurrent link's gates do not fit ({error})") from None
    return module.load_state_dict(state, strict)


def _read(file: str | os.PathLike[str]) -> Arrays:
    with open(file, "rb") as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                found = {item.filename: _member(archive, item) for item in archive.infolist()}
        except _DAMAGE as error:
            raise FormatError(f"{file} cannot be read as a .npz file: {error}") from None
    return {name.removesuffix(".npy"): data for name, data in found.items() if data is not None}


def _member(archive: zipfile.ZipFile, item: zipfile.ZipInfo) -> np.ndarray | None:
    """An array, or None for a pickle, which is how Chainer saves a parameter with no value."""
    with archive.open(item) as stream:
        try:
            shape, by_column, dtype = read_header(stream)
        except ValueError as error:
            raise ValueError(f"{item.filename} {error}") from None
        if dtype.hasobject:
            return None
        data = stream.read()
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{item.filename} claims shape {shape}, but holds {len(data):,} bytes")
    return np.frombuffer(data, dtype).reshape(shape, order="F" if by_column else "C")


def _below(arrays: Arrays, prefix: str) -> Arrays:
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}


def _translated(module: Module, arrays: Arrays, prefix: str) -> Iterator[tuple[str, Any]]:
    own = dict(members.own_arrays(module))
    if "weight_hh" in own and "lateral/W" in arrays and "upward/W" in arrays:
        arrays = _lstm_cell(arrays)
    elif "weight_hh_l0" in own and "0/w0" in arrays:
        arrays = _stacked(arrays, "weight_hh_l0_reverse" in own)
    rest = dict(arrays)
    for theirs, (ours, child) in _children(module, arrays).items():
        part = _below(arrays, f"{theirs}/")
        for name in part:
            del rest[f"{theirs}/{name}"]
        yield from _translated(child, part, members.joined(prefix, ours))
    for name, data in rest.items():
        ours = name if name in own else _NAMES.get(name, name)
        yield members.joined(prefix, ours), data


def _children(module: Module, arrays: Arrays) -> dict[str, tuple[str, Module]]:
    """Each child, with our name for it, under Chainer's."""
    found = {name.replace(".", "/"): (name, child) for name, child in module.named_children()}
    links = {name: pair for name, pair in found.items() if pair[1]._arrays()}
    heads = {name.partition("/")[0] for name in arrays}
    # Chainer's Sequential numbers only its links, and not the functions between them.
    if isinstance(module, Sequential) and all(map(str.isdecimal, heads)) and heads - links.keys():
        return {str(number): pair for number, pair in enumerate(links.values())}
    return found


def _lstm_cell(arrays: Arrays) -> Arrays:
    """L.LSTM interleaves its gates as (cell, input, forget, output); ours are in blocks."""

    def blocks(rows: np.ndarray) -> np.ndarray:
        return np.concatenate([rows[gate::4] for gate in (1, 2, 0, 3)])

    names = {"upward/W": "weight_ih", "lateral/W": "weight_hh", "upward/b": "bias_ih"}
    found = {ours: blocks(arrays[theirs]) for theirs, ours in names.items() if theirs in arrays}
    return found | ({"bias_hh": np.zeros_like(found["bias_ih"])} if "bias_ih" in found else {})


def _stacked(arrays: Arrays, bidirectional: bool) -> Arrays:
    """The NStep links keep one array for each gate, first the input's and then the state's."""
    gates: dict[tuple[int, str], dict[int, np.ndarray]] = {}
    found = {}
    for name, data in arrays.items():
        if match := re.fullmatch(r"(\d+)/([wb])(\d)", name):
            gates.setdefault((int(match[1]), match[2]), {})[int(match[3])] = data
        else:
            found[name] = data
    for (link, kind), parts in gates.items():
        layer, backward = divmod(link, 1 + bidirectional)
        ordered, half = [parts[gate] for gate in sorted(parts)], len(parts) // 2
        for side, rows in (("ih", ordered[:half]), ("hh", ordered[half:])) if half else ():
            name = f"{'weight' if kind == 'w' else 'bias'}_{side}_l{layer}{'_reverse' * backward}"
            found[name] = np.concatenate(rows)
    return found
