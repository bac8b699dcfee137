"""PyTorch's own samples of its operators and modules, in float32, through the back end.

With `-s`, each prints a line with its name and how each of its samples ran.
"""

import copy
import itertools
import random
import warnings

import pytest
import torch
from support.torch_backend import compiled, notes, tensors_in

# Importing the samples takes seconds, so the tests are shares of them, counted without looking.
SHARES, SAMPLES = 20, 3
# Where zero meets a slope that is not finite, PyTorch's gradient is NaN and Rabbet's need not be.
NAN_FROM_ZERO = {"nn.LPPool2d", "nn.LPPool3d", "nn.KLDivLoss"}
pytestmark = [pytest.mark.full, pytest.mark.parametrize("share", range(SHARES))]


def twin(x):
    """With its strides, which `clone` does not keep where there are gaps."""
    if not isinstance(x, torch.Tensor):
        return x
    return copy.deepcopy(x.detach()).requires_grad_(x.requires_grad)


def observed(wrap, function, arguments):
    function = copy.deepcopy(function)
    args, kwargs = torch.utils._pytree.tree_map(twin, arguments)
    held = tensors_in((args, kwargs))
    if isinstance(function, torch.nn.Module):
        held += function.state_dict(keep_vars=True).values()
    state = torch.manual_seed(0).get_state()
    results = wrap(lambda: function(*args, **kwargs))()
    draws = not torch.equal(state, torch.get_rng_state())
    outputs = [y.to_dense() if y.layout != torch.strided else y for y in tensors_in(results)]
    sources, ends = ([x for x in xs if x.requires_grad] for xs in (held, outputs))
    torch.manual_seed(1)
    seeds = [torch.randn(y.shape, dtype=y.dtype) for y in ends]
    gradients = (
        torch.autograd.grad(ends, sources, seeds, materialize_grads=True)
        if ends and sources
        else ()
    )
    numbers = [y for y in torch.utils._pytree.tree_leaves(results) if isinstance(y, int | float)]
    found = {"results": outputs, "gradients": gradients, "state": held}
    return found | {"numbers": numbers, "differentiable": [y.requires_grad for y in outputs]}, draws


def forms(found):
    return [(x.shape, x.dtype) for x in tensors_in(found)], found["differentiable"]


def compare(name, function, arguments, expected, draws, wrap):
    found, _ = observed(wrap, function, arguments)
    if name in NAN_FROM_ZERO:
        pairs = zip(found["gradients"], expected["gradients"], strict=True)
        found["gradients"] = [torch.where(theirs.isnan(), theirs, ours) for ours, theirs in pairs]
    if draws or "empty" in name:
        assert forms(found) == forms(expected)
    else:
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3, equal_nan=True)


def outcome(name, function, arguments):
    """How a sample ran. It raises if the result is wrong."""
    try:
        expected = observed(lambda f: f, function, arguments)
    except (RuntimeError, TypeError, AssertionError):  # as those for GPUs alone do
        return "fails-eagerly"
    counters = torch._dynamo.utils.counters
    counters.clear()
    try:
        with notes() as noted:
            compare(name, function, arguments, *expected, compiled)
    except Exception as ours:
        torch.compiler.reset()
        try:
            compare(name, function, arguments, *expected, torch.compile(backend="eager"))
        except Exception:
            return "fails-in-dynamo"
        raise ours
    if noted:
        return "fell-back"
    return "ran" if counters["stats"]["unique_graphs"] and not counters["graph_break"] else "broke"


def check(cases):
    wrong = []
    for name, samples in cases:
        outcomes = []
        for sample in random.Random(0).sample(samples, min(SAMPLES, len(samples))):
            try:
                with warnings.catch_warnings(action="ignore"):
                    outcomes.append(outcome(name, *sample))
            except Exception as error:
                outcomes.append("WRONG")
                wrong.append(f"{name}: {type(error).__name__}: {str(error)[:400]}")
        print(name, *outcomes, flush=True)
    assert not wrong, "\n".join(wrong)


def test_operators(share, monkeypatch):
    from torch.testing._internal import common_methods_invocations as samples

    # It would make each random operator break the graph.
    monkeypatch.setattr(samples, "wrapper_set_seed", lambda op, *args, **kw: op(*args, **kw))

    def cases(info):
        torch.manual_seed(0)
        made = info.sample_inputs("cpu", torch.float32, requires_grad=info.supports_autograd)
        return [(info.op, ((s.input, *s.args), s.kwargs)) for s in itertools.islice(made, 200)]

    infos = [info for info in samples.op_db if info.supports_dtype(torch.float32, "cpu")]
    check((info.full_name, cases(info)) for info in infos[share::SHARES])


def test_modules(share):
    from torch.testing._internal.common_modules import module_db

    def cases(info, training):
        torch.manual_seed(0)
        options = {"dtype": torch.float32, "requires_grad": True, "training": training}
        for sample in info.module_inputs_func(info, device="cpu", **options):
            made, given = sample.constructor_input, sample.forward_input
            module = info.module_cls(*made.args, **made.kwargs).train(training)
            if getattr(module, "has_uninitialized_params", bool)():
                module(*given.args, **given.kwargs)
            yield module, (given.args, given.kwargs)

    check(
        (f"{info.name}{'' if training else '.eval'}", list(cases(info, training)))
        for info in module_db[share::SHARES]
        for training in (True, False)[: 1 + info.train_and_eval_differ]
    )
