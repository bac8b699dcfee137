"""An MLP or a convnet learns to classify MNIST-style images.

    python examples/images.py                    the 8 x 8 digits that come with Rabbet
    python examples/images.py --data /usr/share/datasets/fashion-mnist --model convnet --epochs 5

The loop is written out. `rabbet.train.Trainer` adds validation, checkpoints and a progress bar.
"""

import argparse

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import data, nn, optim
from rabbet.train import Standardize


def mlp():
    return [nn.Flatten(), nn.Linear(None, 256), nn.ReLU(), nn.Dropout(0.1)]


def convnet():
    layers = []
    for channels in (32, 64):
        layers += [nn.Conv2d(None, channels, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return layers + mlp()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="a folder of idx files or of pictures, or an HDF5 file")
    parser.add_argument("--model", choices=["mlp", "convnet"], default="mlp")
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args(argv)

    rb.random.seed(0)
    train, _, test, encoder = data.load(options.data)
    body = convnet() if options.model == "convnet" else mlp()
    model = nn.Sequential(Standardize(*encoder.scaling), *body, nn.Linear(None, encoder.outputs))
    model.init((1, *encoder.shape))
    adam = optim.Adam(model, lr=2e-3)

    @rb.jit
    def step(images, labels):
        loss, grads = rb.value_and_grad(lambda m: F.cross_entropy(m(images), labels))(model)
        adam.step(grads)
        return loss

    @rb.jit
    def count_right(images, labels):
        return (model(images).argmax(axis=1) == labels).sum()

    batches = data.Loader(train, 128)
    for epoch in range(1, options.epochs + 1):
        model.train()
        loss = sum(float(step(x, y)) * len(x) for x, y in batches) / len(train)
        model.eval()
        right = sum(int(count_right(x, y)) for x, y in data.Loader(test, 512, shuffle=False))
        print(f"epoch {epoch}  loss {loss:.4f}  test accuracy {right / len(test):.2%}")
    return right / len(test)


if __name__ == "__main__":
    main()
