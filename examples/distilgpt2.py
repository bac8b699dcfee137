"""Continue a text with DistilGPT2, or any other GPT-2, in one compiled loop.

    pip install huggingface-hub "tokenizers<1"
    python examples/distilgpt2.py "The old lighthouse" --tokens 40

--model is a name on the Hugging Face Hub, or a folder that holds config.json, tokenizer.json and
model.safetensors.
"""

import argparse
import json
import sys
import time
from pathlib import Path

from tokenizers import Tokenizer

import rabbet as rb
import rabbet.nn.functional as F


def locate(model, name):
    if Path(model).is_dir():
        return Path(model, name)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, name))


class GPT2:
    def __init__(self, model):
        self.config = json.loads(locate(model, "config.json").read_text(encoding="utf-8"))
        if (kind := self.config.get("model_type")) != "gpt2":
            raise ValueError(f"it is a {kind} model, not a GPT-2")
        weights = rb.load(locate(model, "model.safetensors"))
        self.weights = {name.removeprefix("transformer."): x for name, x in weights.items()}

    def dense(self, name, x):
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def norm(self, name, x):
        affine = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return F.layer_norm(x, x.shape[-1:], *affine, self.config["layer_norm_epsilon"])

    def empty_cache(self, length):
        """Keys and values for each layer, as (heads, length, features)."""
        heads, dtype = self.config["n_head"], self.weights["wte.weight"].dtype
        shape = (heads, length, self.config["n_embd"] // heads)
        return [[rb.zeros(shape, dtype=dtype) for _ in "kv"] for _ in range(self.config["n_layer"])]

    def features(self, tokens, positions, cache):
        """The last layer's output for `tokens`, and the cache with their keys and values added."""
        h = self.weights["wte.weight"][tokens] + self.weights["wpe.weight"][positions]
        updated = []
        for n, (keys, values) in enumerate(cache):
            qkv = self.dense(f"h.{n}.attn.c_attn", self.norm(f"h.{n}.ln_1", h))
            q, k, v = rb.permute_dims(qkv.reshape(len(h), 3, len(keys), -1), (1, 2, 0, 3))
            keys, values = keys.at[:, positions].set(k), values.at[:, positions].set(v)
            updated.append([keys, values])
            filled = rb.arange(keys.shape[1]) <= positions[:, None]
            seen = F.scaled_dot_product_attention(q, keys, values, filled)
            h = h + self.dense(f"h.{n}.attn.c_proj", rb.moveaxis(seen, 0, 1).reshape(h.shape))
            wide = self.dense(f"h.{n}.mlp.c_fc", self.norm(f"h.{n}.ln_2", h))
            h = h + self.dense(f"h.{n}.mlp.c_proj", F.gelu(wide, approximate="tanh"))
        return self.norm("ln_f", h), updated

    def logits(self, features):
        return F.linear(features, self.weights["wte.weight"])

    @rb.jit
    def generate(self, prompt, count, temperature):
        """`count` tokens that follow the prompt's. At temperature 0, each is the likeliest."""

        def advance(tokens, positions, cache):
            features, cache = self.features(tokens, positions, cache)
            logits = self.logits(features[-1])
            # The largest logit under Gumbel noise is a draw from the softmax.
            noise = rb.random.gumbel(size=logits.shape, dtype=rb.float32)
            return rb.argmax(logits + temperature * noise, keepdims=True), cache

        def step(carry, position):
            token, cache = advance(carry[0], position[None], carry[1])
            return (token, cache), token[0]

        start, end = len(prompt), len(prompt) + count - 1
        first, cache = advance(prompt, rb.arange(start), self.empty_cache(end))
        _, rest = rb.scan(step, (first, cache), rb.arange(start, end))
        return rb.concat([first, rest])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="The old lighthouse")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 takes the likeliest")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if args.tokens < 1 or not args.temperature >= 0 or args.seed < 0:
        parser.error("--tokens must be positive, and --temperature and --seed at least 0")
    try:
        model = GPT2(args.model)
        tokenizer = Tokenizer.from_buffer(locate(args.model, "tokenizer.json").read_bytes())
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {args.model}: {error}")
    prompt = tokenizer.encode(args.prompt).ids or [model.config["bos_token_id"]]
    if len(prompt) + args.tokens > (most := model.config["n_positions"]):
        parser.error(f"the prompt's {len(prompt)} tokens and {args.tokens} more exceed {most}")
    rb.random.seed(args.seed)
    began = time.perf_counter()
    tokens = model.generate(rb.asarray(prompt), args.tokens, args.temperature).tolist()
    print(f"{time.perf_counter() - began:.1f} s, with compiling", file=sys.stderr)
    if (last := model.config["eos_token_id"]) in tokens:
        del tokens[tokens.index(last) :]
    text = tokenizer.decode(prompt + tokens)
    print(text)
    return text


if __name__ == "__main__":
    main()
