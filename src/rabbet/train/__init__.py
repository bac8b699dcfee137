"""Trains a model on data, keeps checkpoints, and predicts with the result."""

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
    "DivergenceError",
    "MetricsLog",
    "Predictor",
    "ProgressBar",
    "Recipe",
    "RecipeError",
    "RunError",
    "Standardize",
    "Trainer",
    "load",
    "plot_confusion",
    "plot_curves",
    "resnet18",
    "run",
]
