"""What Rabbet's own distributions share: their parameters' dtype, shape and checks."""

from collections.abc import Callable
from typing import Any, Self

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.convert import as_value, inexact, kind_of, operand, promoted
from rabbet.arrays.core import wrap
from rabbet.arrays.devices import following
from rabbet.base import dtypes
from rabbet.base.arguments import as_shape
from rabbet.base.dtypes import DType
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.base.sizes import Shape
from rabbet.distributions import constraints
from rabbet.distributions.base import Distribution, joint_shape, sizes
from rabbet.distributions.constraints import Constraint
from rabbet.primitives import shapes
from rabbet.primitives.checks import require
from rabbet.primitives.pointwise import widened


def cast(x: Array, dtype: DType) -> Array:
    return x if x.dtype == dtype else x.astype(dtype)


def one_of(owner: str, **choices: Any) -> tuple[str, Any]:
    """The name and value of the one parameter that was given."""
    given = [(name, x) for name, x in choices.items() if x is not None]
    if len(given) != 1:
        raise ValueError(f"{owner} takes exactly one of {' or '.join(choices)}, not {len(given)}")
    return given[0]


class Family(Distribution):
    """Its shapes are read off its first parameter, so they follow where `vmap` adds an axis.

    A subclass writes `_log_prob` and its like for a value that has the parameters' dtype.
    """

    _STATIC = Distribution._STATIC | {"_weak"}
    _EVENT_AXES = 0  # of the first parameter, which are those of an event
    _SUPPORT = constraints.real
    # Terms like a log(a) cancel in its density, which is therefore worked out in float64.
    _CANCELS = False

    def _floats(self, validate_args: bool | None, *parameters: Any) -> list[Array]:
        """In one dtype, of at least 32 bits. Python's numbers alone stay weak."""
        self._validate_args = validate_args is None or bool(validate_args)
        items = list(map(operand, parameters))
        kinds = list(map(kind_of, items))
        if any(dtype in dtypes.COMPLEX for dtype, _ in kinds):
            raise DTypeError(f"{type(self).__name__} takes real parameters, not complex ones")
        self._weak = all(weak for _, weak in kinds)
        values = promoted(*items)
        return [wrap(shapes.identity(widened(inexact(following(x, *values))))) for x in values]

    def _hold(self, validate_args: bool | None, **parameters: tuple[Any, Constraint]) -> None:
        """Make attributes of parameters that broadcast together."""
        arrays = self._floats(validate_args, *[x for x, _ in parameters.values()])
        owner = f"{type(self).__name__}'s parameters"
        shape = joint_shape(owner, *[x.shape for x in arrays])
        for (name, (_, constraint)), x in zip(parameters.items(), arrays):
            if self._EVENT_AXES and sizes(x.shape[-1:]) in ((), (0,)):
                raise ShapeError(f"{owner} need a last axis of categories, not the shape {shape}")
            self._check(name.lstrip("_"), x, constraint)
            setattr(self, name, x if sizes(x.shape) == shape else rb.broadcast_to(x, shape))

    def _check(self, name: str, x: Array, constraint: Constraint) -> None:
        if self._validate_args:
            holds = constraint.holds(x)
            message = f"{type(self).__name__}: {name} must {constraint.words}"
            require(as_value(holds), message=message)

    @property
    def _first(self) -> Array:
        return next(iter(self._children().values()))

    @property
    def batch_shape(self) -> Shape:
        return self._first.shape[: self._first.ndim - self._EVENT_AXES]

    @property
    def event_shape(self) -> Shape:
        return self._first.shape[self._first.ndim - self._EVENT_AXES :]

    def _mapped(self, function: Callable[[Array], Array]) -> Self:
        """Attributes that a user's subclass adds are left alone, unless they are floats too."""
        return self._replaced(
            {
                name: function(x)
                for name, x in self._children().items()
                if isinstance(x, Array) and x.dtype in dtypes.FLOAT
            }
        )

    def _in(self, dtype: DType) -> Self:
        return self if self._first.dtype == dtype else self._mapped(lambda x: cast(x, dtype))

    def _working(self, dtype: DType) -> Self:
        return self._in(dtypes.float64 if self._CANCELS else dtype)

    def _dtype_beside(self, other: Array, weak: bool) -> DType:
        if other.dtype not in dtypes.FLOAT or (weak and not self._weak):
            return self._first.dtype
        if self._weak:
            return dtypes.accumulator(other.dtype)
        return promoted(self._first, other)[0].dtype  # which warns where float64 creeps in

    def _value(self, value: Any) -> tuple[Array, DType]:
        """As an array whose shape fits, and the dtype of what is computed from it."""
        given, name = as_value(value), type(self).__name__
        if given.dtype in dtypes.COMPLEX:
            raise DTypeError(f"{name} takes real values, not {given.dtype}")
        split = given.ndim - len(self.event_shape)
        if split < 0 or given.shape[split:] != sizes(self.event_shape):
            raise ShapeError(
                f"{name}: a value's shape must end in {self.event_shape}, but it is {given.shape}"
            )
        joint_shape(f"{name}'s batch and the value", self.batch_shape, given.shape[:split])
        array = wrap(shapes.identity(following(given, as_value(self._first))))
        return array, self._dtype_beside(array, given.type.weak)

    def _evaluated(self, method: str, value: Any, constraint: Constraint) -> Array:
        x, dtype = self._value(value)
        working = self._working(dtype)
        x = cast(x, working._first.dtype)
        self._check(f"the value given to {method}", x, constraint)
        return cast(getattr(working, f"_{method}")(x), dtype)

    def log_prob(self, value: Any) -> Array:
        return self._evaluated("log_prob", value, self._SUPPORT)

    def cdf(self, value: Any) -> Array:
        return self._evaluated("cdf", value, constraints.real)

    def icdf(self, value: Any) -> Array:
        return self._evaluated("icdf", value, constraints.unit_interval)

    def entropy(self) -> Array:
        return cast(self._working(self._first.dtype)._entropy(), self._first.dtype)

    def expand(self, batch_shape: Any) -> Self:
        shape = (*as_shape(batch_shape, "batch_shape"), *self._first.shape[len(self.batch_shape) :])
        return self._mapped(lambda x: rb.broadcast_to(x, shape))

    def _cdf(self, value: Array) -> Array:
        self._lacks("cdf")

    def _icdf(self, value: Array) -> Array:
        self._lacks("icdf")

    def _entropy(self) -> Array:
        self._lacks("entropy")
