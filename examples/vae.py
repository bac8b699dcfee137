"""A variational autoencoder learns images, and draws its two-dimensional latent manifold.

    python examples/vae.py                       the 8 x 8 digits that come with Rabbet
    python examples/vae.py --data /usr/share/datasets/fashion-mnist --epochs 20

The picture needs Pillow: pip install 'rabbet[data]'.
"""

import argparse
from statistics import NormalDist

import numpy as np
from PIL import Image

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import data, nn, optim
from rabbet.train import Trainer


class Autoencoder(nn.Module):
    def __init__(self, pixels, hidden=256):
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(pixels, hidden), nn.ReLU(), nn.Linear(hidden, 4))
        self.decode = nn.Sequential(nn.Linear(2, hidden), nn.ReLU(), nn.Linear(hidden, pixels))

    def forward(self, x):
        code = self.encode(x)
        mean, log_variance = code[:, :2], code[:, 2:]
        noise = rb.random.standard_normal(mean.shape, dtype=mean.dtype)
        return self.decode(mean + noise * rb.exp(log_variance / 2)), mean, log_variance


def negative_bound(outputs, x):
    """Minus the evidence lower bound, in nats for each image."""
    logits, mean, log_variance = outputs
    surprise = F.binary_cross_entropy_with_logits(logits, x, reduction="sum")
    divergence = (mean**2 + rb.exp(log_variance) - log_variance - 1).sum() / 2
    return (surprise + divergence) / len(x)


def draw_manifold(model, shape, path, side=16):
    """Decode a grid of points that are equally likely under the prior."""
    quantiles = [NormalDist().inv_cdf((n + 0.5) / side) for n in range(side)]
    points = np.array([(x, -y) for y in quantiles for x in quantiles], np.float32)
    tiles = np.asarray(F.sigmoid(model.decode(points))).reshape(side, side, *shape)
    tiles = np.pad(tiles, [(0, 0)] * 3 + [(1, 1)] * 2).transpose(0, 3, 1, 4, 2)
    sheet = tiles.reshape(side * (shape[1] + 2), side * (shape[2] + 2), -1).squeeze()
    picture = Image.fromarray(np.rint(255 * sheet).astype(np.uint8))
    zoom = max(1, 960 // picture.width)
    picture.resize([zoom * size for size in picture.size], Image.Resampling.NEAREST).save(path)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="a folder of idx files or of pictures, or an HDF5 file")
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--picture", default="manifold.png")
    options = parser.parse_args(argv)

    rb.random.seed(0)
    splits = data.load(options.data)
    train, test = (
        part.take(np.arange(len(part)))[0].reshape(len(part), -1).astype(np.float32)
        for part in (splits.train, splits.test)
    )
    train, test = train / train.max(), test / train.max()
    model = Autoencoder(train.shape[1])
    # Rows that come without targets are their own.
    trainer = Trainer(model, optim.Adam(model, lr=3e-3), negative_bound)
    trainer.fit(train, epochs=options.epochs)
    score = trainer.evaluate(test)["loss"]
    draw_manifold(model, splits.encoder.shape, options.picture)
    print(f"A test image takes at most {score:.2f} nats. The manifold is in {options.picture}.")
    return score


if __name__ == "__main__":
    main()
