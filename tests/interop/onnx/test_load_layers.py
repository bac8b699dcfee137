"""Layers that exporters spell out reach the fused kernels, and mean what they meant."""

import io

import numpy as np
import onnx
import pytest
import torch
from support.onnx_models import (
    assert_agrees,
    attending,
    load,
    normal,
    parsed,
    primitives_in,
    with_names,
)

import rabbet as rb

NUMBERS = {"half": 0.5, "one": 1, "two": 2, "three": 3, "eps": 1e-3, "root": 2**0.5}
NUMBERS |= {"cubic": 0.044715, "slope": (2 / np.pi) ** 0.5}
MEAN = "ReduceMean <axes = [{}]>"
SQUARES = "s = Pow (d, two) v = {0} (s) e = Add (v, eps) r = Sqrt (e) "
ERF = "u = Div (x, {}) e = Erf (u) g = Add (e, one) "
TANH = "c = Pow (x, three) k = Mul (c, cubic) p = Add (x, k) u = Mul (p, slope) e = Tanh (u) "
SPELT_OUT = {
    "layer norm": (
        ("m = {0} (x) d = Sub (x, m) " + SQUARES + "y = Div (d, r)").format(MEAN.format(-1)),
        "standardize",
    ),
    "norm of channels": (
        ("m = {0} (x) d = Sub (x, m) " + SQUARES + "y = Div (d, r)").format(MEAN.format(1)),
        "standardize",
    ),
    "means over two different axes": (
        f"m = {MEAN.format(0)} (x) d = Sub (x, m) {SQUARES.format(MEAN.format(2))} y = Div (d, r)",
        "standardize",
    ),
    "rms norm": (
        f"d = Cast <to = 1> (x) {SQUARES.format(MEAN.format(-1))} i=Reciprocal(r) y = Mul (x, i)",
        "standardize",
    ),
    "another's deviation": (f"d = Exp (x) {SQUARES.format(MEAN.format(-1))} y = Div (x, r)", None),
    "gelu": (ERF.format("root") + "h = Mul (x, g) y = Mul (h, half)", "gelu"),
    "gelu, halved first": (ERF.format("root") + "h = Mul (half, g) y = Mul (x, h)", "gelu"),
    "not quite gelu": (ERF.format("two") + "h = Mul (x, g) y = Mul (h, half)", None),
    "tanh gelu": (TANH + "g = Add (one, e) h = Mul (x, half) y = Mul (h, g)", "gelu_tanh"),
}


@pytest.mark.parametrize(("nodes", "layer"), SPELT_OUT.values(), ids=SPELT_OUT)
def test_norms_and_gelu_are_recognised_and_keep_their_nans(nodes, layer):
    numbers = {name: np.float32(number) for name, number in NUMBERS.items()}
    proto = parsed(f"g (float[3, 4, 5] x) => (float[3, 4, 5] y) {{ {nodes} }}", 13, **numbers)
    model, x = load(proto), normal(3, 4, 5)
    x[0, 0, 0], x[1, 1, 1] = np.nan, -np.inf
    assert_agrees(model, proto, x)
    found = {"standardize", "gelu", "gelu_tanh"}.intersection(primitives_in(model, x))
    assert found == ({layer} if layer else set())


@pytest.mark.parametrize("axis", [0, 1])
def test_log_softmax_is_recognised_only_where_both_reductions_have_one_axis(axis):
    nodes = f"m = ReduceMax <axes = [{axis}]> (x) d = Sub (x, m) e = Exp (d) "
    nodes += "s = ReduceSum <axes = [1]> (e) l = Log (s) y = Sub (d, l)"
    proto = parsed(f"g (float[3, 4] x) => (float[3, 4] y) {{ {nodes} }}", 12)
    model, x = load(proto), normal(3, 4)
    assert_agrees(model, proto, x)
    assert ("log1p" in primitives_in(model, x)) == (axis == 1)


BY_MASK = "p = Softmax <axis = -1> (m) top = ReduceMax <axes = [-1]> (bias) "
BY_MASK += "blind = Equal (top, {}) w = Where (blind, zero, p)"
GUARDED = "p = Softmax <axis = -1> (m) bad = IsNaN (p) w = Where (bad, zero, p)"
ADDED = "bias = Where (seen, zero, {}) d = Div (s, two) m = Add (d, bias)"
BIASED = "padding = Where (seen, zero, lowest) d = Add (table, s) m = Add (d, padding)"
CAUSAL = np.where(np.tri(5), 0, np.finfo("float32").min).astype("float32")
ATTENTION = {
    "no mask": (attending("m = Mul (two, s)"), True),
    "added -inf": (attending(ADDED.format("never")), True),
    "added lowest": (attending(ADDED.format("lowest")), True),
    "guarded by the mask": (attending(ADDED.format("never"), BY_MASK.format("never"), 17), True),
    "guarded otherwise": (attending(ADDED.format("never"), BY_MASK.format("zero"), 17), False),
    "guarded": (attending(ADDED.format("never"), GUARDED), True),
    "filled -inf": (attending("m = Where (seen, s, never)"), True),
    "filled lowest": (attending("hidden = Not (seen) m = Where (hidden, lowest, s)"), True),
    "causal": (attending("m = Add (s, mask)", mask=CAUSAL), True),
    "anticausal": (attending("m = Add (s, mask)", mask=CAUSAL.T), True),
    "learnt bias": (attending("m = Add (bias, s)", bias=normal(2, 5, 5)), True),
    "all seen": (attending("m = Where (mask, s, lowest)", mask=np.ones((5, 5), bool)), True),
    "bias and mask": (attending(BIASED, table=normal(2, 5, 5)), True),
    "filled zero": (attending("m = Where (seen, s, zero)"), False),
    "learnt scale": (attending("m = Mul (s, scale)", scale=np.float32([0.3])), False),
    "over queries": (attending("m = Div (s, two)", "w = Softmax <axis = 2> (m)"), False),
    "old softmax": (attending("m = Div (s, two)", "w = Softmax (m)", 11), False),
}


@pytest.mark.parametrize(("proto", "is_fused"), ATTENTION.values(), ids=ATTENTION)
def test_attention_is_recognised_and_rows_that_see_no_key_are_as_written(proto, is_fused):
    seen = np.array([[1, 1, 0, 1, 0], [0, 0, 0, 0, 0]], bool)[:, None, None]
    model, inputs = load(proto), [*(normal(2, 2, 5, 4, seed=n) for n in range(3)), seen]
    assert ("attention" in primitives_in(model, *inputs)) == is_fused
    assert "mask" not in model.state_dict()
    with rb.config.override(backend="interpreter"):
        assert_agrees(model, proto, *inputs)


def test_autocast_leaves_a_mask_as_wide_as_it_was():
    proto, hidden = attending(ADDED.format("lowest")), np.zeros((1, 1, 1, 3), bool)
    with rb.config.override(backend="interpreter"):
        model = load(proto).autocast(rb.bfloat16)
        assert_agrees(model, proto, *[normal(1, 2, 3, 4)] * 3, hidden, bound=2e-2)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(("dynamo", "opset"), [(True, 18), (False, 14)])
@pytest.mark.parametrize("family", ["Bert", "Llama"])
def test_what_pytorch_exports_is_fused_for_any_batch_and_length(family, dynamo, opset, attention):
    import transformers

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
            config = getattr(transformers, f"{family}Config")(
                num_hidden_layers=2, vocab_size=50, attn_implementation=attention, **sizes
            )
            self.inner = getattr(transformers, f"{family}Model")(config)

        def forward(self, ids, mask):
            return self.inner(input_ids=ids, attention_mask=mask, use_cache=False)[0]

    def batch(rows, length):
        ids = np.random.default_rng(0).integers(50, size=(rows, length))
        return ids, (np.arange(length) < length - np.arange(rows)[:, None]).astype("int64")

    example, axes = tuple(map(torch.from_numpy, batch(2, 7))), {0: "b", 1: "n"}
    if dynamo:
        program = torch.onnx.export(
            Encoder().eval(), example, opset_version=opset, dynamic_shapes=(axes, axes)
        )
        proto = program.model_proto
    else:
        file, names = io.BytesIO(), {"ids": axes, "mask": axes}
        settings = {"input_names": list(names), "dynamic_axes": names, "opset_version": opset}
        torch.onnx.export(Encoder().eval(), example, file, dynamo=False, **settings)
        proto = onnx.load_from_string(file.getvalue())
    model = load(proto)
    found = primitives_in(model, *batch(2, 7))
    counts = [found.count(name) for name in ("attention", "standardize", "gelu")]
    assert counts == [2, 5, 2 * (family == "Bert")]
    compiled = with_names(model, *[rb.Spec(("b", "n"), rb.int64)] * 2)
    for rows, length in (1, 1), (3, 9):
        assert_agrees(compiled, proto, *batch(rows, length))


@pytest.mark.full
def test_a_published_sentence_encoder_serves_any_batch_and_length_from_one_compile():
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    forward = rb.jit(load(path))
    compiled = forward.compile(*[rb.Spec(("batch", "length"), rb.int64)] * 3)
    for rows, length in (1, 1), (1, 17), (5, 40), (2, 512):
        ids = np.random.default_rng(0).integers(30522, size=(rows, length))
        mask = (np.arange(length) < length - 3 * np.arange(rows)[:, None]).astype("int64")
        assert_agrees(compiled, path, ids, mask, ids % 2, bound=1e-4)
    assert forward.cache_info().misses == 1
