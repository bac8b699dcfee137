"""A run's description, as TOML: the data, the layers, the optimizer and the schedule."""

import copy
import math
import os
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tomli_w

from rabbet.data.dates import ORDERS
from rabbet.data.delimited import encoding_of
from rabbet.data.errors import note, quoted, suggestion
from rabbet.data.sources import ARRAY_FILE
from rabbet.data.streams import opened
from rabbet.train import fine_tuning, models, parts
from rabbet.train.errors import RecipeError

_FORMAT = 1
_MOST_BYTES = 1 << 20


class _Key(NamedTuple):
    kind: Any
    least: float = -math.inf
    most: float = math.inf
    options: tuple[str, ...] = ()


_SECTIONS: dict[str, dict[str, _Key]] = {
    "data": {
        "path": _Key(str),
        "target": _Key(str | list),
        "test_data": _Key(str),
        "test_fraction": _Key(float, 0, 1),
        "validation_fraction": _Key(float, 0, 1),
        "ignore": _Key(list),
        "categorical": _Key(list),
        "text": _Key(list),
        "missing": _Key(list),
        "date_order": _Key(str, options=ORDERS),
        "split_time": _Key(str),
        "split_group": _Key(str),
        "task": _Key(str, options=("classification", "regression")),
        "decimal": _Key(str, options=(".", ",")),
        "image_size": _Key(int, 1, 4096),
        "flip": _Key(bool),
        "crop": _Key(int, 0),
    },
    "model": {
        "name": _Key(str, options=models.NAMES),
        "members": _Key(int, 1, 256),
        "width": _Key(int, 1, 2**16),
        "depth": _Key(int, 0, 64),
        "weights": _Key(str),
        "side": _Key(int, 1, 4096),
    },
    "optimizer": {},
    "schedule": {
        "type": _Key(str, options=("cosine", "step", "constant")),
        "warmup_steps": _Key(int, 0, 2**53),
        "min_lr": _Key(float, 0),
        "step_size": _Key(int, 1, 2**31),
        "gamma": _Key(float, 0),
    },
    "train": {
        "epochs": _Key(int, 1, 2**31),
        "batch_size": _Key(int, 1, 2**31),
        "seed": _Key(int, 0, 2**63 - 1),
        "patience": _Key(int, 1),
        "max_grad_norm": _Key(float, 0),
        "accumulate": _Key(int, 1, 2**31),
        "label_smoothing": _Key(float, 0, 1),
        "class_weight": _Key(str, options=("balanced",)),
        "precision": _Key(str, options=("float32", "float64", "float16", "bfloat16")),
        "device": _Key(str),
    },
}
_KINDS = {
    str: "text in quotation marks",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list of names in quotation marks",
}


class Recipe:
    """A run's description. Each section is a dict with the keys of the TOML table of its name.

    Whatever is left out gets a default that suits the data. `docs/training.md` lists the keys.

        Recipe(data={"path": "houses.csv", "target": "price"}, train={"epochs": 20})
    """

    def __init__(
        self,
        *,
        data: Mapping[str, Any] | None = None,
        model: Mapping[str, Any] | None = None,
        optimizer: Mapping[str, Any] | None = None,
        schedule: Mapping[str, Any] | None = None,
        train: Mapping[str, Any] | None = None,
    ) -> None:
        self.data = _checked("data", data)
        self.model = _checked("model", model)
        self.optimizer = _checked("optimizer", optimizer)
        self.schedule = _checked("schedule", schedule)
        self.train = _checked("train", train)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"Recipe({', '.join(f'{name}={keys}' for name, keys in vars(self).items() if keys)})"

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Recipe":
        """The recipe in a TOML file. Relative paths in it start from the file's folder."""
        path = Path(path)
        with opened(path) as (stream, _):
            contents = stream.read(_MOST_BYTES + 1)
        if len(contents) > _MOST_BYTES:
            raise RecipeError(f"{path}: is over 1 MB long, so it is not a recipe.")
        text = contents.decode(encoding_of(contents, path))
        try:
            sections = tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
        except (ValueError, RecursionError) as error:
            raise RecipeError(f"{path}: is not valid TOML: {error}.") from None
        try:
            if (version := str(sections.pop("format", _FORMAT))) != str(_FORMAT):
                raise RecipeError(f"has format {quoted(version)}. Upgrade Rabbet to read it.")
            for name in sections:
                if name not in _SECTIONS:
                    raise _unknown("the top level", name, [*_SECTIONS, "format"])
            recipe = cls(**sections)
        except RecipeError as error:
            raise RecipeError(f"{path}: {error}") from None
        if recipe == cls():
            note(f"{path}: sets nothing, so every default holds; without --data, the digits.")
        return anchored(recipe, path.parent)

    def updated(self, **sections: Mapping[str, Any]) -> "Recipe":
        """A copy with these keys changed. Naming another model, optimizer or schedule drops the
        keys of the old one."""
        merged = dict(vars(self))
        for name, changes in sections.items():
            if name not in _SECTIONS:
                raise _unknown("a recipe", name, _SECTIONS)
            given = {key: value for key, value in changes.items() if value is not None}
            kind = str(merged[name].get("type", "")).casefold()
            other = kind and str(given.get("type", kind)).casefold() != kind
            if name == "model" and given:
                other = not all(map(fine_tuning.is_named, (merged[name], given)))
            merged[name] = given if other else merged[name] | given
        return Recipe(**merged)

    def to_toml(self) -> str:
        """The recipe as text, from which `read` makes an equal one."""
        sections = {name: keys for name, keys in vars(self).items() if keys}
        return tomli_w.dumps({"format": _FORMAT, **sections})


def anchored(recipe: Recipe, folder: Path) -> Recipe:
    """`recipe` with absolute paths, those that were relative starting from `folder`."""
    data = recipe.data
    paths: dict[str, str] = {
        key: os.path.abspath(folder / os.path.expanduser(data[key]))
        for key in ("path", "test_data", "target")
        if isinstance(data.get(key), str) and data[key] != "-"  # which is standard input
    }
    # The target is a file only beside a lone array, and otherwise a name.
    if "target" in paths and not ARRAY_FILE.fullmatch(data["target"]):
        del paths["target"]
    # Weights that are nowhere on the disk have a name on the hub.
    weights = os.path.abspath(folder / os.path.expanduser(recipe.model.get("weights", "")))
    is_local = recipe.model.get("weights") and os.path.exists(weights)
    return recipe.updated(data=paths, model={"weights": weights} if is_local else {})


def _unknown(place: str, key: str, known: Collection[str]) -> RecipeError:
    home = next((name for name, keys in _SECTIONS.items() if key in keys), None)
    home = {"lr": "optimizer", "layers": "model"}.get(key, home)
    hint = f"It belongs under [{home}]." if home else suggestion(key, known)
    return RecipeError(f"{place} has no key {quoted(key)}. {hint}")


def _checked(section: str, given: Mapping[str, Any] | None) -> dict[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise RecipeError(f"{section} must be a table: write [{section}] with its keys under it.")
    values = {key: _plain(value) for key, value in given.items() if value is not None}
    if section == "optimizer":
        return parts.checked_optimizer(values)
    keys = _SECTIONS[section]
    for key, value in values.items():
        if (section, key) == ("model", "layers"):
            values[key] = models.checked_layers(value)
        elif (section, key) == ("train", "class_weight") and isinstance(value, dict):
            values[key] = {
                str(label): _checked_value(f"[train] {key} {quoted(label)}", each, _Key(float, 0))
                for label, each in value.items()
            }
        elif key in keys:
            values[key] = _checked_value(f"[{section}] {key}", value, keys[key])
        else:
            raise _unknown(f"[{section}]", key, [*keys, *["layers"] * (section == "model")])
    if values.keys() >= {"name", "layers"}:
        raise RecipeError("[model] takes either a name or layers, not both.")
    is_other = "layers" in values or values.get("name", "ensemble") != "ensemble"
    if is_other and models.is_ensemble(values):
        raise RecipeError('[model] members, width and depth apply only with name = "ensemble".')
    is_other = "layers" in values or values.get("name", fine_tuning.NAME) != fine_tuning.NAME
    if fine_tuning.is_named(values) and (is_other or models.is_ensemble(values)):
        raise RecipeError('[model] weights and side apply only with name = "resnet18".')
    if section == "schedule":
        for key, kind in (("min_lr", "cosine"), ("step_size", "step"), ("gamma", "step")):
            if key in values and values.get("type", "cosine") != kind:
                raise RecipeError(f'[schedule] {key} applies only with type = "{kind}".')
    return values


def _plain(value: Any) -> Any:
    """A copy of the value as TOML would give it back, so that a saved recipe equals its source."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else copy.copy(value)


def _checked_value(place: str, value: Any, key: _Key) -> Any:
    if key.kind == str | list:
        key = _Key(list if isinstance(value, list) else str)
    if key.kind is list and isinstance(value, str):
        value = [value]
    if key.kind is float and type(value) is int and abs(value) < 2**63:
        value = float(value)
    kind = type(value)
    if kind is not key.kind or (kind is list and set(map(type, value)) - {str}):
        raise RecipeError(f"{place} must be {_KINDS[key.kind]}, not {quoted(value)}.")
    if key.kind is str and "\0" in value:
        raise RecipeError(f"{place} holds a NUL character.")
    if key.options:
        if value.casefold() not in key.options:
            hint = suggestion(value, key.options)
            raise RecipeError(f"{place} cannot be {quoted(value)}. {hint}")
        return value.casefold()
    if key.kind in (int, float) and not (key.least <= value <= key.most and value != math.inf):
        limit = f"at most {key.most:,}" if value > key.most else f"at least {key.least}"
        raise RecipeError(f"{place} must be a finite number of {limit}, not {quoted(value)}.")
    return value
