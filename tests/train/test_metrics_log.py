from pathlib import Path
from types import SimpleNamespace

import pytest

import rabbet as rb
from rabbet.train import MetricsLog


def test_a_log_that_a_spreadsheet_has_locked_catches_up_later(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise PermissionError

    def end_epoch(loss):
        trainer.history.append({"epoch": len(trainer.history) + 1, "train_loss": loss})
        log.on_epoch_end(trainer, trainer.history[-1])

    log, trainer = MetricsLog(tmp_path / "log.csv"), SimpleNamespace(history=[])
    log.on_train_begin(trainer)
    end_epoch(3)
    with monkeypatch.context() as patch, pytest.warns(rb.RabbetWarning, match="is locked"):
        patch.setattr(Path, "open", refuse)
        end_epoch(2)
    end_epoch(1)
    assert (tmp_path / "log.csv").read_text().split() == ["epoch,train_loss", "1,3", "2,2", "3,1"]
