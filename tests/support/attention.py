"""Attention problems, and PyTorch's answers to them in float64."""

from typing import NamedTuple

import numpy as np
import torch
from support.comparing import assert_near

import rabbet as rb
import rabbet.nn.functional as F

TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}


class Problem(NamedTuple):
    queries: int
    keys: int
    depth: int = 8
    value_depth: int = 8
    heads: int = 2
    groups: int = 2
    batch: int = 2
    causal: bool = False
    mask: str = ""  # "bool" or "float", then the axes of "bhls" that it varies along
    scale: float | None = None

    def arrays(self, dtype=np.float32, seed=0):
        """q, k, v, the cotangent and the mask, which hides all keys from some queries."""
        rng = np.random.default_rng(seed)
        own, shared = (self.batch, self.heads, self.queries), (self.batch, self.groups, self.keys)
        shapes = [(*own, self.depth), (*shared, self.depth)]
        shapes += [(*shared, self.value_depth), (*own, self.value_depth)]
        operands = [rng.normal(size=shape).astype(np.float32).astype(dtype) for shape in shapes]
        if not self.mask:
            return [*operands, None]
        kind, axes = self.mask.split()
        shape = [size if axis in axes else 1 for axis, size in zip("bhls", (*own, self.keys))]
        seen = (rng.random(shape) < 0.7) & (rng.random((*shape[:3], 1)) < 0.9)
        added = np.where(seen, rng.normal(size=shape), -np.inf).astype(np.float32).astype(dtype)
        return [*operands, seen if kind == "bool" else added]

    def ours(self, q, k, v, g, mask, dropout=0.0):
        """The result, and the gradients of q, k and v."""

        def attend(*operands):
            options = dropout, self.causal, self.scale, True
            return F.scaled_dot_product_attention(*operands, mask, *options)

        out, pull = rb.vjp(attend, *map(rb.asarray, (q, k, v)))
        return [out, *pull(rb.asarray(g))]

    def theirs(self, q, k, v, g, mask):
        q, k, v, g = (torch.tensor(x.astype(float), requires_grad=True) for x in (q, k, v, g))
        bias = np.zeros((q.shape[-2], k.shape[-2]))
        if mask is not None:
            bias = bias + (np.where(mask, 0, -np.inf) if mask.dtype == bool else mask.astype(float))
        if self.causal:
            bias = np.where(np.tri(*bias.shape[-2:], dtype=bool), bias, -np.inf)
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, torch.tensor(bias), scale=self.scale, enable_gqa=True
        )
        return [x.detach().numpy() for x in (out, *torch.autograd.grad(out, (q, k, v), g))]


def assert_right(problem, dtype, seed=0):
    arrays = problem.arrays(getattr(rb, dtype), seed)
    results = rb.jit(problem.ours)(*arrays)
    assert {str(x.dtype) for x in results} == {dtype}
    expected = problem.theirs(*arrays)
    assert_near(results[::3], expected[::3], TOLERANCES[dtype])
    # The gradients of q and k are differences of terms this large, which may cancel entirely.
    terms = np.abs((expected[0] * arrays[3].astype(float)).sum(-1)).max(initial=1)
    assert_near(results[1:3], expected[1:3], TOLERANCES[dtype], terms)
