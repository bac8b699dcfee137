"""The Module that `load` gives."""

import copy
import pickle

import numpy as np
import onnx
import pytest
from support.devices import require
from support.onnx_models import (
    assert_agrees,
    classifier,
    expected,
    load,
    looping,
    normal,
    parsed,
    primitives_in,
    reshaping,
    with_names,
)

import rabbet as rb
from rabbet import nn, optim


def test_weights_keep_their_names_and_statistics_and_numbers_are_not_trained():
    model = load(classifier())
    trained = {"fc.weight", "fc.bias", "head", "norm.scale", "norm.shift"}
    assert dict(model.named_parameters()).keys() == trained
    assert model.state_dict().keys() == trained | {"norm.mean", "norm.variance"}
    assert np.array_equal(model.fc.weight, normal(16, 24))


def test_any_name_can_be_a_weights():
    names = ["forward", "a", "a.b", "a..", "x.to", "__class__", "/p:0", "1." * 999, '"""\n']
    proto = parsed("g (float[2] x) => (float[2] y) { y = Sum (x) }")
    proto.graph.node[0].input.extend(names)
    for number, name in enumerate(names):
        proto.graph.initializer.append(onnx.numpy_helper.from_array(normal(2, seed=number), name))
    model = load(proto)
    assert set(names) - model.state_dict().keys() == {"forward", "__class__"}
    assert len(model.state_dict()) == len(names)
    assert_agrees(rb.jit(model), proto, normal(2))


def test_the_names_of_buffers_and_inputs_stay_text_in_compiled_calls():
    proto, odd = classifier(), "'\"\n)]{0} %s \\"
    for named in *proto.graph.initializer, *proto.graph.input:
        named.name += odd
    for node in proto.graph.node:
        node.name = odd
        node.input[:] = [name if name in "hzrp" else name + odd for name in node.input]
    compiled, x = rb.jit(load(proto)), normal(2, 24)
    for _ in range(3):  # Later calls go through generated code.
        assert_agrees(lambda x: compiled(**{"x" + odd: x}), classifier(), x)


def test_gradients_are_those_of_finite_differences():
    proto, x = classifier(), normal(5, 24)
    gradient = rb.grad(lambda model: model(x).sum())(load(proto))["fc.bias"]
    (bias,) = [tensor for tensor in proto.graph.initializer if tensor.name == "fc.bias"]
    direction, totals = normal(16, seed=9), []
    for step in 0.01, -0.01:
        bias.raw_data = (normal(16) + step * direction).tobytes()
        totals.append(expected(proto, x)[0].sum())
    assert float(gradient @ direction) == pytest.approx((totals[0] - totals[1]) / 0.02, rel=1e-2)


def test_a_loaded_model_is_fine_tuned_saved_and_copied(tmp_path):
    model, x, labels = load(classifier()), normal(9, 24), np.arange(9) % 3
    untouched, adam = copy.deepcopy(model), optim.Adam(model.parameters(), 0.05)

    @rb.jit
    def step():
        loss, grads = rb.value_and_grad(lambda m: nn.functional.cross_entropy(m(x), labels))(model)
        adam.step(grads)
        return loss

    losses = [float(step()) for _ in range(30)]
    assert losses[-1] < losses[0] / 10
    assert_agrees(untouched, classifier(), x)
    rb.save(tmp_path / "tuned.safetensors", model)
    untouched.load_state_dict(rb.load(tmp_path / "tuned.safetensors"))
    assert np.array_equal(untouched(x), model(x))
    assert np.array_equal(pickle.loads(pickle.dumps(model))(x), model(x))


def test_autocast_rounds_products_and_keeps_the_declared_types():
    model, x = load(classifier()).autocast(rb.bfloat16), normal(5, 24)
    assert_agrees(model, classifier(), x, bound=3e-2)
    assert abs(model(x) - expected(classifier(), x)[0]).max() > 1e-4


def test_inputs_go_by_order_or_name_and_must_be_as_declared():
    model = load(parsed("g (float[n, 2] x, int64[n] k) => (float[n, 2] y) { y = Gather (x, k) }"))
    x, k = normal(3, 2), np.int32([2, 0, 1])
    assert np.array_equal(model(k=k, x=x), x[k])
    assert model(x.astype("float64"), k=[2, 0, 1]).dtype == rb.float32
    for arguments, keywords, error, words in [
        ((x,), {}, TypeError, "'k' is missing"),
        ((x, k), {"x": x, "z": x}, TypeError, "'x' is given twice, and it has no input 'z'"),
        ((x, k, k), {}, TypeError, "3 are given"),
        ((x, x[:, 0]), {}, TypeError, r"k: int64\[n\] is given float32"),
        ((x.T, k), {}, ValueError, r"x: float32\[n, 2\] is given shape \(2, 3\)"),
        ((x, k + 1), {}, IndexError, r"the node for 'y' \(Gather\): index 3 is out of range"),
    ]:
        with pytest.raises(error, match=words):
            model(*arguments, **keywords)


def test_writing_to_a_result_changes_no_weight_input_or_constant():
    text = "g (float[2] x) => (float[2] a, float[2] w, int64[2] c) { a = Identity (x) }"
    model, x = load(parsed(text, w=np.float32([1, 2]), c=[3, 4])), rb.ones(2, rb.float32)
    for result in model(x):
        result[0] = 0
    assert [result.tolist() for result in model(x)] == [[1, 1], [1, 2], [3, 4]]


def test_arithmetic_on_shapes_stays_symbolic_so_one_program_serves_all_sizes():
    proto = reshaping()
    compiled = with_names(load(proto), rb.Spec(("b", "n", 6)))
    for shape in (1, 1, 6), (2, 5, 6), (3, 2, 6):
        assert_agrees(compiled, proto, normal(*shape))
    assert_agrees(load(proto), proto, normal(2, 3, 6))


@pytest.mark.full
def test_constants_and_ranges_follow_a_model_to_its_device():
    model = load(reshaping()).to(require("opencl"))
    assert_agrees(model, reshaping(), normal(2, 3, 6))


def test_a_comparison_of_named_sizes_that_only_a_call_can_decide_is_made_at_the_call():
    text = """g (float[n] x) => (bool[1] y, int64[1] z) {
        n = Shape (x)
        y = Greater (n, three)
        less = Sub (n, three)
        z = Div (less, two)
    }"""
    proto = parsed(text, two=[2], three=[3])
    compiled = with_names(load(proto), rb.Spec(("n",)))
    for n in 0, 2, 3, 4, 8:
        assert_agrees(compiled, proto, normal(n))


def test_a_slice_up_to_a_named_size_stops_at_the_end_of_its_axis():
    text = """g (float[n] x) => (float[?] y, float[?] z) {
        n = Shape (x)
        y = Slice (table, one, n)
        z = Slice (table, n, end)
    }"""
    proto = parsed(text, table=normal(4), one=[1], end=[2**63 - 1])
    compiled = with_names(load(proto), rb.Spec(("n",)))
    for n in 0, 3, 4, 9:
        assert_agrees(compiled, proto, normal(n))


def test_sizes_that_are_halved_or_rounded_up_in_floats_stay_symbolic():
    text = """g (float[n] x) => (float[?] y, float[?] z, float[1] third) {
        n = Shape (x)
        real = Cast <to = 1> (n)
        more = Mul (factor, real)
        down = Cast <to = 7> (more)
        y = ConstantOfShape (down)
        third = Div (real, three)
        ceiling = Ceil (third)
        up = Cast <to = 7> (ceiling)
        z = ConstantOfShape (up)
    }"""
    proto = parsed(text, factor=np.float32(1.5), three=np.float32(3))
    compiled = with_names(load(proto), rb.Spec(("n",)))
    for n in 0, 1, 3, 7:
        assert_agrees(compiled, proto, normal(n))


def test_shapes_that_depend_on_data_work_eagerly_and_are_refused_by_name_under_jit():
    text = """g (float[n] x, int64[2] shape) => (float[?, ?] y) {
        places = NonZero (x)
        kept = Gather (x, places)
        y = Reshape (kept, shape)
    }"""
    proto, inputs = parsed(text), (np.float32([1, 0, 2, 3, 0, 4]), np.array([2, -1]))
    assert_agrees(load(proto), proto, *inputs)
    with pytest.raises(rb.TraceError, match=r"\(NonZero\).* Call the model eagerly"):
        rb.jit(load(proto))(*inputs)


def test_loops_branches_and_functions_nest_eagerly_and_compiled():
    proto = looping()
    compiled = with_names(load(proto), rb.Spec(("n", 4)), rb.Spec((), rb.int64))
    for function in load(proto), compiled:
        for rows, steps in (2, 0), (3, 1), (1, 4):
            assert_agrees(function, proto, normal(rows, 4), np.int64(steps))


COUNTED = """g (float[3] x) => (float[?] y, float[?, ?] ys) {{
    y, ys = Loop (count, true, x) <body = step (int64 i, bool going, float[?] old)
        => (bool still, float[?] new, float[?] row) {{ {} row = Neg (x) }}>
}}"""
LOOPS = {
    "fixed": ("still = Identity (going) new = Mul (old, x)", 4, True),
    "growing": ("still = Identity (going) new = Concat <axis = 0> (old, x)", 4, False),
    "stopping": ("still = Less (i, two) new = Mul (old, x)", 9, False),
}


@pytest.mark.parametrize(("body", "count", "is_scan"), LOOPS.values(), ids=LOOPS)
def test_a_counted_loop_is_a_scan_or_else_is_unrolled(body, count, is_scan):
    proto = parsed(COUNTED.format(body), count=count, true=True, two=2)
    model = load(proto)
    assert_agrees(model, proto, normal(3))
    assert_agrees(rb.jit(model), proto, normal(3))
    assert ("scan" in primitives_in(lambda x: model(x)[0], normal(3))) == is_scan


def test_a_loop_of_no_steps_gives_empty_stacks():
    model = load(parsed(COUNTED.format(LOOPS["fixed"][0]), count=0, true=True))
    assert [y.shape for y in model(normal(3))] == [(3,), (0, 3)]


def test_a_scan_takes_any_axis_and_direction_and_its_weights_are_trained():
    text = """g (float[2] start, float[2, n] xs) => (float[2] last, float[2, n] ys) {
        last, ys = Scan (start, xs) <num_scan_inputs = 1, scan_input_axes = [1],
            scan_input_directions = [1], scan_output_axes = [-1], scan_output_directions = [0],
            body = step (float[2] old, float[2] x) => (float[2] new, float[2] y) {
                scaled = Mul (old, w)
                new = Add (scaled, x)
                y = Tanh (new)
            }>
    }"""
    proto, inputs = parsed(text, w=normal(2, seed=5)), (normal(2), normal(2, 5))
    model = load(proto)
    assert_agrees(model, proto, *inputs)
    assert_agrees(with_names(model, rb.Spec((2,)), rb.Spec((2, "n"))), proto, *inputs)
    gradient = rb.grad(lambda m: m(*inputs)[1].sum())
    assert abs(gradient(model)["w"]).min() > 0
    np.testing.assert_allclose(rb.jit(gradient)(model)["w"], gradient(model)["w"], 1e-5)


def test_an_operator_that_the_table_lacks_is_run_by_its_schemas_body(monkeypatch):
    from rabbet.interop.onnx.operators import TABLE

    text = "g (float[2, 3] x) => (float[2, 3] y) { e = Elu <alpha = 0.5> (x) y = LogSoftmax (e) }"
    for name in "Elu", "LogSoftmax":
        monkeypatch.delitem(TABLE, name)
    assert_agrees(load(parsed(text)), parsed(text), normal(2, 3))


def test_an_old_file_lists_its_weights_as_inputs_and_has_attributes_for_axes():
    text = """g (float[1, 4] x, float[4] w) => (float[5] y) {
        s = Squeeze <axes = [0]> (x)
        m = Mul (s, w)
        c = Slice <starts = [1], ends = [9]> (m)
        y = Pad <pads = [2, 0], value = 1.5> (c)
    }"""
    proto = parsed(text, 7, w=normal(4))
    proto.ir_version = 3
    assert_agrees(load(proto), proto, normal(1, 4))


def test_a_real_signal_may_lack_its_last_axis_as_pytorch_exports_it():
    text = """g (float[2, 32] x) => (float[?, ?, ?, ?] y) {
        spectrum = STFT (x, step, window)
        y = Transpose <perm = [0, 2, 1, 3]> (spectrum)
    }"""
    proto, x = parsed(text, step=4, window=normal(8)), normal(2, 32)
    frames = np.lib.stride_tricks.sliding_window_view(x, 8, 1)[:, ::4]
    spectrum = np.fft.rfft(frames * normal(8)).swapaxes(1, 2)
    np.testing.assert_allclose(
        load(proto)(x), np.stack([spectrum.real, spectrum.imag], -1), 0, 1e-5
    )


def test_a_backward_slice_from_before_a_named_axis_starts_at_its_first_element():
    text = "g (float[n] x) => (float[?] y) { y = Slice (x, start, end, axis, step) }"
    proto = parsed(text, start=[-3], end=[-(2**63) + 1], axis=[0], step=[-1])
    compiled = with_names(load(proto), rb.Spec(("n",)))
    for n in 0, 1, 2, 3, 5:
        assert_agrees(compiled, proto, normal(n))


def test_an_input_may_be_named_self():
    model = load(parsed("g (float[1] self) => (float[1] y) { y = Neg (self) }"))
    for function in model, rb.jit(model):
        assert function(self=np.float32([2])).tolist() == [-2]


def test_a_signal_of_any_other_rank_is_refused():
    text = "g (float[2, 32, 1, 1] x) => (float[?, ?, ?, ?] y) { y = STFT (x, step, window) }"
    with pytest.raises(rb.ShapeError, match=r"\(STFT\): a signal's axes are batch, time"):
        load(parsed(text, step=4, window=normal(8)))(normal(2, 32, 1, 1))
