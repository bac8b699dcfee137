#!/usr/bin/env python3
"""Time an epoch through the Trainer beside the same compiled steps in a bare loop.

    python trainer.py [--data FOLDER] [--model mlp|convnet] [--rounds N]

The bare loop is given its batches already cut and reads no loss. The Trainer shuffles, gathers each
batch, checks each loss, draws its progress bar, logs and keeps a checkpoint. Epochs of the two
alternate, so that noise hits both alike, and the ratio is that of their medians.
"""

import argparse
import io
import statistics
import tempfile
import time

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import data, optim, train
from rabbet.train.models import build_model


class Terminal(io.StringIO):
    def isatty(self) -> bool:
        return True


class Alternate(train.Callback):
    """Times each of the Trainer's epochs, and runs a bare one after it."""

    def __init__(self, bare_epoch) -> None:
        self.bare_epoch, self.bare, self.trainer = bare_epoch, [], []
        self.started = time.perf_counter()

    def on_epoch_end(self, trainer, record) -> None:
        ended = time.perf_counter()
        self.trainer.append(ended - self.started)
        self.bare_epoch()
        self.started = time.perf_counter()
        self.bare.append(self.started - ended)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--model", default="mlp", choices=["mlp", "convnet"])
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()

    splits = data.load(options.data)
    batches = [
        (rb.asarray(x), rb.asarray(y)) for x, y in data.Loader(splits.train, options.batch_size)
    ]
    model, twin = (
        build_model({"name": options.model}, splits.encoder, "float32") for _ in range(2)
    )
    adam = optim.AdamW(twin)

    @rb.jit
    def step(x, y):
        loss, grads = rb.value_and_grad(lambda m: F.cross_entropy(m(x), y))(twin)
        adam.step(grads)
        return loss

    def bare_epoch() -> None:
        for inputs, targets in batches:
            step(inputs, targets)

    clock = Alternate(bare_epoch)
    with tempfile.TemporaryDirectory() as folder:
        callbacks = [clock, train.ProgressBar(Terminal())]
        trainer = train.Trainer(
            model, optim.AdamW(model), folder=folder, callbacks=callbacks, progress=False
        )
        trainer.fit(splits.train, epochs=1 + options.rounds, batch_size=options.batch_size)
    # The first epoch of each compiles.
    bare, whole = (statistics.median(times[1:]) for times in (clock.bare, clock.trainer))
    print(f"{len(batches)} steps: bare {bare:.3f} s, trainer {whole:.3f} s, {whole / bare:.2f}x")


if __name__ == "__main__":
    main()
