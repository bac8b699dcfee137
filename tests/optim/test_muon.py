import numpy as np
import pytest
import torch
from support.comparing import assert_near
from support.modes import sample
from support.pytorch import assert_like_tensor

import rabbet as rb
from rabbet import nn, optim

OTHER = {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3, "momentum": 0.5}


@pytest.mark.parametrize(
    ("mode", "shape", "options"), [(rb.jit, (24, 8), {}), (lambda f: f, (8, 24), OTHER)]
)
def test_steps_are_pytorchs_up_to_its_bfloat16(mode, shape, options):
    first = sample(shape, np.float32) / 10
    ours, theirs = nn.Parameter(first), torch.tensor(first, requires_grad=True)
    muon, reference = optim.Muon([ours], 0.1, **options), torch.optim.Muon([theirs], 0.1, **options)
    step = mode(lambda grad: muon.step([grad]))
    for n in range(1, 5):
        theirs.grad = torch.tensor(sample(shape, np.float32, n))
        step(theirs.grad.numpy())
        reference.step()
        muon.load_state_dict(muon.state_dict())
    assert_like_tensor(ours - first, theirs.detach().numpy() - first, tolerance=0.03)
    buffers = (each.state_dict()["state"][0]["momentum_buffer"] for each in (muon, reference))
    assert_like_tensor(*buffers)


def test_a_step_applies_the_polynomial_to_the_singular_values():
    weight, grad = nn.Parameter(np.ones((9, 4))), sample((9, 4), np.float64)
    optim.Muon([weight], 0.5, weight_decay=0.2).step([grad])
    u, s, vt = np.linalg.svd(grad / np.linalg.norm(grad), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    assert_near(np.asarray(weight), 0.9 - 0.5 * 1.5 * (u * s) @ vt, 1e-12)


def test_a_wrong_argument_is_named():
    layer = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="only matrices, but the parameter 'bias'"):
        optim.Muon(layer)
    for name, value in {"adjust_lr_fn": "rms", "ns_steps": 2.5, "ns_coefficients": (1, 2)}.items():
        with pytest.raises(rb.RabbetError, match=name):
            optim.Muon([layer.weight], **{name: value})
        with pytest.raises(rb.RabbetError, match=name):
            setattr(muon := optim.Muon([layer.weight]), name, value)
            muon.step([layer.weight.copy()])
