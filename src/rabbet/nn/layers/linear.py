"""Dense layers."""

from typing import Any

from rabbet.arrays import Array, asarray
from rabbet.base.arguments import as_int
from rabbet.base.errors import ShapeError
from rabbet.nn import derived, init
from rabbet.nn import functional as F
from rabbet.nn.layers.embedding import Embedding  # noqa: F401  (older pickles look for it here)
from rabbet.nn.lazy import plan_of, size_of
from rabbet.nn.module import Module
from rabbet.nn.parameter import Parameter


class Linear(Module):
    """input @ weight.T + bias. With `in_features=None` the size comes from the first input."""

    def __init__(
        self,
        in_features: int | None,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        inputs = None if in_features is None else as_int(in_features, "in_features", 0)
        self.out_features = as_int(out_features, "out_features", 0)
        self.weight = Parameter.lazy((self.out_features, inputs), dtype, device)
        self.bias = Parameter.lazy((self.out_features,), dtype, device) if bias else None
        if inputs is not None:
            self._materialize(inputs)

    @property
    def in_features(self) -> int | None:
        """None until the first input or `load_state_dict` gives it."""
        return size_of(derived.outline(self, "weight"), 1)

    def _materialize(self, inputs: Any) -> None:
        fill = init.fan_in_uniform(as_int(inputs, "in_features"))
        self.weight.materialize((self.out_features, inputs), fill)
        if self.bias is not None:
            self.bias.materialize((self.out_features,), fill)

    def reset_parameters(self) -> None:
        """Draw new weights, uniform within ±1 / sqrt(in_features)."""
        if self.in_features is not None:
            for parameter in self.parameters():
                init.fan_in_uniform(self.in_features)(parameter)

    def forward(self, input: Any) -> Array:
        weight, bias = self.weight, self.bias
        if plan_of(weight) or plan_of(bias):
            shape = asarray(input).shape
            if not shape:
                raise ShapeError("Linear: the input must have shape (..., features), not ()")
            self._materialize(self.in_features or shape[-1])
        return F.linear(*self._as_computed(input, weight, bias))

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"
