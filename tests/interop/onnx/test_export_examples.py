"""The model of each program in examples/ exports."""

import json
from pathlib import Path

import numpy as np
import pytest
from support.examples import example, names_of
from support.exporting import assert_exports, floats, ids

import rabbet as rb
import rabbet.onnx
from rabbet import nn, train

EXAMPLES = {}


def enters(*marks):
    def enter(function):
        EXAMPLES[function.__name__] = pytest.param(function, id=function.__name__, marks=marks)

    return enter


@enters()
def char_lstm(folder):
    model = names_of("char_lstm")["Writer"](11, 8, 2)
    assert_exports(folder, model, ids("t", "n"), (floats(2, "n", 8),) * 2)


@enters(pytest.mark.full)
def distilbert(folder):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24}
    config = transformers.DistilBertConfig(**sizes, initializer_range=0.5)
    model = nn.from_torch(transformers.DistilBertForSequenceClassification(config).eval())
    graph = assert_exports(folder, model, ids("n", "t"), ids("n", "t"), tolerance=1e-4).graph
    assert [x.name for x in (*graph.input, *graph.output)] == [
        *("input_ids", "attention_mask", "logits")
    ]


@enters(pytest.mark.full)
def distilgpt2(folder):
    shapes = {"wte.weight": (9, 8), "wpe.weight": (16, 8), "ln_f.weight": (8,), "ln_f.bias": (8,)}
    layers = {"ln_1": (8,), "ln_2": (8,), "attn.c_attn": (8, 24), "attn.c_proj": (8, 8)}
    for name, shape in (layers | {"mlp.c_fc": (8, 12), "mlp.c_proj": (12, 8)}).items():
        shapes |= {f"h.0.{name}.weight": shape, f"h.0.{name}.bias": shape[-1:]}
    weights = {name: rb.random.standard_normal(x, dtype=rb.float32) for name, x in shapes.items()}
    rb.save(folder / "model.safetensors", weights)
    config = {"model_type": "gpt2", "layer_norm_epsilon": 1e-5}
    (folder / "config.json").write_text(
        json.dumps(config | {"n_embd": 8, "n_layer": 1, "n_head": 2})
    )
    model = names_of("distilgpt2")["GPT2"](folder)

    def logits(tokens, cache):
        features, cache = model.features(tokens, rb.arange(tokens.shape[0]), cache)
        return model.logits(features), cache

    for length in (1, 5):  # It takes `len` of its tokens.
        assert_exports(folder, logits, ids(length), [[floats(2, "t", 4)] * 2], tolerance=1e-4)


@enters(pytest.mark.full)
def gcn(folder):
    names = names_of("gcn")
    graph = names["normalized"](names["generated_graph"](20, np.random.default_rng(0))[0])
    model = names["GCN"]().eval()
    assert_exports(folder, lambda x: model(graph, x), floats(20, 32))


@enters()
def images(folder):
    for body in ("mlp", "convnet"):
        layers = names_of("images")[body]()
        model = nn.Sequential(train.Standardize(1.0, 2.0), *layers, nn.Linear(None, 10))
        assert_exports(folder, model.init((1, 1, 8, 8)).eval(), rb.Spec(("n", 1, 8, 8), rb.uint8))


@enters(pytest.mark.full)
def ntm(folder):
    model = names_of("ntm")["Machine"](3, rows=8, width=4, heads=2, hidden=8)
    assert_exports(folder, model, floats("t", "n", 5), tolerance=1e-4)


@enters(pytest.mark.full)
def ppo(folder):
    agent = names_of("ppo")["Agent"]()

    def judged(seen, action):
        return agent.policy(seen).log_prob(action), agent.value(seen)

    assert_exports(folder, judged, floats("n", 3), floats("n", 1))


@enters(pytest.mark.full)
def recommender(folder):
    assert_exports(folder, names_of("recommender")["Recommender"](5, 4), ids("n"), ids("n"))


@enters(pytest.mark.full)
def resnet18(folder):
    model = train.resnet18().eval()
    exported = assert_exports(folder, model, floats("n", 3, "8 * t", "8 * s"))
    assert exported.operators.count("Conv") == 20 and "Transpose" not in exported.operators


@enters(pytest.mark.full)
def table(folder):
    example("table", "--rows", 200, "--out", folder / "run")
    predictor = train.load(folder / "run")
    assert_exports(folder, predictor.model.eval(), floats("n", *predictor.encoder.shape))


@enters(pytest.mark.full)
def tree_decoder(folder):
    assert_exports(folder, names_of("tree_decoder")["TreeDecoder"](6), *[ids("n", "t")] * 3)


@enters()
def vae(folder):
    """Its two halves, since the whole draws noise."""
    model = names_of("vae")["Autoencoder"](12, 8).eval()
    assert_exports(folder, model.encode, floats("n", 12))
    assert_exports(folder, model.decode, floats("n", 2))
    with pytest.raises(rb.TraceError, match=r"it draws random numbers, at .*vae\.py:\d+"):
        rabbet.onnx.export(model, folder / "whole.onnx", floats("n", 12))


def test_every_example_has_a_case():
    programs = Path(__file__).parents[3].glob("examples/*.py")
    assert {file.stem for file in programs} == EXAMPLES.keys()


@pytest.mark.parametrize("check", EXAMPLES.values())
def test_an_examples_model_gives_the_same_answer_in_onnx_runtime_and_loaded_back(tmp_path, check):
    rb.random.seed(0)
    check(tmp_path)
