"""The default model for tables as scikit-learn's estimators. This module needs scikit-learn."""

import numbers
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

import rabbet as rb
from rabbet.data.errors import DataError, listed
from rabbet.data.formats import columns_of
from rabbet.data.table import name_key
from rabbet.data.targets import Classes
from rabbet.train.recipe import Recipe
from rabbet.train.runs import run_on
from rabbet.train.scores import softmax

Columns = str | int | Sequence[str | int] | None


class _Estimator(BaseEstimator):  # type: ignore[misc]
    def __init__(
        self,
        *,
        members: int | None = None,
        width: int | None = None,
        depth: int | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        weight_decay: float | None = None,
        categorical: Columns = None,
        text: Columns = None,
        missing: Sequence[str] | None = None,
        date_order: str | None = None,
        device: str | None = None,
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool = False,
    ) -> None:
        self.members, self.width, self.depth = members, width, depth
        self.epochs, self.batch_size = epochs, batch_size
        self.lr, self.weight_decay = lr, weight_decay
        self.categorical, self.text = categorical, text
        self.missing, self.date_order = missing, date_order
        self.device, self.random_state, self.verbose = device, random_state, verbose

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _columns(self, X: Any, fitting: bool) -> list[tuple[str, Any]]:
        """Those of a table or a matrix, once scikit-learn has checked their number and names."""
        if hasattr(type(X), "columns"):
            validate_data(self, X, reset=fitting, skip_check_array=True)
            return [(str(name), column) for name, column in columns_of(X)]
        checks = {
            "dtype": None,
            "ensure_all_finite": "allow-nan",
            "ensure_min_samples": 1 + fitting,
        }
        X = validate_data(self, X, reset=fitting, **checks)
        if X.dtype == object and any(isinstance(x, dict | list | set | tuple) for x in X.flat):
            raise TypeError("Each cell of the argument must be a string, a date or a number.")
        return [(f"x{place}", column) for place, column in enumerate(X.T)]

    def _named(self, columns: Columns) -> list[str]:
        """The names of columns that are given by name, by position or by a mask."""
        given = [columns] if isinstance(columns, str | int) else [] if columns is None else columns
        if np.asarray(given).dtype == bool:
            return np.array(self._names)[np.asarray(given)].tolist()
        return [each if isinstance(each, str) else self._names[each] for each in given]

    def _fit(self, X: Any, y: NDArray[Any], task: str, class_weight: Any = None) -> None:
        columns = self._columns(X, fitting=True)
        check_consistent_length(X, y)
        table = dict(columns)
        if len(table) < len(columns):
            raise DataError("Two columns of X have the same name. Rename one.")
        self._names = list(table)
        declared = [name for name in table if str(getattr(table[name], "dtype", "")) == "category"]
        stem = "y"
        while any(name_key(name).startswith(stem) for name in table):
            stem += "y"
        targets = {f"{stem}{n}": values for n, values in enumerate(y.reshape(len(y), -1).T)}
        seed = self.random_state
        if not isinstance(seed, numbers.Integral):
            seed = check_random_state(seed).randint(2**31 - 1)
        recipe = Recipe(
            data={
                "target": list(targets),
                "task": task,
                "test_fraction": 0,
                "categorical": declared + self._named(self.categorical),
                "text": self._named(self.text),
                "missing": self.missing,
                "date_order": self.date_order,
            },
            model={"name": "ensemble"} | self._own("members", "width", "depth"),
            optimizer=self._own("lr", "weight_decay"),
            train={"seed": seed, "class_weight": class_weight}
            | self._own("epochs", "batch_size", "device"),
        )
        # A run seeds the generator, and fitting should not move the user's stream.
        stream = rb.random.get_state()
        try:
            with tempfile.TemporaryDirectory() as folder:
                result = run_on(table | targets, recipe, folder, progress=self.verbose, plot=False)
        finally:
            rb.random.set_state(stream)
        self.predictor_, self.history_ = result.predictor, result.history

    def _own(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    def _outputs(self, X: Any) -> NDArray[Any]:
        check_is_fitted(self, "predictor_")
        table = {name: cells for name, (_, cells) in zip(self._names, self._columns(X, False))}
        rows = self.predictor_.encoder.encode(table, date_order=self.date_order).dataset
        if rows is not None and len(rows) == 1:
            # A lone row's own program rounds otherwise, and scikit-learn wants the same answer.
            return self.predictor_.outputs(rows.subset([0, 0]))[:1]
        return self.predictor_.outputs(rows)


class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """The model that `rabbet train` gives a table, as a scikit-learn classifier.

    X is a matrix or a pandas, polars or Arrow table, which may hold text, dates and gaps. The
    parameters are a recipe's keys, and None leaves one to the data. `predictor_` is the Predictor.

        Classifier().fit(frame, labels).predict_proba(other_frame)
    """

    def __init__(
        self,
        *,
        members: int | None = None,
        width: int | None = None,
        depth: int | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        weight_decay: float | None = None,
        class_weight: str | Mapping[Any, float] | None = None,
        categorical: Columns = None,
        text: Columns = None,
        missing: Sequence[str] | None = None,
        date_order: str | None = None,
        device: str | None = None,
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool = False,
    ) -> None:
        super().__init__(
            members=members, width=width, depth=depth, epochs=epochs, batch_size=batch_size,
            lr=lr, weight_decay=weight_decay, categorical=categorical, text=text, missing=missing,
            date_order=date_order, device=device, random_state=random_state, verbose=verbose,
        )  # fmt: skip
        self.class_weight = class_weight

    def fit(self, X: Any, y: Any) -> Self:
        """Train on all the rows."""
        y = validate_data(self, y=y)
        check_classification_targets(y)
        classes, codes = np.unique(y, return_inverse=True)
        labels, weights = classes.tolist(), self.class_weight
        if len(labels) == 1:
            raise DataError(f"y has only one class, {listed(labels)}, so none can be told apart.")
        # Stand-ins in the same order, since a table's reader takes a label such as NA for a gap.
        names = [f"class {code:09}" for code in range(len(labels))]
        if isinstance(weights, Mapping):
            if unknown := [label for label in weights if label not in labels]:
                raise DataError(f"class_weight names {listed(unknown)}, which y does not have.")
            weights = {names[labels.index(label)]: weight for label, weight in weights.items()}
        self._fit(X, np.array(names, object)[codes], "classification", weights)
        self.classes_, self.predictor_.encoder._targets = classes, Classes(labels)
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        """The likeliest of `classes_` for each row."""
        best = self._outputs(X).argmax(axis=1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """For each row, the probability of each of `classes_`."""
        return softmax(self._outputs(X))


class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """The model that `rabbet train` gives a table, as a scikit-learn regressor.

    It takes what `Classifier` does, less `class_weight`. y may have a column for each of several
    targets.
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        """Train on all the rows."""
        y = validate_data(self, y=y, multi_output=True, y_numeric=True)
        self._fit(X, np.asarray(y, np.float64), "regression")
        return self

    def predict(self, X: Any) -> NDArray[np.float64]:
        """A number for each row, or one for each row and target."""
        outputs = self._outputs(X)
        return self.predictor_.encoder.decode(outputs)
