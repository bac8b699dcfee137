"""The models that recipes describe: the named ones, and lists of layers."""

from collections.abc import Mapping
from typing import Any

import rabbet as rb
from rabbet import nn
from rabbet.base.errors import RabbetError
from rabbet.data import Encoder
from rabbet.train import fine_tuning
from rabbet.train.arguments import built, check_keys, class_name, parameters_of
from rabbet.train.ensemble import SIZES, Ensemble
from rabbet.train.errors import RecipeError
from rabbet.train.standardize import Standardize

NAMES = ("mlp", "convnet", "ensemble", fine_tuning.NAME)
Layer = dict[str, Any]
# Sizes that are taken from the layer's input, unless a recipe gives them.
_LAZY = ("in_features", "in_channels", "num_features", "num_channels", "normalized_shape")
# These hold other objects, which a recipe cannot give them.
_NOT_LAYERS = (
    *("Module", "ModuleList", "ModuleDict", "Sequential", "ParameterList", "ParameterDict"),
    *("TransformerEncoder", "TransformerDecoder"),
)


def checked_layers(layers: object) -> list[Layer]:
    """A recipe's layers, with each type spelt as in `rabbet.nn`. A bare name is a layer too."""
    if not isinstance(layers, list) or not layers:
        raise RecipeError('[model] layers must be a list, such as [{type = "Linear"}].')
    known = [
        name
        for name in nn.__all__
        if isinstance(kind := getattr(nn, name), type) and issubclass(kind, nn.Module)
        if name not in _NOT_LAYERS and not name.endswith("Loss")
    ]
    checked = []
    for number, layer in enumerate(layers, 1):
        layer = {"type": layer} if isinstance(layer, str) else layer
        if not isinstance(layer, dict) or "type" not in layer:
            found = f", only {', '.join(layer)}" if isinstance(layer, dict) and layer else ""
            raise RecipeError(f"layer {number} has no key 'type'{found}. Write type = \"ReLU\".")
        name = class_name(f"the type of layer {number}", layer["type"], known)
        keys = parameters_of(getattr(nn, name), ("device", "dtype"))
        check_keys(f"layer {number} ({name})", layer, keys)
        checked.append(layer | {"type": name})
    return checked


def written_out(section: Mapping[str, Any], encoder: Encoder) -> dict[str, Any]:
    """A recipe's [model] with its defaults. Features of a table go to the ensemble."""
    if encoder.features is not None:
        return {"name": "ensemble"} | SIZES | dict(section)
    if fine_tuning.is_named(section):
        return fine_tuning.written_out(section, encoder)
    if is_ensemble(section):
        raise RecipeError("the ensemble is for tables, and this data is not one. Use --model mlp.")
    return {"layers": layers_of(section, encoder)}


def is_ensemble(section: Mapping[str, Any]) -> bool:
    """Whether a recipe's [model] names the ensemble, or gives its sizes."""
    return section.get("name") == "ensemble" or bool(section.keys() & SIZES)


def layers_of(section: Mapping[str, Any], encoder: Encoder) -> list[Layer]:
    """The layers of a recipe's [model]. A named model is fitted to the shape of the data."""
    if "layers" in section:
        return section["layers"]
    if section.get("name", "mlp") == "convnet":
        return _convnet(encoder.shape)
    return _mlp()


def is_convnet(section: Mapping[str, Any]) -> bool:
    """Whether a recipe's [model] begins with a convolution, and so needs pictures."""
    first = section["layers"][0]["type"] if "layers" in section else None
    return section.get("name") == "convnet" or first == "Conv2d"


def is_mlp(section: Mapping[str, Any]) -> bool:
    """Whether a saved recipe's [model] has the layers of `mlp`."""
    return section.get("layers") == _mlp()


def _mlp() -> list[Layer]:
    return [{"type": "Flatten"}, *_dense(256, 0.1), *_dense(128, 0.1), {"type": "Linear"}]


def _dense(width: int, dropout: float) -> list[Layer]:
    linear = {"type": "Linear", "out_features": width}
    return [linear, {"type": "ReLU"}, {"type": "Dropout", "p": dropout}]


def _convnet(shape: tuple[int, ...]) -> list[Layer]:
    if len(shape) != 3:
        raise RecipeError(
            f"a convnet needs images of shape (C, H, W), but the rows have the shape {shape}. Use "
            "--model mlp, or store the images with their height and width."
        )
    layers: list[Layer] = []
    sides, blocks = list(shape[1:]), 0
    while blocks < 2 or (max(sides) > 8 and min(sides) > 1):
        channels = 32 << min(blocks, 2)
        layers.append({"type": "Conv2d", "out_channels": channels, "kernel_size": 3, "padding": 1})
        layers.append({"type": "ReLU"})
        if min(sides) > 1:
            layers.append({"type": "MaxPool2d", "kernel_size": 2})
            sides = [side // 2 for side in sides]
        blocks += 1
    return [*layers, {"type": "Flatten"}, *_dense(128, 0.1), {"type": "Linear"}]


def build_model(section: Mapping[str, Any], encoder: Encoder, precision: str) -> nn.Module:
    """A new model. Half precision keeps float32 weights."""
    section = written_out(section, encoder)
    with rb.config.override(precision="float64" if precision == "float64" else "float32"):
        if encoder.features is not None:
            sizes = {name: section[name] for name in SIZES}
            model: nn.Module = Ensemble(
                encoder.features, encoder.outputs, encoder.classes is not None, **sizes
            )
        elif fine_tuning.is_named(section):
            model = fine_tuning.FineTuned(encoder, section["side"])
        else:
            model = _sequence(section["layers"], encoder)
    if precision in ("float16", "bfloat16"):
        model.autocast(getattr(rb, precision))
    return model


def _sequence(layers: list[Layer], encoder: Encoder) -> nn.Module:
    """The encoder's scaling, then the layers."""
    last = max((n for n, layer in enumerate(layers, 1) if layer["type"] == "Linear"), default=0)
    modules: list[nn.Module] = [Standardize(*encoder.scaling)]
    rows = rb.Spec((2, *encoder.shape), getattr(rb, rb.config.precision))
    for number, layer in enumerate(layers, 1):
        place = f"layer {number} ({layer['type']})"
        module = _layer(place, layer, encoder.outputs if number == last else None)
        try:
            module.init(rows)
            rows = rb.eval_shape(module, rows)
        except (RabbetError, TypeError, ValueError) as error:
            raise RecipeError(f"{place}: {error}") from None
        if not isinstance(rows, rb.Spec):
            raise RecipeError(f"{place}: gives several results, so it cannot be in a list.")
        modules.append(module)
    if rows.shape != (2, encoder.outputs):
        raise RecipeError(
            f"the last layer gives rows of shape {rows.shape[1:]}, but the data needs "
            f'({encoder.outputs},). End with a "Flatten" if need be, and a "Linear" with no '
            "out_features."
        )
    return nn.Sequential(*modules)


def _layer(place: str, layer: Layer, outputs: int | None) -> nn.Module:
    kind = getattr(nn, layer["type"])
    parameters = parameters_of(kind)
    arguments: Layer = {name: None for name in _LAZY if name in parameters}
    arguments |= ({} if outputs is None else {"out_features": outputs}) | layer
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise RecipeError(f"{place}: needs {name}.")
    return built(place, kind, arguments)
