"""Fine-tune DistilBERT, as `transformers` defines it, to tell praise from complaint.

pip install torch transformers
python examples/distilbert.py
"""

import itertools

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import rabbet as rb
from rabbet import nn, optim

NAME = "distilbert/distilbert-base-uncased"
THINGS = ["The film", "This book", "Our dinner", "The hotel"]
TRAINING = [["dull", "awful", "poor", "tedious"], ["great", "lovely", "superb", "good"]]
UNSEEN = [["dreadful", "boring"], ["wonderful", "excellent"]]


def labelled(tokenizer, words):
    rows = [
        (f"{thing} was {word}.", label)
        for label, some in enumerate(words)
        for thing, word in itertools.product(THINGS, some)
    ]
    texts, labels = zip(*rows)
    tokens = tokenizer(list(texts), padding=True, return_tensors="np")
    return {name: tokens[name] for name in ("input_ids", "attention_mask")}, np.array(labels)


def main(steps=12):
    torch.manual_seed(0)
    rb.random.seed(0)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    original = AutoModelForSequenceClassification.from_pretrained(NAME)
    model = nn.from_torch(original).train()
    adam = optim.AdamW(model.parameters(), lr=5e-5)

    @rb.jit
    def step(tokens, labels):
        loss, grads = rb.value_and_grad(lambda m: m(**tokens, labels=labels)["loss"])(model)
        adam.step(grads)
        return loss

    batch = labelled(tokenizer, TRAINING)
    for number in range(steps):
        print(f"step {number}: loss {float(step(*batch)):.3f}")

    # The weights go back, and PyTorch scores words that training has not seen.
    weights = model.state_dict()
    original.load_state_dict({name: torch.from_dlpack(w, copy=True) for name, w in weights.items()})
    tokens, labels = labelled(tokenizer, UNSEEN)
    logits = original.eval()(**{name: torch.tensor(x) for name, x in tokens.items()}).logits
    accuracy = (logits.argmax(1).numpy() == labels).mean()
    print(f"accuracy on unseen words: {accuracy:.2f}")
    return accuracy


if __name__ == "__main__":
    main()
