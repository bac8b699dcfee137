"""A Neural Turing Machine learns to copy a sequence of random symbols.

    python examples/ntm.py --picture heads.png

Its controller is feed-forward, so all that it remembers must pass through the memory.
"""

import argparse
import time

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import nn, optim


class Machine(nn.Module):
    """`heads` heads read the memory and as many write to it."""

    def __init__(self, bits, rows=128, width=20, heads=3, hidden=128):
        super().__init__()
        self.rows, self.width, self.heads = rows, width, heads
        self.controller = nn.Sequential(
            nn.Linear(bits + 2 + heads * width, hidden),
            nn.ReLU(),
            nn.Linear(hidden, hidden),
            nn.ReLU(),
        )
        self.addressing = nn.Linear(hidden, 2 * heads * (width + 6))
        self.writing = nn.Linear(hidden, heads * 2 * width)
        self.output = nn.Linear(hidden, bits)
        self.first_focus = nn.Parameter(
            8 * (rb.arange(rows) == rb.zeros((2 * heads, 1))), dtype=rb.float32
        )

    def address(self, memory, previous, controls):
        """Where each head looks: by content, mixed with its last focus, shifted and sharpened."""
        key, rest = rb.tanh(controls[..., : self.width]), controls[..., self.width :]
        cosine = key @ memory.mT / (length(key)[:, :, None] * length(memory)[:, None, :])
        content = F.softmax(F.softplus(rest[..., :1]) * cosine, axis=-1)
        # The gate starts nearly shut, or blank memory would blur each focus within a few steps.
        focus = previous + F.sigmoid(rest[..., 1:2] - 4) * (content - previous)
        shift = F.softmax(rest[..., 2:5], axis=-1)
        focus = sum(shift[..., n, None] * rb.roll(focus, n - 1, axis=-1) for n in range(3))
        sharpness = 1 + F.softplus(rest[..., 5:] + 2)
        return F.softmax(sharpness * rb.log(focus + 1e-12), axis=-1)

    def step(self, carry, x):
        memory, focus, read = carry
        batch, heads, width = x.shape[0], self.heads, self.width
        h = self.controller(rb.concat([x, read.reshape(batch, -1)], axis=-1))
        focus = self.address(memory, focus, self.addressing(h).reshape(batch, 2 * heads, -1))
        read = focus[:, :heads] @ memory
        writing, places = self.writing(h).reshape(batch, heads, -1), focus[:, heads:]
        erase, add = F.sigmoid(writing[..., :width]), rb.tanh(writing[..., width:])
        for n in range(heads):
            memory = memory * (1 - places[:, n, :, None] * erase[:, n, None, :])
        return (memory + places.mT @ add, focus, read), (self.output(h), focus)

    def forward(self, xs):
        """The logits of the output bits, and the heads' weights, at each step."""
        batch, dtype = xs.shape[1], self.first_focus.dtype
        start = (
            rb.full((batch, self.rows, self.width), 1e-3, dtype),
            rb.broadcast_to(F.softmax(self.first_focus, axis=-1), (batch, *self.first_focus.shape)),
            rb.zeros((batch, self.heads, self.width), dtype),
        )
        return rb.scan(self.step, start, xs.astype(dtype))[1]


def length(vectors):
    return rb.sqrt(rb.sum(vectors * vectors, axis=-1) + 1e-6)


def copy_task(lengths, longest, bits):
    """A start mark, the symbols, an end mark, and then blanks while the machine answers.

    It gives the inputs, the answers, and at which steps each sequence is being answered.
    """
    step = rb.arange(2 * longest + 2)[:, None, None]
    lengths = lengths[:, None]
    symbols = rb.random.integers(0, 2, (len(step), len(lengths), bits))
    shown = rb.where((step >= 1) & (step <= lengths), 2 * symbols - 1, 0)
    marks = step == rb.concat([0 * lengths, lengths + 1], axis=-1)
    source = step - lengths - 1
    answers = rb.take_along_axis(symbols, source, axis=0).astype(rb.float32)
    return rb.concat([shown, marks], axis=-1), answers, (source >= 1) & (source <= lengths)


def draw_heads(focus, path):
    """One panel for each head, of the memory rows near its start against time."""
    from matplotlib.figure import Figure

    steps, count, rows = focus.shape
    reach = min(steps, rows // 2)
    figure = Figure(figsize=(3 * count // 2, 6), layout="constrained")
    for n, axes in enumerate(figure.subplots(2, count // 2, sharex=True, sharey=True).flat):
        near = rb.roll(focus[:, n], reach, axis=1)[:, : 2 * reach]
        extent = (-0.5, steps - 0.5, -reach - 0.5, reach - 0.5)
        image = axes.imshow(near.T, vmin=0, vmax=1, aspect="auto", origin="lower", extent=extent)
        axes.set_title(f"{'read' if n < count // 2 else 'write'} head {n % (count // 2) + 1}")
    figure.supxlabel("step")
    figure.supylabel("memory row")
    figure.colorbar(image, ax=figure.axes, label="weight")
    figure.savefig(path)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    sizes = {"steps": 10_000, "batch": 64, "symbols": 10, "bits": 8, "rows": 128, "heads": 3}
    for name, default in (sizes | {"lr": 2e-3, "seed": 0}).items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help=f"({default})")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--picture", help="where to draw the heads' weights; needs matplotlib")
    options = parser.parse_args(argv)
    rb.random.seed(options.seed)
    machine = Machine(options.bits, options.rows, heads=options.heads).to(options.dtype)
    adam = optim.Adam(machine, lr=options.lr)

    @rb.jit
    def train():
        # Short sequences teach it to move its heads long before it can get a long one right.
        lengths = rb.random.integers(1, options.symbols + 1, options.batch)
        xs, answers, asked = copy_task(lengths, options.symbols, options.bits)

        def loss(machine):
            return F.binary_cross_entropy_with_logits(machine(xs)[0], answers, weight=asked)

        adam.step(optim.clip_grad_norm(rb.grad(loss)(machine), 1.0)[0])

    @rb.jit
    def test():
        lengths = rb.full(4 * options.batch, options.symbols)
        xs, answers, _ = copy_task(lengths, options.symbols, options.bits)
        logits, focus = machine(xs)
        return rb.mean(((logits > 0) == (answers > 0))[-options.symbols :]), focus[:, 0]

    began, step, score = time.perf_counter(), 0, 0.0
    while step < options.steps and score < 0.999:
        for _ in range(50):
            train()
        step, (score, focus) = step + 50, test()
        seconds = time.perf_counter() - began
        print(f"step {step}, {seconds:.0f} s: it copies {float(score):.2%} of new bits")
    if options.picture:
        draw_heads(focus, options.picture)
    return float(score)


if __name__ == "__main__":
    main()
