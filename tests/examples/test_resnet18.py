import re
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from support.comparing import assert_near
from support.examples import example, names_of

import rabbet as rb
from rabbet.train import resnet, resnet18

EXAMPLE = names_of("resnet18")
main = partial(example, "resnet18")
PUBLISHED = "timm/resnet18.a1_in1k"
TRANSFORMERS_NAMES = [
    (r"^conv1", "resnet.embedder.embedder.convolution"),
    (r"^bn1", "resnet.embedder.embedder.normalization"),
    (r"^layer(\d)", lambda found: f"resnet.encoder.stages.{int(found[1]) - 1}.layers"),
    (r"conv(\d)", lambda found: f"layer.{int(found[1]) - 1}.convolution"),
    (r"bn(\d)", lambda found: f"layer.{int(found[1]) - 1}.normalization"),
    (r"downsample\.0", "shortcut.convolution"),
    (r"downsample\.1", "shortcut.normalization"),
    (r"^fc", "classifier.1"),
]


def stripes(folder, upright, count):
    folder.mkdir(parents=True)
    for period in range(4, 4 + count):
        pixels = np.tile(np.uint8(np.arange(48) // period % 2 * 255), (48, 1))
        Image.fromarray(pixels if upright else pixels.T).save(folder / f"{period}.png")
    return sorted(folder.iterdir())


def test_the_network_gives_pytorchs_logits_from_a_folder(tmp_path):
    torch.manual_seed(0)
    block = type("Block", (torch.nn.Sequential,), {"forward": resnet.Block.forward})
    theirs = resnet.network(nn=torch.nn, block=block).eval()
    rb.save(tmp_path / "model.safetensors", {n: w.numpy() for n, w in theirs.state_dict().items()})
    x = EXAMPLE["read"](stripes(tmp_path / "pictures", True, 2), 32)
    with rb.config.override(backend="interpreter"):
        logits = resnet18(weights=tmp_path).eval()(x)
    assert_near(logits, theirs(torch.tensor(x)).detach().numpy(), 1e-4, least=0)


@pytest.mark.full
def test_the_published_model_gives_the_logits_of_an_independent_resnet():
    from sklearn.datasets import load_sample_images
    from transformers import ResNetConfig, ResNetForImageClassification

    ours, weights = resnet18(weights=PUBLISHED).eval(), {}
    for name, weight in ours.state_dict().items():
        for pattern, replacement in TRANSFORMERS_NAMES:
            name = re.sub(pattern, replacement, name)
        weights[name] = torch.tensor(np.array(weight))
    sizes = {"hidden_sizes": [64, 128, 256, 512], "depths": [2] * 4, "num_labels": 1000}
    theirs = ResNetForImageClassification(ResNetConfig(layer_type="basic", **sizes)).eval()
    theirs.load_state_dict(weights)
    x = EXAMPLE["read"](load_sample_images().filenames, 224)
    assert_near(rb.jit(ours)(x), theirs(torch.tensor(x)).logits.detach().numpy(), 1e-3, least=0)


@pytest.mark.full
def test_fine_tuning_tells_new_pictures_of_two_classes_apart(tmp_path):
    unseen = []
    for name in ("level", "upright"):
        last = stripes(tmp_path / "train" / name, name == "upright", 9)[-1]
        unseen.append(last.rename(tmp_path / f"{name}.png"))
    assert main(*unseen, "--fine-tune", tmp_path / "train", "--side", 64) == ["level", "upright"]


def test_a_file_that_is_no_picture_or_a_folder_without_a_model_is_refused(tmp_path, capsys):
    (picture,) = stripes(tmp_path / "pictures", True, 1)
    for path, message in ((__file__, "cannot identify image"), (picture, "model.safetensors")):
        with pytest.raises(SystemExit):
            main(path, "--model", tmp_path)
        assert message in capsys.readouterr().err
