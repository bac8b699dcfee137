"""Non-maximum suppression. How much it gives depends on the values, so it runs outside `jit`."""

import itertools
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.base.errors import ShapeError
from rabbet.interop.onnx.operators.table import Known, Table

table = Table()


@table("NonMaxSuppression")
def _suppress(
    boxes: Known,
    scores: Known,
    max_output_boxes_per_class: Known | None = None,
    iou_threshold: Known | None = None,
    score_threshold: Known | None = None,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> Array:
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ShapeError(f"boxes of shape {boxes.shape} do not fit scores of shape {scores.shape}")
    most, overlap = _number(max_output_boxes_per_class, 0), _number(iou_threshold, 0.0)
    least = _number(score_threshold, None)
    a, b = boxes[..., :2], boxes[..., 2:]
    low, high = (a - b / 2, a + b / 2) if center_point_box else (np.minimum(a, b), np.maximum(a, b))
    selected = []
    for image, label in itertools.product(*map(range, scores.shape[:2])):
        order = np.argsort(-scores[image, label], kind="stable")
        order = order if least is None else order[scores[image, label, order] > least]
        kept = itertools.islice(_survivors(low[image], high[image], order, overlap), max(most, 0))
        selected += [(image, label, box) for box in kept]
    return rb.asarray(np.array(selected, np.int64).reshape(-1, 3))


def _number(given: np.ndarray | None, usual: float | None) -> Any:
    return usual if given is None or not given.size else given.item()


def _survivors(
    low: np.ndarray, high: np.ndarray, order: np.ndarray, overlap: float
) -> Iterator[int]:
    """The boxes in `order` that overlap no earlier one too much, by intersection over union."""
    areas = (high - low).prod(-1)
    while order.size:
        best, order = order[0], order[1:]
        yield best
        sides = np.minimum(high[best], high[order]) - np.maximum(low[best], low[order])
        shared = sides.clip(0).prod(-1)
        union = areas[best] + areas[order] - shared
        ratios = np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)
        order = order[~(ratios > overlap)]
