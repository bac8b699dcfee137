import os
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


def test_a_run_resumes_although_its_log_is_locked_but_not_if_it_can_have_none(
    tmp_path, monkeypatch
):
    def refuse(*args):
        raise PermissionError

    trainer = SimpleNamespace(history=[{"epoch": 1}])
    (path := tmp_path / "log.csv").write_text("epoch\n1\n2\n3\n")
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", refuse)
        with pytest.raises(PermissionError):
            MetricsLog(tmp_path / "new.csv").on_train_begin(trainer)
        with pytest.warns(rb.RabbetWarning, match="is locked"):
            (log := MetricsLog(path)).on_train_begin(trainer)
    trainer.history.append({"epoch": 2})
    log.on_epoch_end(trainer, trainer.history[-1])
    assert path.read_text().split() == ["epoch", "1", "2"]
