"""Trains a model on data, keeps checkpoints, and predicts with the result."""

from typing import Any as _Any

from rabbet.base.forks import import_whole as _import_whole
from rabbet.train.callbacks import Callback, MetricsLog, ProgressBar
from rabbet.train.errors import DivergenceError, RecipeError, RunError
from rabbet.train.plots import plot_confusion, plot_curves
from rabbet.train.predictor import Predictor, load
from rabbet.train.recipe import Recipe
from rabbet.train.resnet import resnet18
from rabbet.train.runs import run
from rabbet.train.standardize import Standardize
from rabbet.train.trainer import Trainer

__all__ = [
    "Callback",
    "Classifier",
    "DivergenceError",
    "MetricsLog",
    "Predictor",
    "ProgressBar",
    "Recipe",
    "RecipeError",
    "Regressor",
    "RunError",
    "Standardize",
    "Trainer",
    "load",
    "plot_confusion",
    "plot_curves",
    "resnet18",
    "run",
]


def __getattr__(name: str) -> _Any:
    """The estimators are imported on first use, since they derive from scikit-learn's classes."""
    if name not in ("Classifier", "Regressor"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(_import_whole("rabbet.train.estimators"), name)
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] != "sklearn":
            raise

    # To raise here would break `from rabbet.train import *`.
    def unavailable(*_: _Any, **__: _Any) -> None:
        raise ModuleNotFoundError(f'{name} needs: pip install "rabbet[sklearn]"', name="sklearn")

    return unavailable
