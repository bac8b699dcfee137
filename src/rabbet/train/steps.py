"""The compiled work of training: one update, and one batch of evaluation."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, zip_longest
from typing import Any

import numpy as np

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import distributed, nn, optim
from rabbet.base.arguments import as_int
from rabbet.data import Loader
from rabbet.data.dataset import has_class_codes
from rabbet.data.loader import Batch
from rabbet.distributed.world import from_each
from rabbet.nn.metrics import accuracy
from rabbet.optim.writes import widest_float


def device_of(model: nn.Module) -> str:
    """Where the model's weights are. A jitted call takes NumPy arrays there by itself."""
    return next((str(parameter.device) for parameter in model.parameters()), "cpu")


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, after which each layer is in the mode that it was in."""
    modes = [(module, module.training) for module in model.modules()]
    if not any(training for _, training in modes):
        # Setting an attribute would make the next compiled call check the whole model again.
        yield
        return
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def own_rows(total: int) -> slice:
    """This rank's part of a batch. For none it gets the first row, which then has no weight.

    Many models fail on no rows, as at `x.reshape(len(x), -1)`.
    """
    rows = distributed.Shard(total).rows
    return rows if rows.stop > rows.start else slice(1)


def _default_loss(outputs: Any, targets: Any) -> Any:
    if rb.isdtype(targets.dtype, ("integral", "bool")) and targets.shape != outputs.shape:
        labels = targets.astype(rb.int32) if targets.dtype == rb.bool else targets
        return F.cross_entropy(outputs, labels)
    lone = outputs.shape == (*targets.shape, 1)
    return F.mse_loss(outputs[..., 0] if lone else outputs, targets)


def _scores_classes(outputs: Any) -> bool:
    return isinstance(outputs, np.ndarray) and outputs.ndim == 2 and outputs.shape[1] > 1


def _is_traceable(schedule: Any) -> bool:
    """Whether a schedule can advance inside the compiled step. A user's rule may need Python."""
    if not isinstance(schedule, optim.lr_scheduler.LRScheduler):
        return False
    try:
        rb.eval_shape(schedule.step)
    except (TypeError, ValueError):
        return False
    return True


class Steps:
    """A model's training step and evaluation, each compiled once for each shape of batch.

    `schedule`, if any, advances after each update of the weights.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        loss: Callable[..., Any] | None,
        schedule: Any,
        accumulate: int,
        max_norm: float | None,
        scaler: Any,
    ) -> None:
        self._model, self._accumulate = model, as_int(accumulate, "accumulate", 1)
        measure = loss or _default_loss
        shared = distributed.size() > 1
        if isinstance(optimizer, distributed.DistributedOptimizer):
            optimizer = optimizer.optimizer
        accumulator = None
        if self._accumulate > 1:
            accumulator = optim.Accumulator(optimizer, accumulate, max_norm, scaler)
            self._flush = rb.jit(accumulator.flush)
        # On a device without float64, a schedule keeps its precision by running on the host.
        exact = widest_float(device_of(model)) == rb.float64
        compiled_schedule = accumulator is None and exact and _is_traceable(schedule)
        self._schedule = None if compiled_schedule else schedule
        self.parts = {"scaler": scaler, "accumulator": accumulator}

        def forward(model: nn.Module, inputs: Any, targets: Any, rows: int) -> tuple[Any, Any]:
            """This rank's part of the batch's loss, and its outputs."""
            with distributed.Shard(rows) as shard:
                outputs = model(inputs)
                value = measure(outputs, inputs if targets is None else targets)
            # As a part of a sum, each row has the cotangent that it has on one rank, so float16
            # overflows no sooner.
            return (shard.weighted(value) / distributed.size() if shared else value), outputs

        def update(inputs: Any, targets: Any, rows: int) -> Any:
            def objective(model: nn.Module) -> tuple[Any, Any]:
                value, _ = forward(model, inputs, targets, rows)
                return (value if scaler is None else scaler.scale(value)), value

            grads, value = rb.grad(objective, has_aux=True)(model)
            if shared:
                grads, value = distributed.all_reduce((grads, value))
            if accumulator is not None:
                accumulator.step(grads, float(rows))
            elif scaler is not None:
                scaler.step(optimizer, grads, max_norm)
            else:
                optimizer.step(
                    grads if max_norm is None else optim.clip_grad_norm(grads, max_norm)[0]
                )
            if compiled_schedule:
                schedule.step()
            return value

        self._update = rb.jit(update)
        self._forward = rb.jit(lambda inputs, targets, rows: forward(model, inputs, targets, rows))

    def train(self, batch: Batch, number: int, count: int) -> Any:
        """Learn from batch `number` of an epoch's `count`, counted from 1, and give its loss."""
        loss = self._update(*batch)
        if number % self._accumulate:
            if number < count:
                return loss
            self._flush()
        if self._schedule is not None:
            self._schedule.step()
        return loss

    def evaluate(
        self, loader: Loader, metrics: Mapping[str, Callable[..., Any]] | None
    ) -> dict[str, float]:
        """The mean loss, and each metric over all the rows at once."""
        by_default = metrics is None
        if metrics is None:
            metrics = {"accuracy": accuracy} if has_class_codes(loader.dataset) else {}
        total, kept = 0.0, []
        with evaluating(self._model):
            for batch in loader.batches(part=own_rows):
                loss, outputs = self._forward(*batch)
                total += float(loss) * batch.size
                if metrics and distributed.rank() < batch.size:
                    truth = batch.inputs if batch.targets is None else batch.targets
                    kept.append(rb.tree.map(np.asarray, (outputs, truth)))
        totals, parts = zip(*from_each("evaluates", (total, kept)))
        scores = {"loss": sum(totals) / len(loader.dataset)}
        if metrics:
            in_order = filter(None, chain(*zip_longest(*parts)))
            whole = rb.tree.map(lambda *pieces: np.concatenate(pieces), *in_order)
            # Whole numbers may also be quantities, or the targets of a single logit.
            if by_default and not _scores_classes(whole[0]):
                return scores
            scores |= {name: float(metric(*whole)) for name, metric in metrics.items()}
        return scores
