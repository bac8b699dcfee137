"""Classify pictures with a published ResNet-18, after fine-tuning it on your own if you like.

    pip install "rabbet[data,hub]"
    python examples/resnet18.py cat.jpg
    python examples/resnet18.py leaf.jpg --fine-tune leaves/

--model is a name on the Hugging Face Hub, or a folder that holds model.safetensors, with timm's or
torchvision's keys. --fine-tune is a folder with a folder of pictures for each class. Without it the
classes are ImageNet's, given by number. The loop is written out here, for you to change;
`rabbet train --model resnet18` has scores, checkpoints and a saved model.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import nn, optim, train

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def read(paths, side):
    """The pictures' middle squares, as one normalised batch."""
    squares = []
    for path in paths:
        with Image.open(path) as picture:
            upright = ImageOps.exif_transpose(picture).convert("RGB")
            squares.append(np.asarray(ImageOps.fit(upright, (side, side))))
    return ((np.stack(squares) / np.float32(255) - MEAN) / DEVIATION).transpose(0, 3, 1, 2)


def fine_tune(model, folder, side, epochs, batch=8):
    """Give the model a class for each folder in `folder`, train all of it, and name the classes.

    It stays in evaluation mode: a few pictures would spoil batch norm's statistics.
    """
    paths = [
        p for p in sorted(folder.glob("*/*")) if p.suffix.lower() in Image.registered_extensions()
    ]
    classes, labels = np.unique([path.parent.name for path in paths], return_inverse=True)
    if len(classes) < 2:
        raise ValueError(
            f"{folder} must hold a folder of pictures for each of at least two classes"
        )
    model.fc = nn.Linear(512, len(classes))
    body = [weight for name, weight in model.named_parameters() if not name.startswith("fc.")]
    adam = optim.Adam([{"params": body}, {"params": model.fc.parameters(), "lr": 1e-2}], lr=1e-5)

    @rb.jit
    def step(x, y):
        loss, grads = rb.value_and_grad(lambda m: F.cross_entropy(m(x), y))(model)
        adam.step(grads)
        return loss

    rng = np.random.default_rng(0)
    for epoch in range(1, epochs + 1):
        batches = np.resize(rng.permutation(len(paths)), (-(-len(paths) // batch), batch))
        losses = [
            float(step(read([paths[n] for n in rows], side), labels[rows])) for rows in batches
        ]
        print(f"epoch {epoch}: loss {np.mean(losses):.3f}")
    return classes.tolist()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pictures", nargs="+", type=Path)
    parser.add_argument("--model", default="timm/resnet18.a1_in1k", help="a name or a folder")
    parser.add_argument("--fine-tune", type=Path, metavar="FOLDER")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--side", type=int, default=224, help="that pictures are resized to")
    args = parser.parse_args(argv)
    if min(args.epochs, args.side) < 1:
        parser.error("--epochs and --side must be positive")
    rb.random.seed(0)
    try:
        pictures = read(args.pictures, args.side)
        model = train.resnet18(weights=args.model).eval()
        classes = [f"class {number}" for number in range(1000)]
        if args.fine_tune:
            classes = fine_tune(model, args.fine_tune, args.side, args.epochs)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    chances = np.asarray(rb.jit(lambda x: F.softmax(model(x), axis=-1))(pictures))
    for path, row in zip(args.pictures, chances):
        print(f"{path}:", ", ".join(f"{classes[n]} {row[n]:.1%}" for n in np.argsort(-row)[:3]))
    return [classes[row.argmax()] for row in chances]


if __name__ == "__main__":
    main()
