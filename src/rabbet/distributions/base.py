"""What every distribution offers, and what makes one a tree."""

from collections.abc import Iterable
from typing import Any, NoReturn, Self

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.base.arguments import as_shape
from rabbet.base.sizes import Shape
from rabbet.primitives.shapes import common_shape
from rabbet.transforms import stop_gradient


def sizes(shape: Any) -> Shape:
    """An array's shape in the form that can be compared where some of its sizes are named."""
    return as_shape(shape, "shape")


def joint_shape(owner: str, *shapes: Any) -> Shape:
    return common_shape(owner, *map(sizes, shapes))


class Distribution:
    """A batch of distributions. A draw has the shape `sample_shape + batch_shape + event_shape`.

    It is a tree of its parameters, so it passes in and out of `jit`, `vmap` and loops. It holds the
    values that they had when it was made: make it inside the function that is differentiated.

    Parameters and values that make no sense raise ValueError, in compiled code too, unless
    `validate_args` is False.
    """

    has_rsample = False
    # The attributes that are part of the tree's structure. All others are its children.
    _STATIC = frozenset({"_batch_shape", "_event_shape", "_validate_args"})

    def __init__(
        self, batch_shape: Any = (), event_shape: Any = (), validate_args: bool | None = None
    ) -> None:
        self._batch_shape = as_shape(batch_shape, "batch_shape")
        self._event_shape = as_shape(event_shape, "event_shape")
        self._validate_args = validate_args is None or bool(validate_args)

    @property
    def batch_shape(self) -> Shape:
        """The axes along which the parameters differ."""
        return self._batch_shape

    @property
    def event_shape(self) -> Shape:
        """The shape of one draw from one of the distributions."""
        return self._event_shape

    @property
    def mean(self) -> Array:
        """The expected value."""
        self._lacks("mean")

    @property
    def mode(self) -> Array:
        """The likeliest value."""
        self._lacks("mode")

    @property
    def variance(self) -> Array:
        """The variance of each element."""
        self._lacks("variance")

    @property
    def stddev(self) -> Array:
        """The square root of the variance."""
        return rb.sqrt(self.variance)

    def sample(self, sample_shape: Any = ()) -> Array:
        """Draws from `rb.random`'s stream, through which no gradient flows."""
        return stop_gradient(self.rsample(sample_shape))

    def rsample(self, sample_shape: Any = ()) -> Array:
        """Draws through which gradients flow to the parameters, where `has_rsample` is true."""
        self._lacks("rsample")

    def log_prob(self, value: Any) -> Array:
        """The logarithm of the density, or of the probability, of each event in `value`."""
        self._lacks("log_prob")

    def cdf(self, value: Any) -> Array:
        """The probability of a draw that is at most `value`."""
        self._lacks("cdf")

    def icdf(self, value: Any) -> Array:
        """The inverse of `cdf`."""
        self._lacks("icdf")

    def entropy(self) -> Array:
        """The entropy of each distribution, in nats."""
        self._lacks("entropy")

    def expand(self, batch_shape: Any) -> Self:
        """The same distributions, broadcast to a larger batch."""
        self._lacks("expand")

    def _lacks(self, name: str) -> NoReturn:
        raise NotImplementedError(f"{type(self).__name__} has no {name}")

    def _extended_shape(self, sample_shape: Any = ()) -> Shape:
        return (*as_shape(sample_shape, "sample_shape"), *self.batch_shape, *self.event_shape)

    def _children(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name not in self._STATIC}

    def _replaced(self, attributes: dict[str, Any]) -> Self:
        return self._tree_unflatten((), (), (vars(self) | attributes).items())

    def _tree_flatten(self) -> tuple[Iterable[str], Iterable[Any], Any]:
        children = self._children()
        static = sorted(item for item in vars(self).items() if item[0] in self._STATIC)
        return children, children.values(), tuple(static)

    @classmethod
    def _tree_unflatten(cls, keys: Iterable[str], children: Iterable[Any], static: Any) -> Self:
        """Nothing is checked: the children may be gradients, or no arrays at all."""
        made = object.__new__(cls)
        vars(made).update([*zip(keys, children), *static])
        return made

    def __repr__(self) -> str:
        parts = [
            f"{name.lstrip('_')}: {f'{x.dtype}{list(x.shape)}' if isinstance(x, Array) else x}"
            for name, x in self._children().items()
        ]
        return f"{type(self).__name__}({', '.join(parts)})"
