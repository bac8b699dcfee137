import json
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from support.comparing import assert_near
from support.examples import example, names_of
from tokenizers import Tokenizer, models, pre_tokenizers

import rabbet as rb

EXAMPLE = names_of("distilgpt2")
main = partial(example, "distilgpt2")
PYTORCH_NAMES = {
    "attn.c_attn.": "self_attn.in_proj_",
    "attn.c_proj.": "self_attn.out_proj.",
    "mlp.c_fc.": "linear1.",
    "mlp.c_proj.": "linear2.",
    "ln_1.": "norm1.",
    "ln_2.": "norm2.",
}


class SmallGPT2(torch.nn.Module):
    """The same architecture from PyTorch's own layers."""

    def __init__(self):
        super().__init__()
        nn = torch.nn
        self.wte, self.wpe, self.ln_f = nn.Embedding(50, 24), nn.Embedding(32, 24), nn.LayerNorm(24)
        self.h = nn.ModuleList(
            nn.TransformerEncoderLayer(24, 3, 96, 0.0, nn.GELU("tanh"), norm_first=True)
            for _ in range(2)
        )
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.5)

    def forward(self, tokens):
        h = self.wte(tokens) + self.wpe.weight[: len(tokens)]
        for layer in self.h:
            h = layer(h, torch.nn.Transformer.generate_square_subsequent_mask(len(tokens)))
        return self.ln_f(h) @ self.wte.weight.T

    def published(self):
        for name, x in self.state_dict().items():
            for theirs, own in PYTORCH_NAMES.items():
                name = name.replace(own, theirs)
            yield f"transformer.{name}", x.t().contiguous() if name.startswith("h.") else x


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    torch.manual_seed(0)
    model = SmallGPT2()
    save_file(dict(model.published()), folder / "model.safetensors")
    config = {"model_type": "gpt2", "layer_norm_epsilon": 1e-5, "eos_token_id": 49}
    config |= {"n_positions": 32, "n_embd": 24, "n_layer": 2, "n_head": 3}
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(50)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder), model


def assert_like_pytorch(name, theirs, text):
    tokenizer = Tokenizer.from_file(str(EXAMPLE["locate"](name, "tokenizer.json")))
    ids, ours = tokenizer.encode(text).ids, EXAMPLE["GPT2"](name)

    @rb.jit
    def logits(tokens):
        cache = ours.empty_cache(len(tokens) + 3)
        return ours.logits(ours.features(tokens, rb.arange(len(tokens)), cache)[0])

    assert_near(logits(rb.asarray(ids)), theirs(torch.tensor(ids)).detach().numpy(), 1e-4)
    for _ in range(12):
        ids.append(int(theirs(torch.tensor(ids))[-1].argmax()))
    assert main(text, "--model", name, "--tokens", 12, "--temperature", 0) == tokenizer.decode(ids)


def test_a_small_model_in_a_folder_gives_pytorchs_logits_and_text(small):
    assert_like_pytorch(*small, "w3 w14 w15 w9 w26 w5")


@pytest.mark.full
def test_the_published_model_gives_pytorchs_logits_and_text():
    from transformers import GPT2LMHeadModel

    name, text = "distilbert/distilgpt2", "The old lighthouse stood at the edge of the"
    model = GPT2LMHeadModel.from_pretrained(name)
    assert_like_pytorch(name, lambda tokens: model(tokens[None]).logits[0], text)


def test_sampling_follows_the_seed_and_draws_afresh_at_each_step(small):
    first, again, other = (
        main("w1", "--model", small[0], "--tokens", 8, "--temperature", 1000, "--seed", seed)
        for seed in (1, 1, 2)
    )
    assert first == again != other
    assert len(set(first.split())) > 4


def test_a_text_too_long_or_a_folder_without_a_model_is_refused(small, tmp_path, capsys):
    for folder, message in ((small[0], "40 more exceed 32"), (tmp_path, "config.json")):
        with pytest.raises(SystemExit):
            main("w1", "--model", folder)
        assert message in capsys.readouterr().err
