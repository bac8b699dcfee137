"""The optimizer, the schedule and the loss that a recipe describes."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import rabbet.nn.functional as F
from rabbet import nn, optim
from rabbet.data import Dataset
from rabbet.data.errors import quoted, suggestion
from rabbet.optim import lr_scheduler
from rabbet.train.arguments import built, check_keys, class_name, parameters_of
from rabbet.train.errors import RecipeError
from rabbet.train.fine_tuning import FineTuned

_OPTIMIZERS = ("SGD", "Adam", "AdamW", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta")
# Where the class's own default would be a poor start.
_DEFAULTS: dict[str, dict[str, float]] = {
    "AdamW": {"lr": 2e-3},
    "SGD": {"lr": 0.02},
    "RMSprop": {"lr": 1e-3},
}


def _parameters(name: str) -> dict[str, Any]:
    return parameters_of(getattr(optim, name), ("params", "foreach", "fused", "maximize"))


def checked_optimizer(section: dict[str, Any]) -> dict[str, Any]:
    """A recipe's [optimizer], with its type spelt as in `rabbet.optim`."""
    if "type" not in section:
        # The type may yet come from an option, or from the run that is resumed.
        check_keys("[optimizer]", section, [key for n in _OPTIMIZERS for key in _parameters(n)])
        return section
    name = class_name("[optimizer] type", section["type"], _OPTIMIZERS)
    check_keys(f"[optimizer] {name}", section, _parameters(name))
    return section | {"type": name}


def optimizer_with_defaults(section: dict[str, Any]) -> dict[str, Any]:
    name = section.get("type", "AdamW")
    return {"type": name, "lr": _parameters(name)["lr"].default} | _DEFAULTS.get(name, {}) | section


def class_weights(train: Mapping[str, Any], rows: Dataset) -> NDArray[np.float32] | None:
    """The weight of each class that a recipe's [train] asks for. Their mean over `rows` is 1."""
    if (asked := train.get("class_weight")) is None:
        return None
    if rows.classes is None or rows.targets is None:
        raise RecipeError("[train] class_weight applies to classes, not to regression.")
    labels = list(map(str, rows.classes))
    counts = np.bincount(rows.targets, minlength=len(labels))
    if asked == "balanced":
        weights = 1 / np.maximum(counts, 1)
    elif unknown := [label for label in asked if label not in labels]:
        hint = suggestion(unknown[0], labels)
        raise RecipeError(f"[train] class_weight: there is no class {quoted(unknown[0])}. {hint}")
    else:
        weights = np.array([asked.get(label, 1.0) for label in labels])
    if not weights[counts > 0].any():
        raise RecipeError("[train] class_weight gives every class a weight of 0.")
    return (weights / np.average(weights, weights=counts)).astype(np.float32)


def _weighted_loss(outputs: Any, targets: Any, weight: Any, smoothing: float) -> Any:
    # Not over the batch's own weight, which would undo the weights in a batch of one class.
    each = F.cross_entropy(outputs, targets, weight, reduction="none", label_smoothing=smoothing)
    return each.mean()


def trainer_options(
    recipe: Mapping[str, Mapping[str, Any]], model: nn.Module, batches: int, rows: Dataset
) -> dict[str, Any]:
    """The arguments of a Trainer, for a recipe with its defaults and epochs of `batches` steps."""
    train, section = recipe["train"], recipe["optimizer"]
    learnt = model.groups(section["lr"]) if isinstance(model, FineTuned) else model
    optimizer = built("[optimizer]", getattr(optim, section["type"]), section, learnt)
    updates = -(-batches // train.get("accumulate", 1))
    options = {
        name: train[name] for name in ("accumulate", "max_grad_norm", "patience") if name in train
    }
    options["optimizer"] = optimizer
    options["schedule"] = _schedule(recipe["schedule"], optimizer, updates, train["epochs"])
    if smoothing := train.get("label_smoothing"):
        if rows.classes is None:
            raise RecipeError("[train] label_smoothing applies to classes, not to regression.")
        options["loss"] = functools.partial(F.cross_entropy, label_smoothing=smoothing)
    if (weight := class_weights(train, rows)) is not None:
        options["loss"] = functools.partial(_weighted_loss, weight=weight, smoothing=smoothing or 0)
    if train["precision"] == "float16":
        options["scaler"] = optim.GradScaler()
    return options


def _schedule(section: Mapping[str, Any], optimizer: Any, updates: int, epochs: int) -> Any:
    """A schedule that advances with each update, of which an epoch has `updates`."""
    warmup, total = section.get("warmup_steps", 0), updates * epochs
    if warmup > total:
        raise RecipeError(
            f"[schedule] warmup_steps is {warmup:,}, but the run has {total:,} steps."
        )
    if section["type"] == "cosine":
        return lr_scheduler.WarmupCosineLR(optimizer, warmup, total, section.get("min_lr", 0.0))
    parts: list[Any] = [lr_scheduler.WarmupLR(optimizer, warmup)] if warmup else []
    if section["type"] == "step":
        every = section.get("step_size", 10) * updates
        parts.append(lr_scheduler.StepLR(optimizer, every, section.get("gamma", 0.1)))
    return lr_scheduler.ChainedScheduler(parts) if len(parts) > 1 else next(iter(parts), None)
