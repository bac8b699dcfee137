"""An LSTM learns a text file, character by character, and then writes a sample.

    python examples/char_lstm.py book.txt

For a large text, install Debian's bible-kjv and run `bible gen1:1-rev22:21 > book.txt`.
"""

import argparse
import math
from pathlib import Path

import numpy as np

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import nn, optim


class Writer(nn.Module):
    def __init__(self, characters, hidden, layers):
        super().__init__()
        self.embed = nn.Embedding(characters, 64)
        self.lstm = nn.LSTM(64, hidden, layers)
        self.output = nn.Linear(hidden, characters)

    def forward(self, ids, state=None):
        """Logits for the character that follows each of `ids`, whose first axis is time."""
        h, state = self.lstm(self.embed(ids), state)
        return self.output(h), state


def loss_of(model, windows):
    logits = model(windows[:-1])[0]
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), windows[1:].flatten())


@rb.jit
def continued(model, prompt, count, temperature):
    """The whole sample is one compiled loop, which draws a character at each step."""

    def step(carry, _):
        logits, state = carry
        noise = rb.random.gumbel(size=logits.shape, dtype=logits.dtype)
        chosen = rb.argmax(logits + temperature * noise, axis=-1)
        return model(chosen, state), chosen[0]

    logits, state = model(prompt)
    return rb.scan(step, (logits[-1:], state), length=count)[1]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    defaults = {"steps": 3000, "batch": 32, "window": 64, "hidden": 256, "layers": 1, "lr": 3e-3}
    defaults |= {"sample": 500, "temperature": 0.7, "seed": 0, "encoding": "utf-8-sig"}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help=f"({default})")
    options = parser.parse_args(argv)
    try:
        text = options.file.read_text(options.encoding)
    except (OSError, LookupError) as error:
        parser.error(str(error))
    except UnicodeError as error:
        parser.error(f"{options.file}: {error}. Name the file's encoding with --encoding.")
    held_back = max(len(text) // 20, options.window + 1)
    if len(text) < 2 * held_back:
        parser.error(f"{options.file} has {len(text)} characters, and {2 * held_back} are needed")
    alphabet, ids = np.unique(np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True)
    rb.random.seed(options.seed)
    rng = np.random.default_rng(options.seed)
    model = Writer(len(alphabet), options.hidden, options.layers)
    adam = optim.Adam(model, lr=options.lr)

    def windows(ids, count):
        starts = rng.integers(0, len(ids) - options.window, count)
        return ids[starts + np.arange(options.window + 1)[:, None]]

    @rb.jit
    def train(windows):
        loss, grads = rb.value_and_grad(loss_of)(model, windows)
        adam.step(optim.clip_grad_norm(grads, 1.0)[0])
        return loss

    for step in range(1, options.steps + 1):
        loss = train(windows(ids[:-held_back], options.batch))
        if step % 200 == 0:
            print(f"step {step}  {float(loss) / math.log(2):.3f} bits per character")
    bits = float(rb.jit(loss_of)(model, windows(ids[-held_back:], 256))) / math.log(2)
    print(f"{bits:.3f} bits per character on the end of the text, which it was not trained on.\n")
    drawn = continued(model, ids[: options.window], options.sample, options.temperature)
    sample = "".join(map(chr, alphabet[np.asarray(drawn)]))
    print(text[: options.window] + sample)
    return bits, sample


if __name__ == "__main__":
    main()
