"""A whole run: from a recipe to a folder with a trained model, its score and its plots."""

import json
import os
import re
import sys
import time
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import rabbet as rb
from rabbet import data, distributed
from rabbet.data.errors import counted, note
from rabbet.data.pictures import Decoding
from rabbet.distributed.world import on_first
from rabbet.train import folder as files
from rabbet.train import parts, plots, scores
from rabbet.train.callbacks import Callback
from rabbet.train.errors import RunError
from rabbet.train.models import build_model, layers_of
from rabbet.train.predictor import Predictor
from rabbet.train.recipe import Recipe, anchored
from rabbet.train.trainer import Trainer, loader_for

# What a resumed run may change. Data that has moved is known by its contents.
_FREE = {"data": ("path", "test_data", "target"), "train": ("epochs", "patience", "device")}
# Small data gets as many epochs as make this many steps.
_STEPS = 1500


class Result(NamedTuple):
    """A finished run. `report` is what `rabbet train --json` prints."""

    folder: Path
    report: dict[str, float]
    history: list[dict[str, float]]
    predictor: Predictor


def run(
    recipe: Recipe | str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    callbacks: Iterable[Any] = (),
    progress: bool = True,
    plot: bool | None = None,
) -> Result:
    """Do what `rabbet train` does, for a Recipe or the path of one.

    The run goes to the folder `out`, or else to a new one under `runs/`. An earlier run in `out`
    is refused without `resume` or `overwrite`. Plots are drawn if Matplotlib is installed.

        run(Recipe(data={"path": "houses.csv", "target": "price"})).report["test_rmse"]
    """
    started = time.perf_counter()
    if resume and overwrite:
        raise RunError("Give either --resume or --overwrite, not both.")
    if plot and not plots.can_plot():
        raise RunError(plots.NO_MATPLOTLIB)
    if not isinstance(recipe, Recipe):
        recipe = Recipe() if recipe is None else Recipe.read(recipe)
    recipe = anchored(recipe, Path())
    folder = None if out is None else Path(out).expanduser()
    if folder is not None:
        recipe = on_first(_resumed, recipe, folder, resume, overwrite)
    asked = recipe
    recipe, splits = _prepared(asked)
    folder = folder or (on_first(_earlier_folder, recipe) if resume else None)
    # The release that began a run may have chosen another size or depth for its pictures.
    if resume and folder and (decoding := on_first(_other_decoding, folder, splits.encoder)):
        recipe, splits = _prepared(asked, decoding)
    augment = _augment(recipe, splits.train)
    rb.random.seed(recipe.train["seed"])
    model = build_model(recipe.model, splits.encoder, recipe.train["precision"])
    if "device" in recipe.train:
        model.to(recipe.train["device"])
    batches = len(loader_for(model, splits.train, recipe.train["batch_size"], 0, None))
    options = parts.trainer_options(vars(recipe), model, batches, bool(splits.encoder.classes))
    folder = folder or on_first(files.new_folder, _folder_name(recipe))

    with ExitStack() as stack:
        on_first(stack.enter_context, files.claimed(folder))
        on_first(_make_ready, folder, recipe, splits.encoder, resume, overwrite)
        keeper = _Describe(folder, recipe, splits.encoder)
        if progress and distributed.rank() == 0:
            print(_summary(splits, model, folder), file=sys.stderr)
        trainer = Trainer(
            model, **options, folder=folder, callbacks=[keeper, *callbacks], progress=progress
        )
        trainer.fit(
            splits.train,
            _known_classes(splits.validation),
            epochs=recipe.train["epochs"],
            batch_size=recipe.train["batch_size"],
            seed=recipe.train["seed"],
            augment=augment,
            resume=resume,
        )
        model.eval()
        predictor = Predictor(model, splits.encoder)
        plot = plot is not False and plots.can_plot()
        report = on_first(_finish, predictor, trainer, splits, folder, plot)
    report["seconds"] = round(time.perf_counter() - started, 3)
    return Result(folder, report, trainer.history, predictor)


def _resumed(recipe: Recipe, folder: Path, resume: bool, overwrite: bool) -> Recipe:
    """The recipe, with what it leaves open taken from the run that it resumes."""
    files.check_free(folder, resume, overwrite)
    if resume and (folder / files.CHECKPOINT).exists():
        return Recipe.read(folder / files.RECIPE).updated(**vars(recipe))
    return recipe


def _make_ready(
    folder: Path, recipe: Recipe, encoder: data.Encoder, resume: bool, overwrite: bool
) -> None:
    files.check_free(folder, resume, overwrite)
    if resume and (folder / files.CHECKPOINT).exists():
        _check_same(folder, recipe, encoder)
    else:
        files.clear(folder)


class _Describe(Callback):
    """Saves the recipe and the encoder, once the trainer has accepted any checkpoint."""

    def __init__(self, folder: Path, recipe: Recipe, encoder: data.Encoder) -> None:
        self._texts = {
            folder / files.RECIPE: files.MARK + recipe.to_toml(),
            folder / files.ENCODER: encoder.to_json(),
        }

    def on_train_begin(self, trainer: Trainer) -> None:
        for path, text in self._texts.items():
            on_first(files.write_text, path, text)


def _saved_encoder(folder: Path) -> data.Encoder:
    path = folder / files.ENCODER
    return data.Encoder.from_json(path.read_bytes(), str(path))


def _other_decoding(folder: Path, encoder: data.Encoder) -> Decoding | None:
    """How the run in a folder decodes pictures, unless `encoder` does so too."""
    if encoder._decoding() is None or not (folder / files.CHECKPOINT).exists():
        return None
    saved = _saved_encoder(folder)._decoding()
    return None if saved == encoder._decoding() else saved


def _prepared(recipe: Recipe, decoding: Decoding | None = None) -> tuple[Recipe, data.Splits]:
    """The recipe with its defaults written out, and its data."""
    train: dict[str, Any] = {"seed": 0, "precision": rb.config.precision} | recipe.train
    source = dict(recipe.data)
    if "patience" in train and not source.setdefault("validation_fraction", 0.1):
        raise RunError("--patience watches the validation loss, so --validation cannot be 0.")
    reading = {key: value for key, value in source.items() if key not in ("path", "flip", "crop")}
    reading |= {"image_size": decoding} if decoding else {}
    splits = data.load(source.get("path"), **reading, seed=train["seed"])
    if splits.train.targets is None:
        raise data.DataError(
            f"{source['path']}: holds no targets to learn. Pictures go in a folder for each class; "
            "for arrays, give a folder or an .npz with x and y, or the labels' file as --target."
        )
    rows = len(splits.train)
    steps = -(-rows // train.setdefault("batch_size", 32 if rows < 10_000 else 128))
    train.setdefault("epochs", min(max(_STEPS // steps // 5 * 5, 5), 50))
    whole = Recipe(
        data=source,
        model={"layers": layers_of(recipe.model, splits.encoder)},
        optimizer=parts.optimizer_with_defaults(recipe.optimizer),
        schedule={"type": "cosine"} | recipe.schedule,
        train=train,
    )
    if whole.model["layers"][-1]["type"] == "Softmax" and splits.encoder.classes:
        note("The loss and the predictions apply a softmax themselves. Remove the last layer.")
    return whole, splits


def _augment(recipe: Recipe, train: data.Dataset) -> data.Augment | None:
    augment = data.Augment(recipe.data.get("flip", False), recipe.data.get("crop", 0))
    if augment == data.Augment():
        return None
    # So that rows which are not images are refused before a folder is touched.
    augment(train.take([0])[0], np.arange(1), 0, 0)
    return augment


def _known_classes(dataset: data.Dataset | None) -> data.Dataset | None:
    """Less the rows of classes that training lacks, which have no loss."""
    if dataset is None or dataset.classes is None or dataset.targets is None:
        return dataset
    return dataset.subset(np.flatnonzero(dataset.targets >= 0))


def _folder_name(recipe: Recipe) -> str:
    stem = Path(recipe.data.get("path", "digits")).name.partition(".")[0]
    return re.sub(r"[^\w-]+", "-", stem)[:40].strip("-") or "run"


def _earlier_folder(recipe: Recipe) -> Path | None:
    for folder in files.numbered(_folder_name(recipe)):
        if (folder / files.RECIPE).exists():
            saved = Recipe.read(folder / files.RECIPE)
            if saved.data == recipe.data and _difference(saved, recipe) is None:
                return folder
    return None


def _difference(saved: Recipe, recipe: Recipe) -> str | None:
    for section, keys in vars(recipe).items():
        before = getattr(saved, section)
        for key in before | keys:
            if before.get(key) != keys.get(key) and key not in _FREE.get(section, ()):
                if key == "layers":
                    return "other layers"
                old, new = (each.get(key, "the default") for each in (before, keys))
                return f"{section}.{key} = {old}, not {new}"
    return None


def _check_same(folder: Path, recipe: Recipe, encoder: data.Encoder) -> None:
    difference = _difference(Recipe.read(folder / files.RECIPE), recipe)
    if difference is None and _rounded(_saved_encoder(folder)) != _rounded(encoder):
        difference = "other data"
    if difference is not None:
        raise RunError(
            f"{folder}: cannot be resumed, as it was started with {difference}. Repeat the first "
            "command, or choose another --out."
        )


def _rounded(encoder: data.Encoder) -> Any:
    """The encoder without the last digits of its scaling, which vary between NumPy's builds."""
    return json.loads(encoder.to_json(), parse_float=lambda text: f"{float(text):.7g}")


def _summary(splits: data.Splits, model: Any, folder: Path) -> str:
    encoder = splits.encoder
    task = "regression" if encoder.classes is None else f"{encoder.outputs:,} classes"
    weights = sum(parameter.size for parameter in model.parameters())
    ranks = f", on {distributed.size()} ranks" if distributed.size() > 1 else ""
    return (
        f"{counted(len(splits.train), 'training row')} of shape "
        f"{'x'.join(map(str, encoder.shape))}, {task}, {counted(weights, 'weight')}{ranks}, "
        f"into {folder}"
    )


def _finish(
    predictor: Predictor, trainer: Trainer, splits: data.Splits, folder: Path, plot: bool
) -> dict[str, float]:
    """Save the model, score it, and save the report and the plots."""
    rb.save(folder / files.MODEL, trainer.model.state_dict())
    outputs, targets = predictor.outputs(splits.test), splits.test.targets
    assert targets is not None and splits.train.targets is not None
    if predictor.classes is None:
        report = scores.quantity_scores(outputs, targets, splits.encoder)
    else:
        report = scores.class_scores(outputs, targets, splits.train.targets)
        if plot:
            predicted = outputs.argmax(axis=1)
            plots.plot_confusion(targets, predicted, predictor.classes, folder / files.CONFUSION)
    if plot:
        plots.plot_curves(trainer.history, folder / files.CURVES)
    report["train_loss"] = trainer.history[-1]["train_loss"]
    report |= {"train_rows": len(splits.train), "test_rows": len(splits.test)}
    if splits.validation is not None and trainer.best_epoch is not None:
        report |= {"validation_rows": len(splits.validation), "best_epoch": trainer.best_epoch}
    files.write_text(folder / files.REPORT, json.dumps(report, indent=1) + "\n")
    return report
