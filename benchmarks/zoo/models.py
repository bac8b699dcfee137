"""Models that we did not write: the `transformers` library's own classes, with seeded weights.

Nothing is downloaded. A model function gives the class, its settings and a maker of batches.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers

Batch = dict[str, torch.Tensor]


class Entry(NamedTuple):
    model: str  # a class of `transformers`
    settings: dict
    batch: Callable[[int], Batch]  # from a number of rows; "labels" is the target
    rows: int  # of a training batch


class Positional(torch.nn.Module):
    """Takes a batch's tensors in order. Gives the loss where there are labels, else the logits."""

    def __init__(self, inner: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.inner, self.names = inner, names

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.inner(**dict(zip(self.names, tensors)))[0]


def build(entry: Entry, training: bool, dropout: bool = True) -> tuple[Positional, tuple]:
    """The model and its inputs: a training batch with labels, or one row without."""
    torch.manual_seed(0)
    kind = getattr(transformers, entry.model)
    config = kind.config_class(**entry.settings)
    config.use_cache = False
    for name, value in config.to_dict().items():
        if not dropout and "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
    model, batch = kind(config), entry.batch(entry.rows if training else 1)
    if not training:
        settle_batch_norms(model, entry.batch(entry.rows))
        del batch["labels"]
    return Positional(model, list(batch)).train(training), tuple(batch.values())


def settle_batch_norms(model: torch.nn.Module, batch: Batch) -> None:
    """With untouched statistics a deep net's logits vanish, and would agree with anything."""
    norms = [m for m in model.modules() if isinstance(m, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
    if norms:
        with torch.no_grad():
            model.train()(**batch)


def ids(high: int, *shape: int) -> torch.Tensor:
    return torch.randint(3, high, shape)


def sentences(vocabulary: int, length: int) -> Callable[[int], Batch]:
    """Padded rows of tokens, each with one of two classes."""
    return lambda n: {
        "input_ids": ids(vocabulary, n, length),
        "attention_mask": (
            torch.arange(length) < torch.randint(length // 2, length, (n, 1))
        ).long(),
        "labels": torch.randint(2, (n,)),
    }


def text(vocabulary: int, length: int) -> Callable[[int], Batch]:
    return lambda n: {name: ids(vocabulary, n, length) for name in ("input_ids", "labels")}


def pictures(side: int) -> Callable[[int], Batch]:
    return lambda n: {"pixel_values": torch.randn(n, 3, side, side), "labels": ids(10, n)}


def decoded(vocabulary: int, name: str, source: Callable[[int], torch.Tensor]) -> Callable:
    """An encoder's input, and 32 tokens for the decoder."""
    targets = "decoder_input_ids", "labels"
    return lambda n: {name: source(n)} | {key: ids(vocabulary, n, 32) for key in targets}


def stack(layers: int, width: int, heads: int, inner: int, **more: object) -> dict:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads}
    return sizes | {"intermediate_size": inner} | more


TEN = {"num_labels": 10}
WORDS = {"vocab_size": 8192, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
WRITTEN_OUT = {"attn_implementation": "eager"}  # as products and a softmax
WHISPER = WORDS | {"d_model": 192, "max_source_positions": 300, "decoder_start_token_id": 1}
for side in "encoder", "decoder":
    WHISPER |= {f"{side}_layers": 2, f"{side}_attention_heads": 3, f"{side}_ffn_dim": 768}

ALL = {
    "bert": Entry(
        "BertForSequenceClassification", stack(6, 384, 12, 1536), sentences(30522, 64), 8
    ),
    "gpt2": Entry(
        "GPT2LMHeadModel", WORDS | {"n_layer": 4, "n_embd": 256, "n_head": 4}, text(8192, 128), 4
    ),
    "llama": Entry(
        "LlamaForCausalLM",
        stack(4, 256, 8, 688, num_key_value_heads=2, **WORDS),
        text(8192, 256),
        2,
    ),
    "t5": Entry(
        "T5ForConditionalGeneration",
        WORDS | WRITTEN_OUT | {"d_model": 256, "d_kv": 32, "d_ff": 1024, "num_layers": 3},
        decoded(8192, "input_ids", lambda n: ids(8192, n, 64)),
        8,
    ),
    "whisper": Entry(
        "WhisperForConditionalGeneration",
        WHISPER,
        decoded(8192, "input_features", lambda n: torch.randn(n, 80, 600)),
        4,
    ),
    "vit": Entry("ViTForImageClassification", stack(6, 192, 3, 768, **TEN), pictures(224), 4),
    "resnet50": Entry("ResNetForImageClassification", TEN, pictures(128), 8),
    "mobilenet": Entry("MobileNetV2ForImageClassification", TEN, pictures(160), 16),
    "convnext": Entry(
        "ConvNextForImageClassification",
        TEN | {"hidden_sizes": [40, 80, 160, 320], "depths": [2, 2, 6, 2]},
        pictures(160),
        8,
    ),
}
