"""Dropout as layers. They draw from the stream that `rb.random.seed` sets."""

from typing import Any

from rabbet.arrays import Array
from rabbet.nn import functional as F
from rabbet.nn.functional.operands import check_fraction
from rabbet.nn.module import Module


class _Dropout(Module):
    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        check_fraction(type(self).__name__, "p", p)
        self.p, self.inplace = p, inplace

    def extra_repr(self) -> str:
        return f"p={self.p}"


class Dropout(_Dropout):
    """In training, zero each element with probability `p` and scale the others by 1 / (1 - p)."""

    def forward(self, input: Any) -> Array:
        return F.dropout(input, self.p, self.training)


class Dropout1d(_Dropout):
    """Dropout of whole channels of an (N, C, L) input."""

    def forward(self, input: Any) -> Array:
        return F.dropout1d(input, self.p, self.training)


class Dropout2d(_Dropout):
    """Dropout of whole channels of an (N, C, H, W) input."""

    def forward(self, input: Any) -> Array:
        return F.dropout2d(input, self.p, self.training)


class Dropout3d(_Dropout):
    """Dropout of whole channels of an (N, C, D, H, W) input."""

    def forward(self, input: Any) -> Array:
        return F.dropout3d(input, self.p, self.training)


class AlphaDropout(_Dropout):
    """Dropout for SELU, which keeps a mean of 0 and a variance of 1."""

    def forward(self, input: Any) -> Array:
        return F.alpha_dropout(input, self.p, self.training)


class FeatureAlphaDropout(_Dropout):
    """AlphaDropout of whole channels of an (N, C, ...) input."""

    def forward(self, input: Any) -> Array:
        return F.feature_alpha_dropout(input, self.p, self.training)
