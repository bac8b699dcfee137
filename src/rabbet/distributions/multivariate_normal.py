"""The normal distribution of vectors."""

from typing import Any, Self

import numpy as np

from rabbet import arrays as rb
from rabbet import linalg
from rabbet.arrays import Array
from rabbet.base.arguments import as_shape
from rabbet.base.errors import ShapeError
from rabbet.distributions import constraints, draws
from rabbet.distributions.base import joint_shape, sizes
from rabbet.distributions.constraints import diagonal
from rabbet.distributions.family import Family, one_of
from rabbet.distributions.normal import LOG_ROOT_TAU


def _inverse(lower: Array) -> Array:
    identity = rb.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
    return linalg.solve_triangular(lower, identity, upper=False)


def _factor(name: str, matrix: Array) -> Array:
    # The mean with its transpose gives both triangles their share of the gradient.
    matrix = (matrix + matrix.mT) / 2
    try:
        if name == "covariance_matrix":
            return linalg.cholesky(matrix)
        # With the order of the axes reversed, the precision is U U^T for an upper triangular U.
        return _inverse(rb.flip(linalg.cholesky(rb.flip(matrix, (-2, -1))), (-2, -1)).mT)
    except np.linalg.LinAlgError as error:
        raise ValueError(f"MultivariateNormal: {name} must be positive definite") from error


class MultivariateNormal(Family):
    """Normal vectors with mean `loc`, and one of three forms of their covariance.

    `scale_tril` is its Cholesky factor, and costs least. `precision_matrix` is its inverse.
    """

    has_rsample = True
    _EVENT_AXES = 1

    def __init__(
        self,
        loc: Any,
        covariance_matrix: Any = None,
        precision_matrix: Any = None,
        scale_tril: Any = None,
        validate_args: bool | None = None,
    ) -> None:
        name, given = one_of(
            "MultivariateNormal",
            covariance_matrix=covariance_matrix,
            precision_matrix=precision_matrix,
            scale_tril=scale_tril,
        )
        mean, matrix = self._floats(validate_args, loc, given)
        if mean.ndim == 0 or sizes(matrix.shape[-2:]) != sizes(mean.shape[-1:]) * 2:
            raise ShapeError(
                f"MultivariateNormal: loc must hold vectors, and {name} square matrices of their "
                f"length, but the shapes are {mean.shape} and {matrix.shape}"
            )
        batch = joint_shape("MultivariateNormal's batches", mean.shape[:-1], matrix.shape[:-2])
        self._check("loc", mean, constraints.finite)
        factored = name == "scale_tril"
        self._check(name, matrix, constraints.lower_cholesky if factored else constraints.symmetric)
        self.loc = rb.broadcast_to(mean, (*batch, mean.shape[-1]))
        self._hold_factor(rb.tril(matrix) if factored else _factor(name, matrix))

    def _hold_factor(self, lower: Array) -> None:
        """It has the batch's axes, but a matrix that the batch shares is not repeated."""
        self._lower = lower[(None,) * (self.loc.ndim + 1 - lower.ndim)]

    def _for_each(self, matrix: Array) -> Array:
        return rb.broadcast_to(matrix, (*self.loc.shape, *self.event_shape))

    @property
    def scale_tril(self) -> Array:
        """The lower triangular L for which `L @ L.mT` is the covariance."""
        return self._for_each(self._lower)

    @property
    def covariance_matrix(self) -> Array:
        """The covariance."""
        return self._for_each(self._lower @ self._lower.mT)

    @property
    def precision_matrix(self) -> Array:
        """The inverse of the covariance."""
        inverse = _inverse(self._lower)
        return self._for_each(inverse.mT @ inverse)

    @property
    def mean(self) -> Array:
        return self.loc.copy()

    @property
    def mode(self) -> Array:
        return self.loc.copy()

    @property
    def variance(self) -> Array:
        return rb.broadcast_to((self._lower * self._lower).sum(-1), self.loc.shape)

    def expand(self, batch_shape: Any) -> Self:
        shape = (*as_shape(batch_shape, "batch_shape"), *self.event_shape)
        made = self._replaced({"loc": rb.broadcast_to(self.loc, shape)})
        made._hold_factor(self._lower)
        return made

    def rsample(self, sample_shape: Any = ()) -> Array:
        noise = draws.normal(self.loc, self._extended_shape(sample_shape))
        return self.loc + rb.einsum("...ij,...j->...i", self._lower, noise)

    def _half_log_determinant(self) -> Array:
        return rb.log(diagonal(self._lower)).sum(-1)

    def _whitened_square(self, columns: Array) -> Array:
        """The sum of the squares of `solve(scale_tril, columns)`."""
        white = linalg.solve_triangular(self._lower, columns, upper=False)
        return (white * white).sum((-2, -1))

    def _log_prob(self, value: Array) -> Array:
        distance = self._whitened_square((value - self.loc)[..., None])
        return distance * -0.5 - (rb.log(diagonal(self._lower)) + LOG_ROOT_TAU).sum(-1)

    def _entropy(self) -> Array:
        each = rb.log(diagonal(self._lower)) + (LOG_ROOT_TAU + 0.5)
        return rb.broadcast_to(each.sum(-1), self.batch_shape)
