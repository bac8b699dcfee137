import numpy as np
import pytest
import torch
from support.comparing import assert_near

import rabbet as rb
from rabbet import nn, optim

LAYERS = [
    (1, lambda nn: nn.Conv1d(4, 6, 4, padding="same", padding_mode="circular")),
    (2, lambda nn: nn.Conv2d(4, 6, (3, 2), 2, 1, groups=2, padding_mode="reflect")),
    (3, lambda nn: nn.Conv3d(4, 2, 2, padding=1, dilation=2, bias=False, padding_mode="replicate")),
    (1, lambda nn: nn.ConvTranspose1d(4, 2, 3, 2, 1, 1)),
    (2, lambda nn: nn.ConvTranspose2d(4, 6, 3, groups=2, dilation=2)),
    (3, lambda nn: nn.ConvTranspose3d(4, 1, 2, 2)),
    (1, lambda nn: nn.MaxPool1d(3, 2, 1, ceil_mode=True)),
    (3, lambda nn: nn.MaxPool3d(2)),
    (2, lambda nn: nn.AvgPool2d(3, 2, 1, count_include_pad=False)),
    (2, lambda nn: nn.AdaptiveAvgPool2d((4, 1))),
    (1, lambda nn: nn.AdaptiveMaxPool1d(4)),
    (2, lambda nn: nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)),
]


@pytest.mark.parametrize(("rank", "make"), LAYERS)
def test_a_layer_loads_pytorchs_weights_and_gives_its_results(rank, make):
    torch.manual_seed(0)
    ours, theirs, x = make(nn), make(torch.nn), torch.randn(2, 4, *(6, 7, 5)[:rank])
    ours.load_state_dict({name: w.numpy() for name, w in theirs.state_dict().items()})
    with rb.config.override(backend="interpreter"):
        assert_near(ours(x.numpy()), theirs(x).detach().numpy(), 1e-5, least=0)


def test_channels_given_as_none_come_from_the_input():
    model = nn.Sequential(nn.Conv2d(None, 6, 3, groups=3), nn.ConvTranspose2d(None, 4, 2, groups=2))
    model.init((1, 9, 8, 8))
    assert [layer.weight.shape for layer in model] == [(6, 3, 3, 3), (6, 2, 2, 2)]
    assert [layer.in_channels for layer in model] == [9, 6]
    assert repr(model[0]) == repr(torch.nn.Conv2d(9, 6, 3, groups=3))
    assert 0.9 < np.abs(np.asarray(model[0].weight)).max() * 27**0.5 <= 1
    with pytest.raises(ValueError, match="in_channels 4 does not divide into 3 groups"):
        nn.Conv2d(None, 6, 3, groups=3).init((1, 4, 8, 8))


def test_output_size_chooses_among_the_sizes_that_a_stride_allows():
    layer, x = nn.ConvTranspose2d(1, 1, 3, 2), np.ones((1, 1, 4, 4), np.float32)
    assert rb.eval_shape(lambda x: layer(x, (1, 1, 10, 9)), x).shape == (1, 1, 10, 9)
    with pytest.raises(ValueError, match=r"output_size must be \(9, 9\)"):
        layer(x, (11, 9))


def _neons_network(size, batch):
    """The losses of three steps of the network that crashed neon."""
    rb.random.seed(0)
    shape = (size(batch), size(3), size(128), size(128))
    convolution = nn.Conv2d(size(3), size(32), size(3), size(1), size(2), size(2), size(1))
    layers = convolution, nn.ReLU(), nn.MaxPool2d(size(2), size(2)), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(None, size(2)))
    model.init(shape)
    sgd = optim.SGD(model, lr=1e-5)

    @rb.jit
    def step(x, y):
        loss, grads = rb.value_and_grad(lambda m: nn.functional.cross_entropy(m(x), y))(model)
        sgd.step(grads)
        return loss

    x, y = rb.random.default_rng(0).random(shape, rb.float32), rb.arange(batch) % 2
    return [float(step(x, y)) for _ in range(3)]


@pytest.mark.parametrize("batch", [2, pytest.param(128, marks=pytest.mark.full)])
def test_neons_network_trains_alike_with_numpy_integers_of_any_width(batch):
    losses = _neons_network(int, batch)
    assert losses[2] < losses[1] < losses[0]
    for size in (np.uint8, np.int16, np.int64, np.uint64):
        assert _neons_network(size, batch) == losses
