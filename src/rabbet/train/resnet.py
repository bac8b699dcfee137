"""ResNet-18 (He and others, 2016), and its published weights."""

import os
import re
from collections import OrderedDict
from pathlib import Path
from typing import Any

import rabbet as rb
from rabbet import nn
from rabbet.base.errors import FormatError, RabbetError

_WIDTHS = (64, 128, 256, 512)
_FILE = "model.safetensors"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Block(nn.Sequential):
    """Two convolutions, and a shortcut around them."""

    def forward(self: Any, x: Any) -> Any:
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += self.downsample(x)
        return self.relu(y)


def network(outputs: int = 1000, nn: Any = nn, block: Any = Block) -> Any:
    """The layers. Given `torch.nn` and a Block that derives from its Sequential, PyTorch's."""

    def residual(before: int, width: int, stride: int) -> Any:
        layers = OrderedDict(
            conv1=nn.Conv2d(before, width, 3, stride, 1, bias=False),
            bn1=nn.BatchNorm2d(width),
            relu=nn.ReLU(inplace=True),
            conv2=nn.Conv2d(width, width, 3, 1, 1, bias=False),
            bn2=nn.BatchNorm2d(width),
            downsample=nn.Identity(),
        )
        if stride > 1:
            projection = nn.Conv2d(before, width, 1, stride, bias=False)
            layers["downsample"] = nn.Sequential(projection, nn.BatchNorm2d(width))
        return block(layers)

    layers = OrderedDict(
        conv1=nn.Conv2d(3, _WIDTHS[0], 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(_WIDTHS[0]),
        relu=nn.ReLU(inplace=True),
        maxpool=nn.MaxPool2d(3, 2, 1),
    )
    for number, (before, width) in enumerate(zip((_WIDTHS[0], *_WIDTHS), _WIDTHS), 1):
        first = residual(before, width, min(number, 2))
        layers[f"layer{number}"] = nn.Sequential(first, residual(width, width, 1))
    layers.update(avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten())
    layers["fc"] = nn.Linear(_WIDTHS[-1], outputs)
    return nn.Sequential(layers)


def resnet18(*, weights: str | os.PathLike[str] | None = None) -> nn.Module:
    """ResNet-18 for ImageNet's 1,000 classes, under timm's and torchvision's names.

    `weights` is a name on the Hugging Face Hub, a safetensors file, or a folder that holds
    model.safetensors; without it they are random. The last layer is `fc`.

        model = resnet18(weights="timm/resnet18.a1_in1k").eval()
    """
    model = network()
    if weights is not None:
        load_weights(model, weights)
    return model


def load_weights(model: nn.Module, weights: str | os.PathLike[str], head: bool = True) -> None:
    """Give a `network` the published weights. Without `head`, it keeps its own last layer."""
    path = _file_of(os.fspath(weights))
    state = rb.load(path)
    # Older files do not count their batches.
    own = {
        name: value
        for name, value in model.state_dict().items()
        if name.endswith("num_batches_tracked") or (name.startswith("fc.") and not head)
    }
    try:
        model.load_state_dict(dict(state) | own)
    except (RabbetError, TypeError, ValueError) as error:
        raise FormatError(
            f"{path}: is not a ResNet-18 under timm's or torchvision's names: {error}"
        ) from None


def _file_of(weights: str) -> Path:
    path = Path(os.path.expanduser(weights))
    if weights and path.exists():
        return path / _FILE if path.is_dir() else path
    if not _HUB_NAME.fullmatch(weights) or path.suffix == ".safetensors":
        raise FormatError(f"{weights}: there is no such file or folder of weights.")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise FormatError(
            f"{weights}: downloading it needs pip install 'rabbet[hub]'. Or give a folder that "
            f"holds its {_FILE}, with --weights."
        ) from None
    try:
        return Path(hf_hub_download(weights, _FILE))
    except (OSError, ValueError) as error:
        raise FormatError(
            f"{weights}: is no folder here, and the Hugging Face Hub did not give its {_FILE} "
            f"({' '.join(str(error).split())[:200]}). --weights takes a name or a folder."
        ) from error
