"""Architectures of `transformers`, at tiny sizes, give PyTorch's loss and gradients."""

import copy

import numpy as np
import pytest
import torch
from support.torch_backend import compiled, notes

import rabbet as rb
from rabbet import nn

TEXT = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
STACK = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}
ENCODER = TEXT | STACK
DECODER = ENCODER | {"num_key_value_heads": 1, "head_dim": 8}
PICTURE = STACK | {"image_size": 16, "patch_size": 8}
BOTH = TEXT | {"d_model": 16, "decoder_start_token_id": 1}
BART = BOTH | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
}
T5 = BOTH | {"d_kv": 8, "d_ff": 24, "num_layers": 1, "num_decoder_layers": 1, "num_heads": 2}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2}

DEFAULT = {
    "BertForSequenceClassification": ENCODER,
    "LlamaForCausalLM": DECODER | {"attn_implementation": "eager"},
    "T5ForConditionalGeneration": T5,
    "ResNetForImageClassification": STAGES | {"embedding_size": 8},
}
OTHERS = {
    "AlbertForMaskedLM": ENCODER | {"embedding_size": 8},
    "BartForConditionalGeneration": BART,
    "BeitForImageClassification": PICTURE,
    "BloomForCausalLM": TEXT | {"hidden_size": 16, "n_layer": 1, "n_head": 2},
    "CohereForCausalLM": DECODER,
    "ConvBertForMaskedLM": ENCODER | {"embedding_size": 16, "conv_kernel_size": 3},
    "ConvNextForImageClassification": STAGES,
    "ConvNextV2ForImageClassification": STAGES,
    "DebertaV2ForMaskedLM": ENCODER,
    "DeiTForImageClassification": PICTURE,
    "Dinov2ForImageClassification": PICTURE,
    "DistilBertForSequenceClassification": TEXT
    | {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 24},
    "ElectraForTokenClassification": ENCODER | {"embedding_size": 8},
    "FalconForCausalLM": ENCODER,
    "Gemma2ForCausalLM": DECODER,
    "GemmaForCausalLM": DECODER,
    "GPT2LMHeadModel": TEXT | {"n_embd": 16, "n_layer": 1, "n_head": 2},
    "GPTJForCausalLM": TEXT | {"n_embd": 16, "n_layer": 1, "n_head": 2, "rotary_dim": 4},
    "GPTNeoXForCausalLM": ENCODER,
    "GraniteForCausalLM": DECODER,
    "MBartForConditionalGeneration": BART,
    "MistralForCausalLM": DECODER | {"sliding_window": 4},
    "MobileNetV1ForImageClassification": {"depth_multiplier": 0.125},
    "MPNetForMaskedLM": ENCODER,
    "MT5ForConditionalGeneration": T5,
    "Olmo2ForCausalLM": DECODER,
    "OPTForCausalLM": ENCODER | {"ffn_dim": 24, "word_embed_proj_dim": 16},
    "Phi3ForCausalLM": DECODER,
    "PhiForCausalLM": DECODER,
    "Qwen2ForCausalLM": DECODER,
    "Qwen3ForCausalLM": DECODER,
    "RegNetForImageClassification": STAGES | {"embedding_size": 8, "groups_width": 4},
    "RobertaForMaskedLM": ENCODER,
    "StableLmForCausalLM": DECODER,
    "Starcoder2ForCausalLM": DECODER,
    "SwinForImageClassification": {
        "image_size": 16,
        "patch_size": 2,
        "embed_dim": 8,
        "depths": [2],
        "num_heads": [2],
        "window_size": 4,
    },
    "ViTForImageClassification": PICTURE,
}
ALL = DEFAULT | OTHERS
each_architecture = pytest.mark.parametrize(
    "name", [*DEFAULT, *(pytest.param(name, marks=pytest.mark.full) for name in OTHERS)]
)


def batch_for(name, rows, length):
    if "Image" in name:
        side = 64 if "MobileNet" in name else 16
        pixels = torch.randn(2 * rows, 3, side, side)
        return {"pixel_values": pixels, "labels": torch.randint(2, (2 * rows,))}
    ids = torch.randint(3, 50, (rows, length))
    mask = torch.arange(length) < length - 2 * (torch.arange(rows)[:, None] % 2)
    labels = torch.randint(2, (rows,) if "Sequence" in name else (rows, length))
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def made(name):
    torch.manual_seed(0)
    import transformers

    kind = getattr(transformers, name)
    config = kind.config_class(**ALL[name])
    config.use_cache = False
    for setting, value in config.to_dict().items():
        if "drop" in setting and isinstance(value, float):
            setattr(config, setting, 0.0)
    return kind(config).train(), batch_for(name, 2, 7)


def loss_and_gradients(model, forward, batch):
    loss = forward(**batch).loss
    loss.backward()
    return loss.item(), {name: p.grad for name, p in model.named_parameters()}


def assert_same(found, expected):
    assert found[0] == pytest.approx(expected[0], rel=1e-4)
    reached = [name for name, gradient in expected[1].items() if gradient is not None]
    ours, theirs = (
        np.concatenate([np.ravel(g[name]) for name in reached]) for _, g in (found, expected)
    )
    assert np.linalg.norm(ours - theirs) <= 5e-3 * np.linalg.norm(theirs)


@each_architecture
def test_through_the_back_end(name):
    model, batch = made(name)
    twin = copy.deepcopy(model)
    with notes() as noted:
        found = loss_and_gradients(twin, compiled(twin), batch)
    expected = loss_and_gradients(model, model, batch)
    assert_same(found, expected)
    assert [g is None for g in found[1].values()] == [g is None for g in expected[1].values()]
    assert not noted


@each_architecture
@pytest.mark.filterwarnings("error::rabbet.RabbetWarning")
def test_as_a_module(name):
    model, batch = made(name)
    step = rb.jit(rb.value_and_grad(lambda model, batch: model(**batch)["loss"]))
    loss, gradients = step(nn.from_torch(model), {key: x.numpy() for key, x in batch.items()})
    assert_same((float(loss), gradients), loss_and_gradients(model, model, batch))


@pytest.mark.full
@pytest.mark.parametrize("name", [*DEFAULT, "GPT2LMHeadModel", "ViTForImageClassification"])
def test_a_new_batch_or_length_does_not_compile_again(name):
    model, _ = made(name)
    model.config.problem_type = "single_label_classification"  # which the first call would change
    twin = copy.deepcopy(model)
    forward = compiled(twin, dynamic=True)
    with notes() as noted:
        for step, sizes in enumerate([(5, 7), (2, 11), (3, 4)]):
            batch = batch_for(name, *sizes)
            with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                found = loss_and_gradients(twin, forward, batch)
            assert_same(found, loss_and_gradients(model, model, batch))
    assert not noted


@pytest.mark.full
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM"])
def test_generation_with_a_cache(name, cache):
    model, batch = made(name)
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "cache_implementation": cache}
    options |= {"use_cache": True, "output_logits": True, "return_dict_in_generate": True}
    expected = model.eval().generate(batch["input_ids"], **options)
    model.forward = compiled(model.forward)
    with notes() as noted:
        found = model.generate(batch["input_ids"], **options)
    torch.testing.assert_close(found.logits, expected.logits, rtol=1e-4, atol=1e-4)
    assert not noted


@pytest.mark.full
def test_gradient_checkpointing_through_both_doors():
    model, batch = made("LlamaForCausalLM")
    twin = copy.deepcopy(model)
    twin.gradient_checkpointing_enable()
    expected = loss_and_gradients(model, model, batch)
    step = rb.jit(rb.value_and_grad(lambda model, batch: model(**batch)["loss"]))
    loss, gradients = step(nn.from_torch(twin), {key: x.numpy() for key, x in batch.items()})
    assert_same((float(loss), gradients), expected)
    with notes() as noted:
        assert_same(loss_and_gradients(twin, compiled(twin), batch), expected)
    assert not noted
