"""Whatever is made of arrays on a device is on that device, its gradients and state too.

These tests are about where values go, so programs run through the references and cost no compiling.
"""

import copy

import numpy as np
import pytest
from support.array_cases import ARITHMETIC, FACTORISING, MOVING, evaluate
from support.device_programs import below, floats
from support.devices import on

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import nn, optim
from rabbet.backends.gpu.backend import Gpu
from rabbet.backends.interpreter import Interpreted
from rabbet.graph.values import on_host
from rabbet.jit import executor, programs

modes = pytest.mark.parametrize("mode", [lambda f: f, rb.jit], ids=["eager", "jit"])


@pytest.fixture(autouse=True)
def uncompiled(opencl, monkeypatch):
    def compile(backend, graph, reusable, store, weights):
        program = Interpreted(graph)
        run = program.run
        program.run = lambda inputs, sizes: [
            backend.upload(data) for data in run(list(map(on_host, inputs)), sizes)
        ]
        return program

    monkeypatch.setattr(Gpu, "compile", compile)
    monkeypatch.setattr(programs, "_programs", {})
    executor._program.cache_clear()
    with rb.config.override(backend="interpreter"):
        yield
    executor._program.cache_clear()


def assert_same_but_there(work):
    """`work(device)` gives a tree of arrays."""
    there, here = (rb.tree.leaves(work(device)) for device in ("opencl", "cpu"))
    assert [x.device for x in there] == ["opencl"] * len(here)
    for ours, theirs in zip(there, here):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, strict=True)


DEPENDING_ON_DATA = [
    "*xp.nonzero(x > 0), x[x > 0], *xp.unique_all(xp.round(x)), xp.repeat(y, xp.argsort(y[0]), 0)",
    "x.at[x > 0].set(1), x[xp.argmax(x[:, 0])], x[[0, 2], 1:], xp.asarray([x[0, 0], 1.0])",
]


@pytest.mark.parametrize("expression", MOVING + ARITHMETIC + FACTORISING + DEPENDING_ON_DATA)
def test_array_functions_and_their_gradients_stay_on_the_device(expression):
    def work(device):
        def results(x, y):
            eye = f"xp.eye(3, 4, device={device!r},", f"xp.eye(4, device={device!r},"
            placed = expression.replace("xp.eye(3, 4,", eye[0]).replace("xp.eye(4,", eye[1])
            return evaluate(placed, rb, x, y)

        def loss(x, y):
            return sum(abs(z).sum() for z in results(x, y) if z.dtype.kind in "fc") + x.sum()

        operands = on(device, floats(3, 4, dtype="float64"), floats(4, 4, dtype="float64"))
        return results(*operands), rb.grad(loss, (0, 1))(*operands)

    assert_same_but_there(work)


IMAGES, SERIES = floats(2, 4, 5, 6), floats(3, 2, 4)
LAYERS = {
    "Sequential(Conv2d(None, 4, 3, padding=1, padding_mode='reflect'), BatchNorm2d(None))": IMAGES,
    "Sequential(ConvTranspose2d(4, 2, 2, 2), AvgPool2d(3, 2, 1, True, False), PReLU())": IMAGES,
    "Sequential(PReLU(), InstanceNorm2d(4), AdaptiveAvgPool2d(4), AdaptiveMaxPool2d(3))": IMAGES,
    "Sequential(Dropout2d(), GroupNorm(2, 4), Upsample(9, mode='bilinear'), MaxPool2d(2))": IMAGES,
    "Sequential(LocalResponseNorm(3), Flatten(), Linear(None, 3), RMSNorm(3), GELU())": IMAGES,
    "Embedding(7, 3, padding_idx=1)": below(7, 5),
    "LSTM(4, 3, 2, bidirectional=True, dropout=0.5)": SERIES,
    "GRUCell(4, 3)": SERIES[0],
    "TransformerEncoderLayer(4, 2, 8)": SERIES,
}


@modes
@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_trains_on_the_device(layer, mode):
    def work(device):
        rb.random.seed(0)
        model = eval(layer, dict(vars(nn))).to(device).init(LAYERS[layer])
        sgd = optim.SGD(model, 0.1, momentum=0.9)

        @mode
        def step(x):
            grads = rb.grad(lambda m: rb.sin(rb.tree.leaves(m(x))[0]).sum())(model)
            sgd.step(optim.clip_grad_norm(grads, 1.0)[0])
            return grads

        return step(on(device, LAYERS[layer])), dict(copy.deepcopy(model).state_dict())

    assert_same_but_there(work)


@modes
@pytest.mark.parametrize("name", ["Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta"])
def test_an_optimizer_follows_its_model_to_a_device_and_resumes_there(name, mode, tmp_path):
    def work(device):
        rb.random.seed(0)
        model = nn.Linear(4, 3)
        optimizer = getattr(optim, name)(model, lr=0.1)
        schedule = optim.lr_scheduler.StepLR(optimizer, 1)

        @mode
        def step(x, y):
            loss = nn.CrossEntropyLoss(label_smoothing=0.1)
            optimizer.step(rb.grad(lambda m: loss(m(x), y))(model))

        step(floats(5, 4), below(3, 5))
        model.to(device)
        for _ in range(2):
            step(*on(device, floats(5, 4), below(3, 5)))
            schedule.step()
            rb.save(
                tmp_path / "state", {"model": model.state_dict(), "optim": optimizer.state_dict()}
            )
            state = rb.load(tmp_path / "state")
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optim"])
        return dict(model.state_dict())

    assert_same_but_there(work)


@modes
def test_loss_scaling_and_accumulation_take_numpy_batches_for_a_model_on_a_device(mode):
    def work(device):
        rb.random.seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(4, 3)).autocast(rb.float16).to(device)
        scaler = optim.GradScaler(8)
        gathering = optim.Accumulator(optim.Adam(model, 0.1), 2, scaler=scaler)

        @mode
        def step(x, y):
            gathering.step(rb.grad(lambda m: scaler.scale(F.cross_entropy(m(x), y)))(model))

        for _ in range(3):
            step(floats(5, 2, 2), below(3, 5))
        return dict(model.state_dict())

    assert_same_but_there(work)


@modes
def test_transforms_and_assignment_stay_on_the_device(mode):
    def everything(x):
        def f(row):
            return F.softmax(rb.checkpoint(rb.tanh)(row), -1)

        y = x.copy()
        y[1:, 0] += 2
        h, hs = rb.scan(lambda h, row: (h + row[0], f(row)), 0.0, y)
        doubled = rb.while_loop(lambda z: abs(z).sum() < 99, lambda z: 2 * z, x)
        picked = rb.cond(h > 0, lambda: x, lambda: -x)
        derivatives = (
            rb.jacobian(f)(x[0]),
            rb.jvp(f, (x,), (y,)),
            rb.hessian(lambda z: f(z)[0])(x[0]),
        )
        return h, hs, doubled, picked, rb.vmap(f)(x), derivatives

    assert_same_but_there(lambda device: mode(everything)(on(device, floats(3, 4))))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.cross_entropy(x, below(3, 5), floats(3) ** 2, label_smoothing=0.1),
        lambda x: F.binary_cross_entropy_with_logits(x, floats(5, 3) ** 2, floats(3)),
        lambda x: F.huber_loss(x, floats(5, 3) * 2) + F.cosine_similarity(x, floats(1, 3)),
        lambda x: F.embedding(below(5, 4), x),
        lambda x: F.scaled_dot_product_attention(x, x, x, below(2, 5, 5) > 0),
    ],
)
def test_numpy_targets_and_masks_follow_the_input(call):
    assert_same_but_there(lambda device: call(on(device, floats(5, 3))))


def test_state_on_the_host_stays_there_whichever_side_its_new_value_needs():
    count, total, copied = (rb.zeros((), rb.int64) for _ in range(3))

    @rb.jit
    def step(x, by):
        copied[...] = count
        count[...] += by
        total[...] += x.sum() * count

    for by in np.array([2, 3]):
        step(on("opencl", np.arange(3)), by)
    assert [(x.device, int(x)) for x in (count, total, copied)] == [("cpu", n) for n in (5, 21, 2)]


def test_a_custom_rule_gets_its_cotangent_on_the_device():
    square = rb.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (x * x, x), lambda x, g: (2 * x * g,))
    assert_same_but_there(lambda device: rb.grad(lambda x: square(x).sum())(on(device, floats(3))))


def test_the_gradient_of_an_unused_argument_and_of_a_moved_one_is_where_that_is():
    x, unused = rb.asarray(floats(3)), on("opencl", floats(2))
    grads = rb.grad(lambda x, _: (x.to_device("opencl") ** 2).sum(), (0, 1))(x, unused)
    assert [g.device for g in grads] == ["cpu", "opencl"]
    np.testing.assert_allclose(grads[0], 2 * floats(3))
