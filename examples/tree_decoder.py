"""A decoder learns to build the tree of a postfix expression, from the root down.

    python examples/tree_decoder.py

At each step it is given its parent node's state, attends over the expression, and points at the
token that comes next in the tree. An int8 mask, set inside the loop, rules out the tokens used.
"""

import argparse

import numpy as np

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import nn, optim

OPERATORS, NAMES = "+-*/", "abcdefgh"
TOKENS = OPERATORS + NAMES


def random_tree(rng, leaves):
    """Its tokens in postfix order, and for each node, root first: its place and its parent.

    Nodes are numbered from 1 in that second order, and the root's parent is 0.
    """
    tokens, nodes = [], []

    def grow(leaves, parent):
        nodes.append(None)
        number = len(nodes)
        if leaves > 1:
            left = rng.integers(1, leaves)
            grow(left, number)
            grow(leaves - left, number)
        choices = OPERATORS if leaves > 1 else NAMES
        tokens.append(TOKENS.index(choices[rng.integers(len(choices))]))
        nodes[number - 1] = len(tokens) - 1, parent

    grow(leaves, 0)
    return tokens, *zip(*nodes)


def random_batch(rng, count, leaves):
    """Tokens, places and parents, each of shape (count, nodes)."""
    return [np.array(part) for part in zip(*[random_tree(rng, leaves) for _ in range(count)])]


class TreeDecoder(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.embed = nn.Embedding(len(TOKENS), hidden)
        self.encoder = nn.GRU(hidden, hidden // 2, batch_first=True, bidirectional=True)
        self.cell = nn.GRUCell(3 * hidden, hidden)
        self.keys, self.query = nn.Linear(hidden, hidden), nn.Linear(hidden, hidden)
        self.score = nn.Linear(hidden, 1, bias=False)

    def forward(self, tokens, places, parents):
        """For each node, logits over the tokens, given the right choices for the nodes before."""
        source = self.encoder(self.embed(tokens))[0]
        keys, (batch, nodes, hidden) = self.keys(source), source.shape
        rows = rb.arange(batch)

        def step(carry, inputs):
            (h, chosen, context, history, used), (number, place, parent) = carry, inputs
            h = self.cell(rb.concat([chosen, context, history[parent, rows]], axis=-1), h)
            logits = self.score(rb.tanh(keys + self.query(h)[:, None]))[..., 0]
            logits = rb.where(used == 1, -1e9, logits)
            context = (F.softmax(logits, axis=-1)[:, None] @ source)[:, 0]
            chosen = source[rows, place]
            history, used = history.at[number].set(h + chosen), used.at[rows, place].set(1)
            return (h, chosen, context, history, used), logits

        blank = rb.zeros((batch, hidden), rb.float32)
        history = rb.zeros((nodes + 1, batch, hidden), rb.float32)
        start = blank, blank, blank, history, rb.zeros((batch, nodes), rb.int8)
        return rb.scan(step, start, (rb.arange(1, nodes + 1), places.T, parents.T))[1]


def infix(symbols):
    """The text of a tree whose symbols come root first."""
    symbol = next(symbols, "?")
    return f"({infix(symbols)} {symbol} {infix(symbols)})" if symbol in OPERATORS else symbol


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    defaults = {"steps": 500, "batch": 32, "leaves": 8, "hidden": 64, "lr": 5e-3, "seed": 0}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help=f"({default})")
    options = parser.parse_args(argv)
    rb.random.seed(options.seed)
    rng, model = np.random.default_rng(options.seed), TreeDecoder(options.hidden)
    adam = optim.Adam(model, lr=options.lr)

    @rb.jit
    def train(tokens, places, parents):
        def loss(model):
            logits = model(tokens, places, parents)
            return F.cross_entropy(logits.reshape(places.size, -1), places.T.flatten())

        value, grads = rb.value_and_grad(loss)(model)
        adam.step(optim.clip_grad_norm(grads, 1.0)[0])
        return value

    for step in range(1, options.steps + 1):
        loss = train(*random_batch(rng, options.batch, options.leaves))
        if step % 100 == 0:
            print(f"step {step}  loss {float(loss):.4f}")

    # A tree whose every node is right is also what decoding from the model's own choices gives.
    tokens, places, parents = random_batch(rng, 500, options.leaves)
    guesses = np.asarray(rb.jit(model)(tokens, places, parents).argmax(axis=-1).T)
    tree = infix(TOKENS[token] for token in tokens[0, guesses[0]])
    print(" ".join(TOKENS[token] for token in tokens[0]), " is ", tree)
    score = (guesses == places).all(axis=1).mean()
    print(f"{score:.1%} of 500 new trees are wholly right.")
    return score


if __name__ == "__main__":
    main()
