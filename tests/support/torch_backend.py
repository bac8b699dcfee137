"""Running one PyTorch program eagerly and through the back end, and comparing all that it did."""

import contextlib
import copy
import warnings

import torch

import rabbet as rb


def compiled(function, **options):
    from rabbet.interop.pytorch import backend

    torch.compiler.reset()
    backend._noted.clear()
    return torch.compile(function, backend="rabbet", **options)


@contextlib.contextmanager
def notes():
    """The list that the back end's notes go to."""
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", rb.RabbetWarning)
        yield found
    found += [str(w.message) for w in caught if w.category is rb.RabbetWarning]


def tensors_in(tree):
    return [x for x in torch.utils._pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


def weighted_sum(tensors):
    """A loss in which every element has a weight of its own."""
    stream = torch.Generator().manual_seed(1)
    return sum(
        (y * torch.randn(y.shape, generator=stream)).sum() for y in tensors if y.requires_grad
    )


def observed(function, arguments, module=None):
    """The results, the arguments and state afterwards, and every gradient."""
    outputs = tensors_in(function(*arguments))
    if isinstance(loss := weighted_sum(outputs), torch.Tensor):
        loss.backward()
    held = [*tensors_in(arguments), *(module.state_dict(keep_vars=True).values() if module else ())]
    return {
        "results": [y.detach() for y in outputs],
        "require a gradient": [y.requires_grad for y in outputs],
        "state": [x.detach() for x in held],
        "gradients": [x.grad for x in held if x.is_leaf],
    }


def assert_as_eager(function, *arguments, falls_back=None, tolerance=1e-4, **options):
    """`falls_back` is part of the one note that is expected."""
    found = []
    for wrap in (lambda f: f, lambda f: compiled(f, **options)):
        own, given = copy.deepcopy((function, arguments))
        with notes() as noted:
            found.append(observed(wrap(own), given, own if hasattr(own, "state_dict") else None))
    torch.testing.assert_close(*found[::-1], rtol=tolerance, atol=tolerance, equal_nan=True)
    assert len(noted) == bool(falls_back) and all(falls_back in note for note in noted), noted


def leaf(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).requires_grad_()


class Applying(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)
