"""Small loops of each kind that the gradient rule and the passes treat specially.

Each takes a scan function and then arrays of the shapes listed with it.
"""

import pytest

import rabbet as rb
import rabbet.nn.functional as F

STEPS, BATCH, WIDTH = 5, 3, 4
XS, H, W = (STEPS, BATCH, WIDTH), (BATCH, WIDTH), (WIDTH, WIDTH)
MODELS = {}


def cases(*quick, without=()):
    """The models' names as parameters of a test, of which just these run by default."""
    names = [name for name in MODELS if name not in without]
    return [pytest.param(name, marks=() if name in quick else pytest.mark.full) for name in names]


def model(*shapes):
    def register(function):
        MODELS[function.__name__] = (function, shapes)
        return function

    return register


@model(XS, H, W, W, (WIDTH,))
def elman(scan, xs, h, wx, wh, bias):
    def step(h, x):
        h = rb.tanh(x @ wx.T + h @ wh.T + bias)
        return h, h

    return scan(step, h, xs)


@model((STEPS, BATCH, 64), (BATCH, 32), (96, 32), (32, 32))
def concatenated(scan, xs, h, w, out):
    def step(h, x):
        h = rb.tanh(0.2 * (rb.concat([x, h], axis=-1) @ w))
        return h, F.log_softmax(h @ out, axis=-1)

    return scan(step, h, xs, reverse=True)


@model((STEPS, WIDTH), (WIDTH,), (2 * WIDTH, WIDTH), ())
def unbatched(scan, xs, h, w, gain):
    return scan(lambda h, x: (rb.tanh(gain * rb.concat([x, h]) @ w), h.sum()), h, xs)


@model(XS, H, (BATCH, 6, WIDTH), W, (WIDTH,))
def attention(scan, xs, h, source, w, score):
    def step(h, x):
        weights = F.softmax(rb.tanh(source + (h @ w)[:, None]) @ score, axis=-1)
        return rb.tanh((weights[:, None] @ source)[:, 0] + x), weights

    return scan(step, h, xs)


@model((STEPS, BATCH, 5), (BATCH, 48, 5), (48, 5))
def memory(scan, keys, memory, decay):
    def step(memory, key):
        focus = F.softmax(key[:, None] @ memory.mT, axis=-1)
        return memory * decay + focus.mT @ key[:, None], (focus @ memory, memory[:, 3:9])

    return scan(step, memory, keys)


@model(XS, W, (7, WIDTH))
def history(scan, xs, w, table):
    def step(states, inputs):
        x, t = inputs
        parent = states[(t * rb.arange(1, BATCH + 1)) // BATCH, rb.arange(BATCH)]
        h = rb.tanh(parent @ w + x * table[(t + rb.arange(BATCH) // 2) % 7])
        return states.at[t + 1].set(h), None

    return scan(step, rb.ones((STEPS + 1, BATCH, WIDTH)), (xs, rb.arange(STEPS)))


@model(XS, H, (2, WIDTH, WIDTH), W)
def derived_weights(scan, xs, h, both, other):
    def step(h, x):
        normed = both[0] / rb.sqrt(rb.sum(both[0] ** 2, axis=0))
        masked = rb.where(other > 0, both[1] * other, 0.0)
        return rb.tanh(h @ normed + x @ masked - other[:BATCH] @ both[1]), other.sum()

    return scan(step, h, xs)


@model(XS, H, W, W)
def running_loss(scan, xs, h, w, out):
    def step(carry, x):
        h, total, count = carry
        h = rb.tanh(h @ w + x)
        loss = rb.mean((h @ out - x) ** 2)
        return (h, total + loss, count + 1), loss / (count + 1)

    return scan(step, (h, 0.0, rb.asarray(0)), xs)


@model(XS, H, H, H)
def rotating(scan, xs, a, b, c):
    def step(carry, x):
        a, b, c, fixed, _ = carry
        return (b, c, a * fixed + x, fixed, x), (a, fixed, x)

    return scan(step, (a, b, c, a, b), xs)


@model(XS, H, W)
def nested(scan, xs, h, w):
    def step(h, x):
        h, inner = scan(lambda h, row: (rb.tanh(h @ w + row), h.sum(axis=0)), h, x)
        return h * rb.cos(inner), h

    return scan(step, h, xs)


@model(XS, H, W)
def branching(scan, xs, h, w):
    def step(h, x):
        h = rb.cond(x.sum() > 0, lambda: rb.tanh(h @ w) * x, lambda: h - x)
        return h, h * h

    return scan(step, h, xs)


@model(XS, H, W, (WIDTH,))
def checkpointed(scan, xs, h, w, bias):
    return scan(rb.checkpoint(lambda h, x: (rb.tanh(h @ w.T + x + bias), h * x)), h, xs)


@model(XS, W)
def no_carry(scan, xs, w):
    return scan(lambda _, x: (None, rb.exp(x @ w)), None, xs)[1]


@model(H, W)
def no_xs(scan, h, w):
    return scan(lambda h, _: (rb.sin(h @ w), None), h, None, length=STEPS)[0]
