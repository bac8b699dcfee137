"""Which of a table's columns matter: how much worse a model does when each is shuffled."""

import numpy as np

from rabbet.data import Dataset, Encoder
from rabbet.data.order import shuffled
from rabbet.data.table_inputs import TableInputs
from rabbet.train.predictor import Predictor
from rabbet.train.scores import log_loss

_MOST_ROWS = 1000
# Over all columns, so that a wide table takes no longer than a narrow one, down to the least rows.
_MOST_PREDICTIONS, _LEAST_ROWS = 30_000, 100


def _columns(encoder: Encoder) -> list[str]:
    """The column that each input comes from, or nothing if the rows are not a table's."""
    if isinstance(inputs := encoder._inputs, TableInputs):
        numbers = [column.name for column in inputs.numbers for _ in range(1 + column.gaps)]
        return numbers + [column.name for column in inputs.categories for _ in column.categories]
    return [feature.column for feature in encoder.features or ()]


def permutation_importance(predictor: Predictor, rows: Dataset) -> dict[str, float]:
    """For each column, the rise in log-loss, or in RMSE over the targets' standard deviation."""
    columns = np.array(_columns(predictor.encoder), object)
    names = list(dict.fromkeys(columns))
    if not names or not len(rows):
        return {}
    count = min(max(_MOST_PREDICTIONS // len(names), _LEAST_ROWS), _MOST_ROWS)
    inputs, targets = rows.take(shuffled(len(rows), 0, 0)[:count])
    assert targets is not None

    def error(values: np.ndarray) -> float:
        outputs = predictor.outputs(Dataset(values))
        if predictor.classes is None:
            return float(np.sqrt(np.mean((outputs - targets) ** 2)))
        return log_loss(outputs, targets)

    # The rows are in a random order, so each one's neighbour is any other.
    others, unshuffled = np.roll(inputs, 1, axis=0), error(inputs)
    return {name: error(np.where(columns == name, others, inputs)) - unshuffled for name in names}
