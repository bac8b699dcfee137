"""The published DistilBERT, which is downloaded, fine-tunes through both doors."""

import pytest
import torch
from support.examples import names_of
from support.torch_backend import notes

pytestmark = pytest.mark.full


def test_it_learns_as_a_module():
    assert names_of("distilbert")["main"]() >= 0.9


def test_it_learns_under_the_trainer_with_only_the_back_ends_name_set(tmp_path, monkeypatch):
    import transformers

    from rabbet.interop.pytorch.calls import Program

    runs, run = [], Program.__call__
    monkeypatch.setattr(Program, "__call__", lambda *args: runs.append(None) or run(*args))
    example = names_of("distilbert")
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(example["NAME"])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(example["NAME"])

    def rows(words):
        tokens, labels = example["labelled"](tokenizer, example[words])
        return [
            {k: x[n] for k, x in (tokens | {"labels": labels}).items()} for n in range(len(labels))
        ]

    settings = {"num_train_epochs": 4, "per_device_train_batch_size": 7, "save_strategy": "no"}
    model.compile(backend="rabbet")
    arguments = transformers.TrainingArguments(tmp_path, **settings)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows("TRAINING"))
    with notes() as noted:
        trainer.train()
        logits, labels, _ = trainer.predict(rows("UNSEEN"))
    assert (logits.argmax(1) == labels).mean() >= 0.9
    assert len(runs) >= 2 * trainer.state.global_step and not noted
