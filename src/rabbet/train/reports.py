"""What a finished run says of itself: its scores, its warnings and its plots."""

import json
from pathlib import Path

import numpy as np

from rabbet import data
from rabbet.train import folder as files
from rabbet.train import plots, scores
from rabbet.train.importance import permutation_importance
from rabbet.train.predictor import Predictor
from rabbet.train.trainer import Trainer


def known_classes(dataset: data.Dataset) -> data.Dataset:
    """Less the rows of classes that training lacks, which have no loss."""
    if dataset.classes is None or dataset.targets is None:
        return dataset
    return dataset.subset(np.flatnonzero(dataset.targets >= 0))


def write_report(
    folder: Path,
    predictor: Predictor,
    trainer: Trainer,
    splits: data.Splits,
    known: dict[str, float],
    plot: bool,
) -> dict[str, float]:
    """Score the model, and save the report, with what is `known` already, and the plots."""
    test, report = splits.test, {}
    assert test.targets is not None and splits.train.targets is not None
    outputs = predictor.outputs(test if len(test) else None)
    if len(test):
        report = scores.scores_of(outputs, test.targets, splits.encoder, splits.train.targets)
    report |= known | {"train_loss": trainer.history[-1]["train_loss"]}
    report |= {"train_rows": len(splits.train), "test_rows": len(test)}
    if splits.validation is not None and trainer.best_epoch is not None:
        report |= {"validation_rows": len(splits.validation), "best_epoch": trainer.best_epoch}
    files.write_text(folder / files.REPORT, json.dumps(report, indent=1) + "\n")
    if plot:
        plots.plot_curves(trainer.history, folder / files.CURVES)
    if plot and len(test):
        _plot_test_rows(folder, predictor, test, outputs)
    scores.note_if_no_better(report, predictor._weighted)
    if predictor.classes is not None and not predictor._weighted:
        scores.note_if_overlooked(outputs, test.targets, predictor.classes)
    return report


def _plot_test_rows(
    folder: Path, predictor: Predictor, test: data.Dataset, outputs: np.ndarray
) -> None:
    encoder, targets = predictor.encoder, test.targets
    assert targets is not None
    if encoder.classes is None:
        true, predicted = encoder.decode(targets), encoder.decode(outputs)
        plots.plot_predictions(true, predicted, encoder.target_names, folder / files.PREDICTIONS)
        measure = "RMSE, in standard deviations,"
    else:
        guesses = outputs.argmax(axis=1)
        plots.plot_confusion(targets, guesses, encoder.classes, folder / files.CONFUSION)
        measure = "log-loss"
    if rises := permutation_importance(predictor, known_classes(test)):
        plots.plot_importance(rises, measure, folder / files.IMPORTANCE)
