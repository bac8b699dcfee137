import numpy as np
import pytest
import torch
from support.comparing import assert_near

import rabbet as rb
from rabbet import nn

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def hidden(*shape):
    """A mask that leaves every query its first key."""
    return (normal(*shape) > 0.5) & (np.arange(shape[-1]) > 0)


def assert_same_layer(make, inputs, options):
    """The same keys, results and gradients. `make` takes either library's `nn`."""
    theirs, ours = make(torch.nn).double(), make(nn).to(rb.float64)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    rng = np.random.default_rng(0)
    state = {name: rng.normal(0, 0.4, x.shape) for name, x in theirs.state_dict().items()}
    theirs.load_state_dict({name: torch.tensor(x) for name, x in state.items()})
    ours.load_state_dict(state)

    def run(layer, convert):
        arrays = {id(x): convert(x) for x in inputs}
        given = {k: convert(x) if isinstance(x, np.ndarray) else x for k, x in options.items()}
        results = layer(*[arrays[id(x)] for x in inputs], **given)
        results = [x for x in results if x is not None] if type(results) is tuple else [results]
        return sum((x**3).sum() for x in results), results

    loss, expected = run(theirs, torch.tensor)
    loss.backward()
    gradients, results = rb.jit(rb.grad(lambda layer: run(layer, rb.asarray), has_aux=True))(ours)
    assert_near(results, [x.detach().numpy() for x in expected], 1e-10)
    for name, parameter in theirs.named_parameters():
        assert_near(gradients[name], parameter.grad.numpy(), 1e-10)


X, MEMORY = normal(3, 2, 8), normal(5, 2, 8)
CAUSAL = ~np.tri(3, dtype=bool)


@pytest.mark.parametrize(
    ("settings", "inputs", "options"),
    [
        ({}, [X] * 3, {"attn_mask": CAUSAL, "is_causal": True}),
        ({"batch_first": True, "bias": False}, [X] * 3, {"key_padding_mask": hidden(3, 2)}),
        ({}, [X, MEMORY, MEMORY], {"attn_mask": normal(4, 3, 5), "average_attn_weights": False}),
        (
            {"kdim": 3, "vdim": 4, "add_bias_kv": True, "add_zero_attn": True},
            [X, normal(5, 2, 3), normal(5, 2, 4)],
            {"attn_mask": hidden(3, 5), "key_padding_mask": hidden(2, 5)},
        ),
        (
            {"batch_first": True},
            [normal(3, 8), normal(5, 8), normal(5, 8) + 1],
            {"attn_mask": hidden(2, 3, 5), "key_padding_mask": hidden(5), "need_weights": False},
        ),
    ],
)
def test_multihead_attention_is_pytorchs(settings, inputs, options):
    assert_same_layer(lambda nn: nn.MultiheadAttention(8, 2, **settings), inputs, options)


def test_an_encoder_layer_is_pytorchs():
    settings = {"activation": "gelu", "norm_first": True, "batch_first": True, "bias": False}
    assert_same_layer(
        lambda nn: nn.TransformerEncoderLayer(8, 2, 6, 0.0, layer_norm_eps=0.1, **settings),
        [X],
        {"src_key_padding_mask": hidden(3, 2)},
    )


def test_a_whole_transformer_is_pytorchs():
    masks = {"src_mask": hidden(5, 5), "tgt_mask": CAUSAL, "memory_mask": hidden(3, 5)}
    for name, length in (("src", 5), ("tgt", 3), ("memory", 5)):
        masks[f"{name}_key_padding_mask"] = hidden(2, length)
    assert_same_layer(lambda nn: nn.Transformer(8, 2, 2, 1, 6, 0.0), [MEMORY, X], masks)


@pytest.mark.parametrize("added", [False, True])
def test_is_causal_needs_no_mask(added):
    layer = nn.MultiheadAttention(8, 2, add_bias_kv=added)
    mask = nn.Transformer.generate_square_subsequent_mask(3)
    assert_near(layer(X, X, X, is_causal=True), layer(X, X, X, attn_mask=mask))


def test_the_weights_returned_under_dropout_are_those_applied():
    rb.random.seed(0)
    layer, x = nn.MultiheadAttention(8, 1, 0.5, bias=False), normal(6, 8)
    out, weights = layer(x, x, x)
    assert (weights == 0).any()
    assert_near(out, weights @ x @ layer.in_proj_weight[16:].T @ layer.out_proj.weight.T)
    assert (layer.eval()(x, x, x)[1] > 0).all()


def test_a_wholly_padded_example_gives_finite_results_and_gradients():
    layer, padding = nn.TransformerEncoderLayer(8, 2, 6), np.array([[False] * 3, [True] * 3])
    results = rb.value_and_grad(lambda m: (m(X, None, padding) ** 3).sum())(layer)
    assert all(rb.isfinite(x).all() for x in rb.tree.leaves(results))


def test_a_layer_takes_named_sizes_and_computes_in_a_half_type():
    layer = nn.TransformerEncoderLayer(8, 2, 6, batch_first=True).eval()
    specs = rb.Spec(("n", "t", 8), rb.float32), rb.Spec(("n", "t"), rb.bool)
    function = rb.jit(lambda x, padding: layer(x, None, padding, True)).compile(*specs)
    x, padding = normal(3, 5, 8).astype(np.float32), hidden(3, 5)
    expected = layer(x, None, padding, True)
    assert_near(function(x, padding), expected)
    narrow = layer.to(rb.bfloat16)(x.astype(rb.bfloat16), None, padding, True)
    assert narrow.dtype == rb.bfloat16
    assert_near(narrow, expected, 3e-2)


def test_bad_arguments_name_the_cause():
    with pytest.raises(ValueError, match="8 must be a multiple of num_heads 3"):
        nn.MultiheadAttention(8, 3)
    with pytest.raises(ValueError, match="activation must be one of"):
        nn.TransformerEncoderLayer(8, 2, activation="swish")
    layer = nn.MultiheadAttention(np.uint8(8), np.int16(2), batch_first=True)
    with pytest.raises(ValueError, match=r"batch_first=True they must be \(batch, L, 8\)"):
        layer(X, MEMORY, MEMORY)
    with pytest.raises(ValueError, match=r"key_padding_mask has shape \(2, 3\).*need \(3, 2\)"):
        layer(X, X, X, hidden(2, 3))
    with pytest.raises(TypeError, match="attn_mask is int64"):
        layer(X, X, X, attn_mask=np.ones((2, 2), int))


@pytest.mark.parametrize("form", ["packed", "separate", "static"])
def test_the_function_of_the_weights_is_pytorchs(form):
    options = {"key_padding_mask": hidden(2, 5), "attn_mask": hidden(3, 5)}
    key, value, extra = normal(5, 2, 8), normal(5, 2, 8) ** 2, [normal(1, 1, 8)] * 2
    if form == "separate":
        key = normal(5, 2, 6)
        weights = {"q_proj_weight": normal(8, 8), "k_proj_weight": normal(8, 6)}
        options |= {**weights, "v_proj_weight": -normal(8, 8), "use_separate_proj_weight": True}
    if form == "static":
        options |= {"static_k": normal(4, 5, 4), "static_v": normal(4, 5, 4) ** 2}
        extra = [None, None]
    arguments = [normal(3, 2, 8), key, value, 8, 2, normal(24, 8), normal(24), *extra, True, 0.5]
    arguments += [normal(8, 8), normal(8), False]

    def run(library, convert):
        given, named = rb.tree.map(
            lambda x: convert(x) if isinstance(x, np.ndarray) else x, (arguments, options)
        )
        return library.functional.multi_head_attention_forward(*given, **named)

    assert_near(run(nn, np.asarray), [x.numpy() for x in run(torch.nn, torch.tensor)], 1e-10)
