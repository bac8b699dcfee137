"""A trained model with its encoder, ready for new rows."""

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

import rabbet as rb
from rabbet import nn
from rabbet.base.errors import FormatError, RabbetError
from rabbet.data import Dataset, Encoder, Loader
from rabbet.data.errors import note
from rabbet.data.sources import ARRAY_FILE
from rabbet.data.streams import naming
from rabbet.train import folder as files
from rabbet.train.checkpoints import read_checkpoint
from rabbet.train.models import build_model
from rabbet.train.recipe import Recipe
from rabbet.train.scores import note_if_no_better, scores_of, softmax
from rabbet.train.sheets import write_rows
from rabbet.train.steps import evaluating

_VALUES_PER_BATCH = 1 << 17
# An ensemble's time goes by the rows of a batch, and a few rows should not wait for many.
_ENSEMBLE_ROWS = 16
_ROWS_PER_WRITE = 10_000


def _compiled(model: nn.Module) -> Callable[[NDArray[Any]], Any]:
    def forward(inputs: Any) -> Any:
        # Inside, so that the layers are walked when it is traced, and not for each served row.
        with evaluating(model):
            return model(inputs)

    return rb.jit(forward)


class Predictor:
    """Applies `model` to rows that `encoder` prepares. `load` makes one from a run's folder.

    Rows are a path, an array, a dict of columns or a DataFrame. They pass through one compiled
    program in batches of one size, so no length makes it compile again. The ensemble has a second
    program for a lone row. A pickle holds the weights and the encoder.
    """

    # What a run's recipe adds: the target, which not every encoder names, and any class weights.
    _target: str | list[str] | None = None
    _weighted = False

    def __init__(self, model: nn.Module, encoder: Encoder) -> None:
        self.model = model
        self.encoder = encoder
        most = 128 if encoder.features is None else _ENSEMBLE_ROWS
        self._batch_size = min(max(_VALUES_PER_BATCH // math.prod(encoder.shape), 1), most)
        self._forward = _compiled(model)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_forward"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _forward=_compiled(state["model"]))

    @property
    def classes(self) -> tuple[Any, ...] | None:
        """The labels, in the order of `predict_proba`'s columns. None for regression."""
        return self.encoder.classes

    def predict(
        self, rows: Any, *, decimal: str | None = None, date_order: str | None = None
    ) -> NDArray[Any]:
        """A label for each row or, for regression, numbers in the target's own units."""
        encoded = self.encoder.encode(rows, (), decimal, date_order=date_order)
        return self.encoder.decode(self.outputs(encoded.dataset))

    def predict_proba(
        self, rows: Any, *, decimal: str | None = None, date_order: str | None = None
    ) -> NDArray[np.float64]:
        """For each row, the probability of each of `classes`."""
        if self.classes is None:
            raise FormatError("This model predicts numbers, not classes. Use predict.")
        encoded = self.encoder.encode(rows, (), decimal, date_order=date_order)
        return softmax(self.outputs(encoded.dataset))

    def evaluate(
        self,
        rows: Any,
        *,
        target: str | None = None,
        decimal: str | None = None,
        date_order: str | None = None,
    ) -> dict[str, float]:
        """The scores of a run's report, for rows that hold the true targets too.

        `target` is their column, if it is not named as in training, or the labels' file for a
        lone array. The baseline for classes takes their shares from these rows.
        """
        wanted = target or self.encoder.target_names or self._target
        dataset = self.encoder._labelled(rows, wanted, decimal, date_order)
        assert dataset.targets is not None
        scores = scores_of(self.outputs(dataset), dataset.targets, self.encoder, dataset.targets)
        note_if_no_better(scores, self._weighted)
        return scores | {"test_rows": len(dataset)}

    def write_csv(
        self,
        rows: Any,
        file: TextIO,
        *,
        keep: Sequence[str] = (),
        decimal: str | None = None,
        date_order: str | None = None,
    ) -> None:
        """Write a line for each row: its `keep` columns or file, its label and probabilities."""
        keep = (keep,) if isinstance(keep, str) else tuple(keep)
        encoded = self.encoder.encode(rows, keep, decimal, date_order=date_order)
        outputs = self.outputs(encoded.dataset)
        names = [f"probability_{label}" for label in self.classes or ()]
        if self.classes is None and self.encoder.outputs > 1:
            targets = self.encoder.target_names or range(1, self.encoder.outputs + 1)
            names = [f"prediction_{target}" for target in targets]
        else:
            names.insert(0, "prediction")
        write_rows(file, [[*encoded.columns, *names]])
        for first in range(0, len(outputs), _ROWS_PER_WRITE):
            piece = slice(first, first + _ROWS_PER_WRITE)
            columns = [cells[piece] for cells in encoded.columns.values()]
            columns += np.atleast_2d(self.encoder.decode(outputs[piece]).T).tolist()
            if self.classes is not None:
                columns += softmax(outputs[piece]).round(9).T.tolist()
            write_rows(file, zip(*columns))

    def export(self, path: str | os.PathLike[str]) -> None:
        """Do what `rabbet export` does: write the model with its encoder as one ONNX file."""
        from rabbet.train.exporting import export

        export(self.model, self.encoder, Path(path).expanduser())

    def outputs(self, dataset: Dataset | None) -> NDArray[Any]:
        """The model's raw outputs for rows that are already encoded."""
        outputs = np.empty((0 if dataset is None else len(dataset), self.encoder.outputs))
        if dataset is None:
            return outputs
        size = 1 if len(dataset) == 1 and self.encoder.features is not None else self._batch_size
        for number, batch in enumerate(Loader(dataset, size, shuffle=False, pad=True).batches()):
            values = np.asarray(self._forward(batch.inputs))
            outputs[number * size :][: batch.size] = values[: batch.size]
        if not (finite := np.isfinite(outputs).all(axis=1)).all():
            raise FormatError(
                f"Row {finite.argmin()} makes the model overflow. Are its values in the units of "
                "the training data?"
            )
        return outputs


def load(folder: str | os.PathLike[str], device: str | None = None) -> Predictor:
    """The model that `rabbet train` left in `folder`; of an unfinished run, its last checkpoint.

    load("runs/houses-1").predict({"rooms": [3, 5], "town": ["Leeds", "York"]})
    """
    folder = Path(folder).expanduser()
    if folder.name in files.FILES and folder.is_file():
        folder = folder.parent
    if not folder.is_dir():
        cause = "is a file, not a run's folder" if folder.exists() else "there is no such folder"
        raise FormatError(f"{folder}: {cause}. Give the folder that `rabbet train` wrote.")
    path = folder / files.MODEL
    if path.exists():
        weights = rb.load(path)
    elif (path := folder / files.CHECKPOINT).exists():
        checkpoint = read_checkpoint(path)
        weights = checkpoint["best"] or checkpoint["parts"].get("model")
        note(f"{folder}: the run has not finished, so its last checkpoint is used.")
    else:
        raise FormatError(f"{folder}: holds no trained model ({files.MODEL}).")
    with naming(folder / files.ENCODER):
        text = (folder / files.ENCODER).read_bytes()
    encoder = Encoder.from_json(text, str(folder / files.ENCODER))
    recipe = Recipe.read(folder / files.RECIPE)
    # A new model draws its first weights, and loading one should not move the user's stream.
    stream = rb.random.get_state()
    try:
        model = build_model(recipe.model, encoder, recipe.train.get("precision", "float32"))
        model.load_state_dict(weights)
    except (RabbetError, TypeError) as error:
        raise FormatError(
            f"{path}: does not fit the {files.RECIPE} and {files.ENCODER} beside it: {error}"
        ) from None
    finally:
        rb.random.set_state(stream)
    if device is not None:
        model.to(device)
    model.eval()
    return of_run(model, encoder, recipe)


def of_run(model: nn.Module, encoder: Encoder, recipe: Recipe) -> Predictor:
    """The Predictor of a model that was trained by `recipe`."""
    predictor, target = Predictor(model, encoder), recipe.data.get("target")
    # The training labels' file cannot label other rows.
    is_file = isinstance(target, str) and ARRAY_FILE.fullmatch(target)
    predictor._target = None if is_file else target
    predictor._weighted = "class_weight" in recipe.train
    return predictor
