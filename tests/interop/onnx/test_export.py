"""What an exported file is called with and holds, and what is refused."""

import errno
import inspect
import os

import numpy as np
import onnx
import pytest
import torch
from support.comparing import assert_near
from support.exporting import SIZES, Exported, assert_exports, floats, ids

import rabbet as rb
import rabbet.nn.functional as F
import rabbet.onnx
from rabbet import nn
from rabbet.interop.onnx.exporter import files


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(40, 8), nn.Linear(8, 40)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", np.arange(8, dtype="float32"))

    def forward(self, tokens, state):
        h = self.embed(tokens) + state[0] * state[1] + self.shift
        return {"logits": self.head(h), "last": h[:, -1]}


TIED = ids("n", "t"), (floats(8), floats("n", 1, 1))


def shapes_of(values):
    return {
        x.name: [d.dim_param or d.dim_value for d in x.type.tensor_type.shape.dim] for x in values
    }


def weights_of(exported):
    names = [tensor.name for tensor in exported.graph.initializer]
    return sorted(name for name in names if not name.startswith("constant"))


def test_inputs_outputs_and_weights_keep_their_names_and_sizes(tmp_path):
    exported = assert_exports(tmp_path, Tied(), *TIED)
    inputs = {"tokens": ["n", "t"], "state_0": [8], "state_1": ["n", 1, 1]}
    assert shapes_of(exported.graph.input) == inputs
    assert shapes_of(exported.graph.output) == {"logits": ["n", "t", 40], "last": ["n", 8]}
    assert weights_of(exported) == ["embed.weight", "head.bias", "shift"]


def test_a_function_names_the_weights_of_the_modules_that_it_calls(tmp_path):
    model, other, scale = nn.Sequential(nn.Linear(4, 4)), nn.Linear(4, 2), rb.full(2, 3, rb.float32)

    @rb.jit
    def function(bias, times):
        return other(model[0](bias)) * scale * times, bias

    exported = assert_exports(tmp_path, function, floats("n", 4), 3)
    assert [*shapes_of(exported.graph.input)] == ["bias"]
    assert [*shapes_of(exported.graph.output)] == ["output_0", "output_1"]
    assert weights_of(exported) == ["0.bias", "0.weight", "bias_1", "weight", "weight_1"]


def test_an_example_array_gives_its_shape_and_not_its_values(tmp_path):
    class Foreign:
        def __array__(self, dtype=None, copy=None):
            return np.ones(2)

    examples = np.ones(2, "int8"), rb.ones(2), Foreign()
    exported = Exported(tmp_path / "a.onnx", lambda x, y, z: x - y * z, *examples)
    assert exported(np.int8([5, 7]), [1.0, 2.0], [2.0, 3.0])[0].tolist() == [3, 1]


SIZED = {
    "slices": lambda x: (x[1:, ::2], x[::-1, -2::-3], x[:, :9], rb.roll(x, 2, axis=1)),
    "updates": lambda x: (x.at[:, 1::2].set(0), x.at[:1, ::-1].add(x[-1:]), rb.pad(x, 2)),
    "counts": lambda x: (x.mean(), rb.arange(x.size // 3), rb.eye(x.shape[1] % 4), x.reshape(-1)),
    "sorting": lambda x: (rb.sort(x, axis=0), rb.searchsorted(rb.sort(x[0]), x), x.cumprod(1)),
    "scan": lambda x: rb.scan(
        lambda c, row: (rb.tanh(c + row), c.sum()), x[0], x.T.T, reverse=True
    ),
    "no steps": lambda x: rb.scan(lambda c, row: (c + row, c > 0), x[0], x[1:]),
    "known": lambda x: rb.cond(rb.asarray(3) % 2 == 1, lambda y: y[:0], lambda y: -y[:0], x),
    "repeat": lambda x: rb.scan(lambda c, _: (c * 0.5, c), x, length=x.shape[1]),
    "while": lambda x: rb.while_loop(lambda c: abs(c).sum() > 1, lambda c: c / x.shape[1], x),
    "cond": lambda x: rb.cond(x.shape[1] > x[0, 0] + 8, lambda y: y, lambda y: y[::-1] * x, x),
    "gradient": rb.grad(
        lambda x: F.max_pool1d(F.conv1d(x[:, None], x[:1, None, 0, None]), 2).sum()
    ),
}
LOOPS = {"scan": "Scan", "repeat": "Scan", "while": "Loop", "cond": "If"}


@pytest.mark.parametrize("name", SIZED)
def test_named_sizes_stay_symbolic_and_loops_stay_loops(tmp_path, name):
    exported = assert_exports(tmp_path, SIZED[name], floats("n", "t"))
    assert name not in LOOPS or exported.operators.count(LOOPS[name]) == 1


def test_a_size_is_found_from_a_multiple_of_it(tmp_path):
    assert_exports(tmp_path, lambda x: rb.arange(len(x[0]) + x.shape[0] // 2), floats("2 * n", 3))
    with pytest.raises(rb.ShapeError, match="'n' cannot be told from the inputs' shapes"):
        rabbet.onnx.export(lambda x: rb.arange(x.size + 1), tmp_path / "a", floats("n * n"))


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (nn.Embedding(3, 2), 2, [-1, 3]),
        (lambda i: rb.arange(3.0)[i], -3, [-4, 3]),
        (lambda i: rb.eye(3)[i, i + 1], -3, [-4, 2]),
        (lambda i: rb.zeros(3).at[i].add(1), -1, [-4, 3]),
        (lambda i: F.one_hot(i, 3), 0, [-1, 3]),
        (lambda i: (F.one_hot(i, 3), i)[1], 0, [-1]),
        (lambda i: 2**i, 62, [-1]),
    ],
)
def test_what_raises_in_rabbet_fails_in_the_file(tmp_path, function, good, bad):
    exported = Exported(tmp_path / "a.onnx", function, ids("n"))
    assert_near(exported([0, good]), function(rb.asarray([0, good])))
    for index in bad:
        with pytest.raises(Exception, match="indices element out of data bounds"):
            exported([0, index])


def test_one_error_lists_all_that_a_file_cannot_do_with_the_lines(tmp_path):
    class Awkward(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.drop = nn.BatchNorm1d(4), nn.Dropout()

        def forward(self, x):
            x = self.norm(x)
            x = self.drop(x)
            self.last = x + 1
            x = rb.linalg.cholesky(x)
            rb.debug.print("{}", x)
            return rb.fft.rfft(x).real

    with pytest.raises(rb.TraceError) as raised:
        rabbet.onnx.export(Awkward(), tmp_path / "a.onnx", floats(4, 4))
    first = inspect.getsourcelines(Awkward.forward)[1] + 1
    faults = [
        "norm.running_var, norm.num_batches_tracked",
        "draws random numbers",
        "assigns Awkward.last",
    ]
    faults += ["cholesky of float32", "callback of float32", "complex numbers"]
    for line, fault in enumerate(faults, first):
        assert f"{fault}, at {__file__}:{line}\n" in str(raised.value)
    assert "call model.eval()" in str(raised.value) and not any(tmp_path.iterdir())


def double_in_place(x):
    x *= 2
    return x


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((double_in_place, "a", floats(2)), "it writes to x, at"),
        ((lambda x: x, "a", rb.Spec(2, rb.complex64)), "complex numbers"),
        ((nn.Linear(2, 2), "a", (1, 2)), r"write rb.Spec\(\(1, 2\)"),
        ((nn.Linear(2, 2), floats(2)), "the file's path second"),
        ((nn.ReLU, "a", floats(2)), "a Module or a function first"),
        ((nn.Linear(None, 2), "a", floats(2)), "Call model.init"),
        ((lambda x: (x, "text"), "a", floats(2)), "output_1 is a str"),
        ((lambda x: None, "a", floats(2)), "holds no array"),
    ],
)
def test_a_mistake_is_named(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(rb.RabbetError, match=message):
        rabbet.onnx.export(*arguments)


def test_weights_too_large_for_one_file_go_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LARGEST_MESSAGE", 4096)
    for _ in range(2):
        exported = assert_exports(tmp_path, Tied(), *TIED, sizes=SIZES[:1])
    (apart,) = [tensor for tensor in exported.graph.initializer if tensor.external_data]
    beside = apart.external_data[0].value
    assert apart.name == "embed.weight"
    assert {file.name for file in tmp_path.iterdir()} == {"model.onnx", beside}


@pytest.mark.parametrize("largest", [4096, files.LARGEST_MESSAGE])
def test_a_failed_write_leaves_the_old_model_with_its_weights(tmp_path, monkeypatch, largest):
    def replace(source, target, real=os.replace):
        if str(target).endswith(".onnx"):
            raise OSError(errno.ENOSPC, "No space left on device")
        real(source, target)

    monkeypatch.setattr(files, "LARGEST_MESSAGE", largest)
    rabbet.onnx.export(Tied(), path := tmp_path / "a.onnx", *TIED)
    before = onnx.load(path), {*tmp_path.iterdir()}
    monkeypatch.setattr("os.replace", replace)
    with pytest.raises(OSError, match="No space"):
        rabbet.onnx.export(Tied(), path, *TIED)
    assert (onnx.load(path), {*tmp_path.iterdir()}) == before


@pytest.mark.full
def test_a_model_of_over_two_gigabytes_runs(tmp_path):
    table = rb.zeros((2**19 + 9, 1024), rb.float32)
    table[-1] = 7
    exported = Exported(tmp_path / "a.onnx", lambda i: table[i], ids("n"))
    assert exported([0, -1])[0].mean(axis=1).tolist() == [0, 7]
    for file in tmp_path.iterdir():
        file.unlink()


def test_a_loaded_model_exports_again_with_the_same_names(tmp_path):
    first = Exported(tmp_path / "first.onnx", Tied(), *TIED)
    again = assert_exports(tmp_path, rabbet.onnx.load(first.path), *rb.tree.leaves(TIED))
    assert shapes_of(again.graph.input) == shapes_of(first.graph.input)
    assert shapes_of(again.graph.output) == shapes_of(first.graph.output)
    assert weights_of(again) == weights_of(first)


@pytest.mark.full
def test_a_model_from_pytorch_gives_pytorchs_answer(tmp_path):
    layers = torch.nn.Conv1d(4, 6, 3), torch.nn.BatchNorm1d(6), torch.nn.GELU()
    original = torch.nn.Sequential(*layers).eval()
    exported = assert_exports(tmp_path, nn.from_torch(original), floats("n", 4, "t"))
    x = torch.randn(2, 4, 9)
    assert_near(exported(x), original(x).detach().numpy())
    assert {*weights_of(exported)} == original.state_dict().keys() - {"1.num_batches_tracked"}
    assert [*shapes_of(exported.graph.input)] == ["input"]


def test_parameters_and_buffers_come_back_as_what_they_were_whatever_their_names(tmp_path):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.constant = nn.Parameter(np.float32([1, 2]))
            self.register_buffer("table", np.ones((9000, 2), "float32"))
            self.register_buffer("scale", np.float32(3))

        def forward(self, x):
            return x * self.constant * self.scale + self.table + np.float32([5, 6])

    again = rabbet.onnx.load(Exported(tmp_path / "a.onnx", Scaled(), floats(2)).path)
    assert dict(again.named_parameters()).keys() == {"constant"}
    assert again.state_dict().keys() == {"constant", "table", "scale"}
