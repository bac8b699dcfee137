"""Models outside the race, which show whether its tuning holds in general. Name one to run it."""

import numpy as np
from workloads import Draw, Workload, bernoulli_loss, conv, cross_entropy, dense


def deep(batch=64, width=96, layers=16):
    """A narrow residual network with layer norm."""
    d = Draw()
    params = d.dense("out", width, 10)
    for n in range(layers):
        params |= d.dense(str(n), width, width)

    def loss(o, p, b):
        h = b["x"]
        for n in range(layers):
            h = h + o.F.gelu(dense(o, p, str(n), o.F.layer_norm(h, (width,))), approximate="tanh")
        return cross_entropy(o, dense(o, p, "out", h), b["y"])

    return Workload(params, {"x": d.normal(batch, width), "y": d.one_hot(10, batch)}, loss)


def recommender(batch=1024, users=20_000, items=5_000, width=32):
    """Matrix factorisation: large tables, of which a step reads few rows."""
    d = Draw()
    params = {"user": d.normal(users, width, scale=0.3), "item": d.normal(items, width, scale=0.3)}

    def loss(o, p, b):
        pairs = o.embed(p["user"], b["user"]) * o.embed(p["item"], b["item"])
        return bernoulli_loss(o, o.xp.sum(pairs, axis=-1, keepdims=True), b["y"])

    data = {"user": d.ids(users, batch), "item": d.ids(items, batch), "y": d.bits(batch, 1)}
    return Workload(params, data, loss)


def graph(nodes=2000, degree=8, width=64):
    """Two rounds of attention over each node's neighbours."""
    d = Draw()
    params = d.dense("a", width, width) | d.dense("b", width, width) | d.dense("out", width, 7)

    def loss(o, p, b):
        h = b["x"]
        for name in "ab":
            h = dense(o, p, name, h)
            near = o.embed(h, b["edges"])
            weights = o.F.softmax(o.xp.sum(near * h[:, None, :], axis=-1) / 8, axis=-1)
            h = o.xp.tanh(o.xp.sum(weights[:, :, None] * near, axis=1))
        return cross_entropy(o, dense(o, p, "out", h), b["y"])

    data = {"x": d.normal(nodes, width), "edges": d.ids(nodes, nodes, degree)}
    return Workload(params, data | {"y": d.one_hot(7, nodes)}, loss)


def mixer(batch=32, tokens=49, width=96, layers=2):
    """Dense layers across tokens and across channels in turn."""
    d = Draw()
    params = d.dense("out", width, 10)
    for n in range(layers):
        params |= d.dense(f"{n}.tokens", tokens, tokens) | d.dense(f"{n}.channels", width, width)

    def loss(o, p, b):
        h = b["x"]
        for n in range(layers):
            h = h + o.F.relu(dense(o, p, f"{n}.tokens", o.F.layer_norm(h, (width,)).mT)).mT
            h = h + o.F.relu(dense(o, p, f"{n}.channels", o.F.layer_norm(h, (width,))))
        return cross_entropy(o, dense(o, p, "out", o.xp.mean(h, axis=1)), b["y"])

    return Workload(params, {"x": d.normal(batch, tokens, width), "y": d.one_hot(10, batch)}, loss)


def plain_attention(batch=16, steps=96, width=64, heads=4):
    """Attention written out as products and a softmax."""
    d = Draw()
    params = d.dense("qkv", width, 3 * width) | d.dense("out", width, 10)

    def loss(o, p, b):
        xp = o.xp
        qkv = xp.reshape(dense(o, p, "qkv", b["x"]), (batch, steps, 3, heads, -1))
        q, k, v = (xp.permute_dims(qkv[:, :, n], (0, 2, 1, 3)) for n in range(3))
        seen = o.F.softmax(q @ k.mT / 4, axis=-1) @ v
        h = xp.reshape(xp.permute_dims(seen, (0, 2, 1, 3)), (batch, steps, width))
        return cross_entropy(o, dense(o, p, "out", xp.mean(xp.tanh(h), axis=1)), b["y"])

    return Workload(params, {"x": d.normal(batch, steps, width), "y": d.one_hot(10, batch)}, loss)


def residual(batch=32, side=32, width=32):
    """Residual convolutions, with batch norm written out."""
    d = Draw()
    params = d.conv("in", 3, width) | d.dense("out", width, 10)
    for name in "abcd":
        params |= d.conv(name, width, width)

    def loss(o, p, b):
        xp = o.xp

        def normed(h):
            h = h - xp.mean(h, axis=(0, 2, 3), keepdims=True)
            return h / xp.sqrt(xp.mean(h * h, axis=(0, 2, 3), keepdims=True) + 1e-5)

        h = conv(o, p, "in", b["x"])
        for first, second in ("ab", "cd"):
            h = h + conv(o, p, second, normed(xp.tanh(conv(o, p, first, h))))
        return cross_entropy(o, dense(o, p, "out", xp.mean(xp.tanh(h), axis=(2, 3))), b["y"])

    return Workload(params, {"x": d.normal(batch, 3, side, side), "y": d.one_hot(10, batch)}, loss)


def words(batch=256, width=128, vocabulary=10_000):
    """A softmax over a large vocabulary."""
    d = Draw()
    params = {"embed": d.normal(vocabulary, width)} | d.dense("out", width, vocabulary)

    def loss(o, p, b):
        h = o.xp.mean(o.embed(p["embed"], b["x"]), axis=1)
        return cross_entropy(o, dense(o, p, "out", h), b["y"])

    y = (d.ids(vocabulary, batch, 1) == np.arange(vocabulary)).astype(np.float32)
    return Workload(params, {"x": d.ids(vocabulary, batch, 4), "y": y}, loss)


def mixture(batch=2048, width=6, parts=24):
    """The likelihood of a mixture of Gaussians: broadcasts and short sums, with no product."""
    d = Draw()
    params = {"mean": d.normal(parts, width), "spread": d.normal(parts, width, scale=0.1)}

    def loss(o, p, b):
        xp = o.xp
        z = (b["x"][:, None, :] - p["mean"]) * xp.exp(-p["spread"])
        scores = xp.sum(-0.5 * z * z - p["spread"], axis=-1)
        return xp.mean(o.F.log_softmax(scores, axis=-1) - scores)

    return Workload(params, {"x": d.normal(batch, width)}, loss)


def ode(batch=48, steps=40, width=3, hidden=64):
    """A learnt differential equation, integrated by fourth-order Runge-Kutta."""
    d = Draw()
    params = d.dense("a", width, hidden) | d.dense("b", hidden, width)

    def loss(o, p, b):
        def slope(y):
            return 0.05 * dense(o, p, "b", o.xp.tanh(dense(o, p, "a", y)))

        def step(y, seen):
            k1 = slope(y)
            k2 = slope(y + k1 / 2)
            k3 = slope(y + k2 / 2)
            y = y + (k1 + 2 * k2 + 2 * k3 + slope(y + k3)) / 6
            return y, o.xp.mean((y - seen) ** 2)

        return o.xp.mean(o.scan(step, b["start"], b["seen"])[1])

    data = {"start": d.normal(batch, width), "seen": d.normal(steps, batch, width)}
    return Workload(params, data, loss, loops=True)


def unrolled(batch=32, steps=30, hidden=96):
    """A gated recurrent network in a Python loop."""
    d = Draw()
    params = d.dense("gate", 2 * hidden, hidden) | d.dense("cell", 2 * hidden, hidden)

    def loss(o, p, b):
        xp, h = o.xp, b["x"][0]
        for n in range(1, steps):
            both = xp.concat([b["x"][n], h], axis=-1)
            keep = o.F.sigmoid(dense(o, p, "gate", both))
            h = keep * h + (1 - keep) * xp.tanh(dense(o, p, "cell", both))
        return bernoulli_loss(o, h, b["y"])

    return Workload(params, {"x": d.normal(steps, batch, hidden), "y": d.bits(batch, hidden)}, loss)


MODELS = (deep, recommender, graph, mixer, plain_attention, residual, words, mixture, ode, unrolled)
ALL = {model.__name__: model for model in MODELS}
