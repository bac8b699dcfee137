"""A batch of distributions as one distribution of arrays."""

from typing import Any, Self

from rabbet.arrays import Array
from rabbet.base.arguments import as_int, as_shape
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.base.sizes import Shape
from rabbet.distributions.base import Distribution, sizes


class Independent(Distribution):
    """Takes the last `reinterpreted_batch_ndims` axes of a batch as axes of one event.

    So `log_prob`, `entropy` and `kl_divergence` are summed over them. The checks are those of
    `base_distribution`.
    """

    _STATIC = Distribution._STATIC | {"reinterpreted_batch_ndims", "has_rsample"}

    def __init__(
        self,
        base_distribution: Distribution,
        reinterpreted_batch_ndims: Any,
        validate_args: bool | None = None,
    ) -> None:
        if not isinstance(base_distribution, Distribution):
            kind = type(base_distribution)
            raise DTypeError(
                f"Independent takes a Distribution, not {kind.__module__}.{kind.__name__}"
            )
        count = as_int(reinterpreted_batch_ndims, "reinterpreted_batch_ndims", 0)
        if count > len(base_distribution.batch_shape):
            raise ShapeError(
                f"Independent: reinterpreted_batch_ndims is {count}, but the batch has the shape "
                f"{base_distribution.batch_shape}"
            )
        self.base_dist, self.reinterpreted_batch_ndims = base_distribution, count
        self.has_rsample = base_distribution.has_rsample

    @property
    def batch_shape(self) -> Shape:
        shape = self.base_dist.batch_shape
        return shape[: len(shape) - self.reinterpreted_batch_ndims]

    @property
    def _moved(self) -> Shape:
        return self.base_dist.batch_shape[len(self.batch_shape) :]

    @property
    def event_shape(self) -> Shape:
        return (*self._moved, *self.base_dist.event_shape)

    @property
    def mean(self) -> Array:
        return self.base_dist.mean

    @property
    def mode(self) -> Array:
        return self.base_dist.mode

    @property
    def variance(self) -> Array:
        return self.base_dist.variance

    def sample(self, sample_shape: Any = ()) -> Array:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: Any = ()) -> Array:
        return self.base_dist.rsample(sample_shape)

    def _summed(self, x: Array) -> Array:
        return x.sum(tuple(range(-self.reinterpreted_batch_ndims, 0)))

    def log_prob(self, value: Any) -> Array:
        each = self.base_dist.log_prob(value)
        if sizes(found := each.shape[each.ndim - len(self._moved) :]) != sizes(self._moved):
            raise ShapeError(
                f"Independent: an event has the shape {self.event_shape}, but the value's "
                f"is {(*found, *self.base_dist.event_shape)}"
            )
        return self._summed(each)

    def entropy(self) -> Array:
        return self._summed(self.base_dist.entropy())

    def expand(self, batch_shape: Any) -> Self:
        shape = (*as_shape(batch_shape, "batch_shape"), *self._moved)
        return self._replaced({"base_dist": self.base_dist.expand(shape)})
