"""The model `resnet18` of a recipe: a published network, fitted to a user's pictures."""

from collections.abc import Mapping
from typing import Any

import numpy as np

import rabbet.nn.functional as F
from rabbet import nn
from rabbet.data import Encoder
from rabbet.data.pictures import Sizing
from rabbet.train import resnet
from rabbet.train.errors import RecipeError
from rabbet.train.standardize import Standardize

NAME = "resnet18"
PUBLISHED = "timm/resnet18.a1_in1k"
# Of ImageNet's pixels, which the published weights expect.
_MEAN = 255 * np.array([0.485, 0.456, 0.406], np.float32).reshape(3, 1, 1)
_SCALE = 255 * np.array([0.229, 0.224, 0.225], np.float32).reshape(3, 1, 1)
# The network shrinks a picture 32 times, so a small one is enlarged to leave it 3 by 3 positions.
_LEAST_SIDE, _MOST_SIDE = 96, 224
# The last layer starts from nothing, and learns this much faster than the published ones.
_HEAD_RATE = 10
_STEPS = 200


class FineTuned(nn.Module):
    """Scales raw pictures, repeats grey as colour, resizes them and applies the network."""

    def __init__(self, encoder: Encoder, side: int) -> None:
        super().__init__()
        mean, scale = (_MEAN, _SCALE) if encoder._decoding() else encoder.scaling
        colours = np.ones_like(_MEAN)
        self.scaling = Standardize(mean * colours, scale * colours)
        sides = encoder.shape[1:]
        self.size = tuple(max(round(each * side / max(sides)), 1) for each in sides)
        self.network = resnet.network(encoder.outputs)
        # So that the first gradients do not pull the published layers after a random guess.
        for weight in self.network.fc.parameters():
            nn.init.zeros_(weight)

    def forward(self, x: Any) -> Any:
        x = self.scaling(x)
        if x.shape[2:] != self.size:
            # Blending two neighbours would skip most pixels of a large picture.
            shrinks = max(x.shape[2:]) > max(self.size)
            x = F.interpolate(x, self.size, mode="area" if shrinks else "bilinear")
        return self.network(x)

    def start_from(self, weights: str) -> None:
        resnet.load_weights(self.network, weights, head=False)

    def groups(self, lr: Any) -> list[dict[str, Any]]:
        """The parameters, for an optimizer whose rate is `lr`."""
        body = [each for name, each in self.network.named_parameters() if name[:3] != "fc."]
        return [{"params": body}, {"params": self.network.fc.parameters(), "lr": lr * _HEAD_RATE}]


def is_named(section: Mapping[str, Any]) -> bool:
    """Whether a recipe's [model] names this model, or gives one of its keys."""
    return section.get("name") == NAME or bool(section.keys() & {"weights", "side"})


def sizing(image_size: int | None) -> Sizing:
    return Sizing(image_size, _MOST_SIDE)


def written_out(section: Mapping[str, Any], encoder: Encoder) -> dict[str, Any]:
    """A recipe's [model] with its defaults."""
    if len(encoder.shape) != 3 or encoder.shape[0] not in (1, 3):
        raise RecipeError(
            f"{NAME} needs images of 1 or 3 channels, but the rows have the shape {encoder.shape}. "
            "Store them as (H, W), (H, W, 3) or (3, H, W), or choose another --model."
        )
    side = min(max(*encoder.shape[1:], _LEAST_SIDE), _MOST_SIDE)
    return {"name": NAME, "weights": PUBLISHED, "side": side} | dict(section)


def defaults(rows: int, image_size: int | None, batch_size: int | None) -> dict[str, Any]:
    """What suits this many training rows, for each section of a recipe."""
    batch_size = batch_size or (16 if rows < 2000 else 32)
    epochs = min(max(round(_STEPS / -(-rows // batch_size)), 3), 30)
    return {
        "model": {} if image_size is None else {"side": image_size},
        "optimizer": {"lr": 1e-3},
        "train": {"batch_size": batch_size, "epochs": epochs},
    }
