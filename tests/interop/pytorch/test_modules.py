"""`nn.from_torch` gives a real Module."""

import copy
import pickle

import numpy as np
import pytest
import torch
from support.torch_backend import Applying, leaf, tensors_in

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import nn, optim
from rabbet.train import Trainer

pytestmark = pytest.mark.filterwarnings("error::rabbet.RabbetWarning")
X = np.random.default_rng(0).standard_normal((6, 4), np.float32)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layers = torch.nn.Linear(4, 4, bias=False), torch.nn.BatchNorm1d(4), torch.nn.ReLU(True)
        self.body = torch.nn.Sequential(*layers)
        self.tied, self.head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 3)
        self.tied.weight = self.body[0].weight
        self.head.bias.requires_grad = False
        self.register_buffer("shift", torch.ones(4), persistent=False)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, scale=1.0):
        self.calls = self.calls + 1
        return self.head(self.tied(self.body(x)) + self.shift) * scale


def assert_close(ours, theirs, tolerance=1e-4):
    np.testing.assert_allclose(ours, theirs.detach().float(), rtol=tolerance, atol=tolerance)


def test_it_has_the_same_keys_ties_and_frozen_parameters():
    original = Net()
    model = nn.from_torch(original)
    assert list(model.state_dict()) == list(original.state_dict())
    assert model.tied.weight is model.body[0].weight and not model.head.bias.requires_grad
    assert_close(model.body(X), original.body(torch.tensor(X)))


@pytest.mark.parametrize("wrap", [lambda f: f, rb.jit], ids=["eager", "jit"])
def test_it_trains_as_in_pytorch_and_its_weights_go_back(wrap):
    original, untouched = Net(), Net()
    model = nn.from_torch(untouched)
    ours, theirs = optim.SGD(model.parameters(), 0.1), torch.optim.SGD(original.parameters(), 0.1)

    @wrap
    def step(x):
        ours.step(rb.grad(lambda model: (model(x, scale=2.0) ** 2).mean())(model))

    for _ in range(3):
        step(X)
        theirs.zero_grad()
        original(torch.tensor(X), scale=2.0).square().mean().backward()
        theirs.step()
    torch.testing.assert_close(untouched.state_dict(), Net().state_dict())
    untouched.load_state_dict({k: torch.tensor(np.array(v)) for k, v in model.state_dict().items()})
    torch.testing.assert_close(untouched.state_dict(), original.state_dict(), rtol=1e-4, atol=1e-4)


def test_train_and_eval_reach_a_compiled_call():
    original = Net()
    model = nn.from_torch(original)
    forward = rb.jit(model)
    for change in (lambda m: m.eval(), lambda m: m.train(), lambda m: m.body.eval()):
        change(model), change(original)
        assert_close(forward(X), original(torch.tensor(X)))
    assert float(model.calls) == 3


def test_autocast_and_other_dtypes():
    original = Net().eval()
    model = nn.from_torch(original)
    narrow = model.autocast(rb.bfloat16)(X)
    assert narrow.dtype == rb.bfloat16
    assert_close(narrow.astype(rb.float32), original(torch.tensor(X)), 0.05)
    assert model.autocast(None).to(rb.float64)(X.astype(np.float64)).dtype == rb.float64


def test_it_is_saved_copied_and_pickled(tmp_path):
    model = nn.from_torch(Net().eval())
    model.head.weight[...] = 1
    rb.save(tmp_path / "net.safetensors", model.state_dict())
    loaded = nn.from_torch(Net().eval())
    loaded.load_state_dict(rb.load(tmp_path / "net.safetensors"))
    for twin in loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(twin(X), model(X))


def test_the_trainer_fits_it():
    model, labels = nn.from_torch(Net()), np.arange(6) % 3
    before = float(F.cross_entropy(model(X), labels))
    Trainer(model, optim.Adam(model.parameters(), 0.05), F.cross_entropy).fit(
        (X, labels), epochs=20
    )
    assert float(F.cross_entropy(model.train()(X), labels)) < before / 2


def test_one_of_our_layers_can_take_a_childs_place():
    model = nn.from_torch(Net().eval())
    model.head = nn.Linear(4, 7)
    gradients = rb.jit(rb.grad(lambda model: model(X).sum()))(model)
    assert gradients["head.bias"].tolist() == [6] * 7 and gradients["tied.bias"].any()


def test_vmap_and_second_derivatives():
    model = nn.from_torch(Applying(lambda x: x.sin().sum()))
    np.testing.assert_allclose(rb.vmap(rb.grad(model))(X), np.cos(X), atol=1e-6)
    np.testing.assert_allclose(rb.hessian(model)(X[0]), np.diag(-np.sin(X[0])), atol=1e-6)


def test_named_sizes():
    original = Net().eval()
    forward = rb.jit(nn.from_torch(original)).compile(rb.Spec(("rows", 4)))
    for rows in 1, 2, 6:
        assert_close(forward(X[:rows]), original(torch.tensor(X[:rows])))


@pytest.mark.parametrize(
    "layer",
    [
        torch.nn.ZeroPad2d(1),
        torch.nn.CircularPad2d(1),
        torch.nn.Unfold(2),
        torch.nn.Sequential(
            torch.nn.Flatten(1, 2),
            torch.nn.TransformerEncoderLayer(2, 1, 2, 0, batch_first=True, norm_first=True),
        ),
        Applying(lambda x: torch.nn.functional.affine_grid(x[:, 0, :, [0, 1, 0]], x.shape, False)),
        Applying(lambda x: x.transpose(0, 2).log_softmax(-1)),
    ],
    ids=["zeros", "circular", "unfold", "transformer", "grid", "transposed"],
)
def test_named_sizes_where_pytorchs_native_rule_would_fix_them(layer):
    forward = rb.jit(nn.from_torch(layer)).compile(rb.Spec(("n", 1, 2, 2)))
    for n in 1, 6:
        pictures = X[:n].reshape(n, 1, 2, 2)
        assert_close(forward(pictures), layer(torch.tensor(pictures)))


@pytest.mark.parametrize(
    "layer",
    [
        "LSTM(4, 5, 2, bidirectional=True, batch_first=True, proj_size=3)",
        "GRU(4, 5, 2, bias=False)",
        "RNN(4, 5, nonlinearity='relu')",
        "TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True).eval()",
        "utils.parametrizations.weight_norm(torch.nn.Conv1d(3, 2, 3))",
        "utils.spectral_norm(torch.nn.Linear(4, 3))",
    ],
)
def test_pytorchs_own_layers(layer):
    torch.manual_seed(0)
    original, x = eval(f"torch.nn.{layer}"), leaf(2, 3, 4).detach()
    model = nn.from_torch(original)
    expected = sum(y.sin().sum() for y in tensors_in(original(x)))
    expected.backward()
    loss, gradients = rb.jit(
        rb.value_and_grad(lambda m: sum(rb.sin(y).sum() for y in rb.tree.leaves(m(x.numpy()))))
    )(model)
    assert_close(loss, expected)
    for name, parameter in original.named_parameters():
        assert_close(gradients[name], parameter.grad)


def test_what_cannot_be_converted_names_the_operator_and_the_line():
    def function(x):
        return torch.i0(x)

    line = function.__code__.co_firstlineno + 1
    with pytest.raises(rb.TraceError, match=rf"aten.i0.*test_modules.py:{line}"):
        nn.from_torch(Applying(function))(X)


def test_a_branch_on_data_works_eagerly_and_is_refused_under_jit():
    model = nn.from_torch(Applying(lambda x: x if x.sum() > 0 else -x))
    np.testing.assert_array_equal(model(-abs(X)), abs(X))
    with pytest.raises(rb.TraceError, match=r"not known yet.*test_modules.py"):
        rb.jit(model)(X)


def test_a_parameter_from_outside_the_module_is_refused():
    outside = leaf(4)
    with pytest.raises(rb.TraceError, match="that the Module does not hold"):
        nn.from_torch(Applying(lambda x: x * outside))(X)


def test_python_state_that_forward_changes_is_not_frozen_in_silence():
    class Counting(torch.nn.Module):
        steps = 0

        def forward(self, x):
            self.steps += 1
            return x * self.steps

    with pytest.warns(rb.RabbetWarning, match="steps"):
        rb.jit(nn.from_torch(Counting()))(X)


@pytest.mark.parametrize("wrap", [lambda f: f, rb.jit], ids=["eager", "jit"])
def test_a_tensor_that_forward_keeps_is_there_for_the_caller_and_the_next_call(wrap):
    class Summing(torch.nn.Module):
        total = None

        def forward(self, x):
            self.total = x * 1 if self.total is None else self.total + x
            return self.total * 2

    model = nn.from_torch(Summing())
    forward = wrap(model)
    for calls in range(1, 5):
        np.testing.assert_allclose(forward(X), 2 * calls * X, rtol=1e-6)
        np.testing.assert_allclose(model.total, calls * X, rtol=1e-6)


def test_a_compiled_call_follows_what_forward_reads_and_compiles_once_for_each_mode():
    settings = {"scale": 2.0}
    model = nn.from_torch(torch.nn.Sequential(Net(), Applying(lambda x: x * 0 + settings["scale"])))
    forward = rb.jit(model)
    for mode in True, False, True, False:
        model.train(mode)
        assert forward(X).max() == 2
    assert forward.cache_info().misses == 2
    settings["scale"] = 3.0
    assert forward(X).max() == 3


def test_hooks_on_gradients_are_not_dropped_in_silence():
    original = Net()
    original.head.weight.register_hook(torch.neg)
    with pytest.raises(rb.TraceError, match=r"backward hook of head.weight"):
        nn.from_torch(original)
    with pytest.raises(rb.TraceError, match=r"a hook on a tensor's gradient.*test_modules.py"):
        nn.from_torch(Applying(lambda x: x.register_hook(torch.neg)))(X)


def test_code_that_asks_whether_a_tensor_requires_a_gradient_is_told_the_truth():
    model = nn.from_torch(Applying(lambda x: x * x.sin().requires_grad + x.detach().requires_grad))
    np.testing.assert_array_equal(model(X), X)
