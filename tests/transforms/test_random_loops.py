"""Random loop bodies, compiled with their gradients, against the same body stepped by Python."""

import random

import numpy as np
import pytest
from support.comparing import assert_same
from support.graphs import trained
from support.loops import draw, python_scan

import rabbet as rb
import rabbet.nn.functional as F
from rabbet.passes.loops import pairing

STEPS, BATCH, WIDTH, SLOTS, NARROW = 6, 13, 32, 48, 5
H = (BATCH, WIDTH)
SHAPES = (STEPS, *H), H, (BATCH, SLOTS, NARROW), (2 * WIDTH, WIDTH), (WIDTH,), (7, WIDTH)
ROWS, IDS = np.arange(BATCH), np.random.default_rng(0).integers(0, 7, (STEPS, BATCH))


class Step:
    """Each method makes a matrix of shape H from two others, and may change the carries."""

    def __init__(self, scan, weights, carries, t, ids):
        self.scan, (self.w, self.bias, self.table), self.t, self.ids = scan, weights, t, ids
        self.memory, self.history, self.total = carries

    def gate(self, a, b):
        return F.sigmoid(a) * b + self.bias

    def dense(self, a, b):
        return rb.tanh(a @ self.w[:WIDTH] / 4 + self.bias)

    def joined(self, a, b):
        return rb.tanh(rb.concat([a, b], axis=-1) @ self.w / 4)

    def halves(self, a, b):
        wide = a @ self.w.T / 4
        return rb.tanh(wide[:, :WIDTH]) * b + wide[:, WIDTH:]

    def look_up(self, a, b):
        return a * self.table[self.ids]

    def rolled(self, a, b):
        return F.softmax(rb.roll(a, 1, axis=1), axis=-1) + rb.roll(a, -2, axis=1) * b

    def centred(self, a, b):
        return a - b.mean(axis=0)

    def read(self, a, b):
        focus = F.softmax(a[:, None, :NARROW] @ self.memory.mT, axis=-1)
        return rb.concat([(focus @ self.memory)[:, 0], b[:, NARROW:]], axis=-1)

    def write(self, a, b):
        focus = F.sigmoid(rb.concat([a, b], axis=-1)[:, :SLOTS, None])
        self.memory = self.memory * (1 - focus) + focus * b[:, None, :NARROW]
        return a

    def remember(self, a, b):
        self.history = self.history.at[self.t].set(a)
        return b

    def recall(self, a, b):
        return a + self.history[self.ids % STEPS, ROWS]

    def count(self, a, b):
        self.total = 0.5 * self.total + rb.mean(a * b)
        return a

    def branch(self, a, b):
        kept = self.history
        result, self.history = rb.cond(
            self.t % 2 == 0, lambda: (self.dense(a, b), kept.at[0].add(b)), lambda: (b, kept)
        )
        return result

    def inner(self, a, b):
        return self.scan(lambda h, _: (self.joined(h, b), None), a, length=2)[0]

    def checkpointed(self, a, b):
        return rb.checkpoint(self.halves)(a, b)

    def stopped(self, a, b):
        return rb.stop_gradient(a) * rb.cos(b)


OPERATIONS = [value for name, value in vars(Step).items() if not name.startswith("_")]


def random_loop(seed, scan):
    def function(xs, h, memory, *weights):
        def step(carry, inputs):
            rng, body = random.Random(seed), Step(scan, weights, carry[2:], *inputs[2:])
            values = [*carry[:2], *inputs[:2]]
            for operation in rng.choices(OPERATIONS, k=rng.randint(2, 8)):
                values.append(operation(body, rng.choice(values[-3:]), rng.choice(values)))
            carry = values[-1], rng.choice(values), body.memory, body.history, body.total
            return carry, rng.sample([*values, body.total], rng.randint(0, 2))

        start = h, rb.zeros(H), memory, rb.zeros(xs.shape), rb.zeros(())
        inputs = xs, weights[2][IDS], rb.arange(STEPS), IDS
        last, ys = scan(step, start, inputs, reverse=seed % 3 == 0)
        return last[: 1 + seed % 5], ys

    return trained(function)


@pytest.mark.parametrize(
    "seed", [*range(5), *(pytest.param(n, marks=pytest.mark.full) for n in range(5, 150))]
)
def test_a_random_loop_has_the_gradients_of_the_python_loop(seed, monkeypatch):
    if seed % 2:  # as if the loop were large
        monkeypatch.setattr(pairing, "_LEAST_SAVED", 0)
        monkeypatch.setattr(pairing, "_LEAST_RATIO", 0)
    args = draw(seed, *SHAPES)
    with rb.config.override(threads=1 + seed % 4):
        found = rb.jit(random_loop(seed, rb.scan))(*args)
    assert_same(found, random_loop(seed, python_scan)(*args), 1e-7)
