"""PyTorch's own float32 samples of `nn.functional`, in value and gradient.

By default one seeded sample of each entry runs eagerly. The full form runs all of them, and a few
of each entry under `jit` and `vmap`.
"""

import functools
import itertools
import random
import warnings

import numpy as np
import pytest
import torch
from support.modes import compiled, eager

import rabbet as rb
import rabbet.nn.functional as F

PREFIX = "nn.functional."
# On some samples of these, PyTorch's float32 is too far from the truth to be the oracle.
IN_FLOAT64 = {"ctc_loss", "layer_norm", "multi_head_attention_forward"}
SHARES = 4


@functools.cache
def entries():
    from torch.testing._internal.common_methods_invocations import op_db

    return [info for info in op_db if info.name.startswith(PREFIX)]


def samples(info, first=None):
    """Each as its arguments, in which tensors are leaves of their own."""
    dtypes = [
        d for d in (torch.float32, torch.int64, torch.complex64) if info.supports_dtype(d, "cpu")
    ]
    if not dtypes:  # It is for GPUs alone.
        return []
    dtype = dtypes[0]
    torch.manual_seed(0)
    made = info.sample_inputs(
        "cpu", dtype, requires_grad=info.supports_autograd and dtype != torch.int64
    )
    # The entries of the two look-ups take the weight first.
    order = -1 if "embedding_bag" in info.name or info.name.endswith("embedding") else 1
    return [((x.input, *x.args)[::order], x.kwargs) for x in itertools.islice(made, first)]


class Case:
    """A sample as a function of its tensors, and what PyTorch makes of it."""

    def __init__(self, name, arguments):
        self.name = name
        self.leaves, self.structure = torch.utils._pytree.tree_flatten(arguments)
        tensors = [x for x in self.leaves if isinstance(x, torch.Tensor)]
        self.arrays = [x.detach().numpy().copy() for x in tensors]
        self.wanted = tuple(n for n, x in enumerate(tensors) if x.requires_grad)
        tensors = [x.detach().clone().requires_grad_(x.requires_grad) for x in tensors]
        if name in IN_FLOAT64:
            tensors = [x.double() if x.is_floating_point() else x for x in tensors]
        state = torch.manual_seed(0).get_state()
        results = self.call(torch.nn.functional, tensors, self.leaves)
        self.draws = not torch.equal(state, torch.get_rng_state())
        self.results = [narrowed(y, name) for y in results]
        self.seeds = {n: torch.randn_like(y) for n, y in enumerate(results) if y.requires_grad}
        ends, sources = [results[n] for n in self.seeds], [tensors[n] for n in self.wanted]
        self.gradients = []
        if ends:
            found = torch.autograd.grad(ends, sources, list(self.seeds.values()), allow_unused=True)
            self.gradients = [None if g is None else narrowed(g.to_dense(), name) for g in found]

    def call(self, library, arrays, leaves):
        given = iter(arrays)
        filled = [next(given) if isinstance(x, torch.Tensor) else x for x in leaves]
        args, kwargs = torch.utils._pytree.tree_unflatten(filled, self.structure)
        results = getattr(library, self.name)(*args, **kwargs)
        results = results if isinstance(results, tuple) else [results]
        return [y for y in results if y is not None]

    def ours(self, *arrays):
        def weighted(*arrays):
            results = self.call(F, [x.copy() for x in arrays], list(map(translated, self.leaves)))
            terms = [
                (results[n] * narrowed(seed, self.name)).sum() for n, seed in self.seeds.items()
            ]
            return sum(terms), results

        if not self.seeds:
            return (), weighted(*arrays)[1]
        return rb.grad(weighted, self.wanted, has_aux=True)(*arrays)

    def check(self, mode):
        gradients, results = mode(self.ours, *map(rb.asarray, self.arrays))
        pairs = [*zip(results, self.results, strict=True)]
        pairs += [
            pair for pair in zip(gradients, self.gradients, strict=True) if pair[1] is not None
        ]
        for got, expected in pairs:
            assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
            if not self.draws:
                largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
                np.testing.assert_allclose(np.asarray(got), expected, 1e-4, 2e-5 * largest)


def narrowed(tensor, name):
    return (tensor.float() if name in IN_FLOAT64 else tensor).detach().numpy()


def translated(thing):
    if isinstance(thing, torch.dtype):
        return str(thing).removeprefix("torch.")
    if isinstance(thing, torch.nn.PairwiseDistance):
        return rb.nn.PairwiseDistance(thing.norm, thing.eps, thing.keepdim)
    return thing


def mapped(function, *arrays):
    results = rb.vmap(function)(*[rb.stack([x, x]) for x in arrays])
    return rb.tree.map(lambda y: y[1], results)


def failures(infos, mode, most=None, first=None):
    wrong = []
    for info in infos:
        name = info.name.removeprefix(PREFIX)
        every = [] if not hasattr(F, name) else list(enumerate(samples(info, first)))
        if name == "one_hot" and mode is not eager:  # With -1, its shape depends on data.
            every = [(n, sample) for n, sample in every if sample[1]["num_classes"] != -1]
        for number, sample in random.Random(0).sample(every, min(most or len(every), len(every))):
            try:
                with warnings.catch_warnings(action="ignore"):
                    Case(name, sample).check(mode)
            except Exception as error:
                wrong.append(f"{info.full_name} {number}: {type(error).__name__}: {error}")
    return wrong


def test_at_most_six_entries_are_missing():
    missing = [x.full_name for x in entries() if not hasattr(F, x.name.removeprefix(PREFIX))]
    assert len(entries()) > 100 and len(missing) <= 6, missing


@pytest.mark.usefixtures("references")
def test_a_sample_of_each_entry_agrees():
    assert not failures(entries(), eager, most=1, first=8)


@pytest.mark.full
@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize(("mode", "most"), [(eager, None), (compiled, 4), (mapped, 4)])
def test_every_sample_agrees(mode, most, share):
    wrong = failures(entries()[share::SHARES], mode, most)
    assert not wrong, "\n".join(wrong)
