"""A whole run: from a recipe to a folder with a trained model, its score and its plots."""

import json
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import rabbet as rb
from rabbet import data, distributed
from rabbet.data.errors import counted, note
from rabbet.data.picture_lists import NoPictureColumn
from rabbet.data.pictures import Decoding, Sizing
from rabbet.distributed.world import on_first
from rabbet.train import fine_tuning, folds, parts, plots, reports
from rabbet.train import folder as files
from rabbet.train.callbacks import Callback
from rabbet.train.ensemble import Ensemble
from rabbet.train.errors import RecipeError, RunError
from rabbet.train.models import build_model, is_convnet, is_ensemble, is_mlp, written_out
from rabbet.train.predictor import Predictor, of_run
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
    return run_on(None, recipe, out, resume, overwrite, callbacks, progress, plot)


def run_on(
    rows: Any,
    recipe: Recipe | str | os.PathLike[str] | None,
    out: str | os.PathLike[str] | None,
    resume: bool = False,
    overwrite: bool = False,
    callbacks: Iterable[Any] = (),
    progress: bool = True,
    plot: bool | None = None,
) -> Result:
    """`run`, on `rows` in memory unless they are None. The saved recipe cannot name those."""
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
    elif resume and _is_open(recipe) and on_first(_was_mlp, recipe):
        recipe = recipe.updated(model={"name": "mlp"})
    asked = recipe
    recipe, splits = _prepared(asked, given=rows)
    folder = folder or (on_first(_earlier_folder, recipe) if resume else None)
    # The release that began a run may have chosen another size or depth for its pictures.
    if resume and folder and (decoding := on_first(_other_decoding, folder, splits.encoder)):
        recipe, splits = _prepared(asked, decoding, rows)
    augment = _augment(recipe, splits.train)
    rb.random.seed(recipe.train["seed"])
    model = build_model(recipe.model, splits.encoder, recipe.train["precision"])
    if isinstance(model, Ensemble):
        folds.adapt(model, splits.train, splits.encoder)
    # A checkpoint has all the weights, so resuming needs no published ones.
    is_begun = resume and folder and on_first((folder / files.CHECKPOINT).exists)
    if isinstance(model, fine_tuning.FineTuned) and not is_begun:
        model.start_from(recipe.model["weights"])
    if "device" in recipe.train:
        model.to(recipe.train["device"])
    batches = len(loader_for(model, splits.train, recipe.train["batch_size"], 0, None))
    options = parts.trainer_options(vars(recipe), model, batches, splits.train)
    validator = None
    if isinstance(model, Ensemble):
        weight = parts.class_weights(recipe.train, splits.train)
        losses = folds.member_losses(model, weight, recipe.train.get("label_smoothing", 0.0))
        options["loss"] = folds.plain_loss(losses)
        if splits.validation is None:
            validator = folds.Folds(model, splits.train, losses, recipe.train["seed"])
            options |= {"loss": validator.loss, "keep_best": False}
            callbacks = [validator, *callbacks]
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
            splits.train if validator is None else validator.rows,
            None if splits.validation is None else reports.known_classes(splits.validation),
            epochs=recipe.train["epochs"],
            batch_size=recipe.train["batch_size"],
            seed=recipe.train["seed"],
            augment=augment,
            resume=resume,
        )
        known = {} if validator is None else {"validation_loss": validator.keep_best(weight)}
        model.eval()
        on_first(rb.save, folder / files.MODEL, model.state_dict())
        predictor = of_run(model, splits.encoder, recipe)
        plot = plot is not False and plots.can_plot()
        report = on_first(reports.write_report, folder, predictor, trainer, splits, known, plot)
    report["seconds"] = round(time.perf_counter() - started, 3)
    return Result(folder, report, trainer.history, predictor)


def _resumed(recipe: Recipe, folder: Path, resume: bool, overwrite: bool) -> Recipe:
    """The recipe, with what it leaves open taken from the run that it resumes."""
    files.check_free(folder, resume, overwrite)
    if resume and (folder / files.CHECKPOINT).exists():
        return Recipe.read(folder / files.RECIPE).updated(**vars(recipe))
    return recipe


def _is_open(recipe: Recipe) -> bool:
    """Whether the data chooses the model. An optimizer's settings would not suit the ensemble."""
    return not recipe.model and not recipe.optimizer


def _was_mlp(recipe: Recipe) -> bool:
    """Whether this data has a run of `mlp`, which was once the default, and no ensemble."""
    source = _with_validation(recipe)
    saved = [each for _, each in _earlier_runs(recipe) if each.data == source]
    return any(is_mlp(each.model) for each in saved) and not any(
        is_ensemble(each.model) for each in saved
    )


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


def _with_validation(recipe: Recipe) -> dict[str, Any]:
    """The recipe's [data], with the validation rows that patience needs."""
    source = dict(recipe.data)
    if "patience" in recipe.train and not source.setdefault("validation_fraction", 0.1):
        raise RunError("--patience watches the validation loss, so --validation cannot be 0.")
    return source


def _prepared(
    recipe: Recipe, decoding: Decoding | None = None, given: Any = None
) -> tuple[Recipe, data.Splits]:
    """The recipe with its defaults written out, and its data."""
    train: dict[str, Any] = {"seed": 0, "precision": rb.config.precision} | recipe.train
    source = _with_validation(recipe)
    reading = {key: value for key, value in source.items() if key not in ("path", "flip", "crop")}
    if fine_tuning.is_named(recipe.model):
        reading["image_size"] = fine_tuning.sizing(source.get("image_size"))
    elif is_convnet(recipe.model):
        reading.setdefault("image_size", Sizing())
    reading |= {"image_size": decoding} if decoding else {}
    if _is_open(recipe) or is_ensemble(recipe.model):
        reading["encoding"] = "features"
    try:
        splits = data.load(
            source.get("path") if given is None else given, **reading, seed=train["seed"]
        )
    except NoPictureColumn as error:
        if "image_size" in source:
            raise
        raise RecipeError(f"{error} For these columns, choose another --model.") from None
    if splits.train.targets is None:
        raise data.DataError(
            f"{source['path']}: holds no targets to learn. Pictures go in a folder for each class; "
            "for arrays, give a folder or an .npz with x and y, or the labels' file as --target."
        )
    rows, model = len(splits.train), written_out(recipe.model, splits.encoder)
    optimizer, schedule = recipe.optimizer, {"type": "cosine"} | recipe.schedule
    usual = None
    if is_ensemble(model):
        usual = folds.defaults(rows)
    elif fine_tuning.is_named(model):
        usual = fine_tuning.defaults(rows, source.get("image_size"), train.get("batch_size"))
    if usual is not None:
        model, train = model | usual["model"] | recipe.model, usual["train"] | train
        if optimizer.get("type", "AdamW") == "AdamW":
            optimizer = usual["optimizer"] | optimizer
    steps = -(-rows // train.setdefault("batch_size", 32 if rows < 10_000 else 128))
    train.setdefault("epochs", min(max(_STEPS // steps // 5 * 5, 5), 50))
    whole = Recipe(
        data=source,
        model=model,
        optimizer=parts.optimizer_with_defaults(optimizer),
        schedule=schedule,
        train=train,
    )
    if "layers" in model and model["layers"][-1]["type"] == "Softmax" and splits.encoder.classes:
        note("The loss and the predictions apply a softmax themselves. Remove the last layer.")
    return whole, splits


def _augment(recipe: Recipe, train: data.Dataset) -> data.Augment | None:
    augment = data.Augment(recipe.data.get("flip", False), recipe.data.get("crop", 0))
    if augment == data.Augment():
        return None
    # So that rows which are not images are refused before a folder is touched.
    augment(train.take([0])[0], np.arange(1), 0, 0)
    return augment


def _folder_name(recipe: Recipe) -> str:
    stem = Path(recipe.data.get("path", "digits")).name.partition(".")[0]
    return re.sub(r"[^\w-]+", "-", stem)[:40].strip("-") or "run"


def _earlier_runs(recipe: Recipe) -> Iterator[tuple[Path, Recipe]]:
    for folder in files.numbered(_folder_name(recipe)):
        if (folder / files.RECIPE).exists():
            yield folder, Recipe.read(folder / files.RECIPE)


def _earlier_folder(recipe: Recipe) -> Path | None:
    for folder, saved in _earlier_runs(recipe):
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
