"""Layers that take two vectors."""

from typing import Any

from rabbet.arrays import Array
from rabbet.base.arguments import as_int
from rabbet.nn import functional as F
from rabbet.nn import init
from rabbet.nn.layers.configured import Configured
from rabbet.nn.parameter import Parameter
from rabbet.nn.spellings import also_dim


class CosineSimilarity(Configured):
    """`cosine_similarity` as a layer."""

    @also_dim
    def __init__(self, axis: int = 1, eps: float = 1e-8) -> None:
        super().__init__()
        self.axis = axis
        self.eps = eps

    def forward(self, x1: Any, x2: Any) -> Array:
        return F.cosine_similarity(x1, x2, axis=self.axis, eps=self.eps)


class PairwiseDistance(Configured):
    """`pairwise_distance` as a layer."""

    @also_dim
    def __init__(self, p: float = 2.0, eps: float = 1e-6, keepdims: bool = False) -> None:
        super().__init__()
        self.p = p
        self.eps = eps
        self.keepdims = keepdims

    def forward(self, x1: Any, x2: Any) -> Array:
        return F.pairwise_distance(x1, x2, p=self.p, eps=self.eps, keepdims=self.keepdims)


class Bilinear(Configured):
    """`bilinear` with learnt weights."""

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.in1_features = as_int(in1_features, "in1_features", 0)
        self.in2_features = as_int(in2_features, "in2_features", 0)
        self.out_features = as_int(out_features, "out_features", 0)
        shape = (self.out_features, self.in1_features, self.in2_features)
        fill = init.fan_in_uniform(self.in1_features)
        self.weight = Parameter.lazy(shape, dtype, device)
        self.weight.materialize(shape, fill)
        self.bias = Parameter.lazy(shape[:1], dtype, device) if bias else None
        if self.bias is not None:
            self.bias.materialize(shape[:1], fill)

    def reset_parameters(self) -> None:
        """Draw new weights, uniform within ±1 / sqrt(in1_features)."""
        for parameter in self.parameters():
            init.fan_in_uniform(self.in1_features)(parameter)

    def forward(self, input1: Any, input2: Any) -> Array:
        first, weight, bias, second = self._as_computed(input1, self.weight, self.bias, input2)
        return F.bilinear(first, second, weight, bias)
