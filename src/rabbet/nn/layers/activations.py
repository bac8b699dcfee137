"""Activations as layers. `inplace` is accepted for PyTorch's sake and changes nothing."""

from typing import Any

from rabbet.arrays import Array
from rabbet.base.arguments import as_int
from rabbet.nn import functional as F
from rabbet.nn.layers.configured import Configured
from rabbet.nn.parameter import Parameter
from rabbet.nn.spellings import also_dim


class _TakesInplace(Configured):
    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace


class _TakesAxis(Configured):
    @also_dim
    def __init__(self, axis: int = -1) -> None:
        super().__init__()
        self.axis = axis


class _TakesLambd(Configured):
    def __init__(self, lambd: float = 0.5) -> None:
        super().__init__()
        self.lambd = lambd


class ReLU(_TakesInplace):
    """max(x, 0)."""

    def forward(self, input: Any) -> Array:
        return F.relu(input)


class ReLU6(_TakesInplace):
    """x, held between 0 and 6."""

    def forward(self, input: Any) -> Array:
        return F.relu6(input)


class LeakyReLU(Configured):
    """x above zero, and `negative_slope` times x elsewhere."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__()
        self.negative_slope = negative_slope
        self.inplace = inplace

    def forward(self, input: Any) -> Array:
        return F.leaky_relu(input, self.negative_slope)


class ELU(Configured):
    """x above zero, and alpha (exp(x) - 1) elsewhere."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__()
        self.alpha = alpha
        self.inplace = inplace

    def forward(self, input: Any) -> Array:
        return F.elu(input, self.alpha)


class CELU(Configured):
    """x above zero, and alpha (exp(x / alpha) - 1) elsewhere."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__()
        self.alpha = alpha
        self.inplace = inplace

    def forward(self, input: Any) -> Array:
        return F.celu(input, self.alpha)


class SELU(_TakesInplace):
    """ELU with the constants that keep a mean of 0 and a variance of 1."""

    def forward(self, input: Any) -> Array:
        return F.selu(input)


class GELU(Configured):
    """x times the standard normal distribution function of x, or its "tanh" approximation."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self.approximate = approximate

    def forward(self, input: Any) -> Array:
        return F.gelu(input, self.approximate)


class SiLU(_TakesInplace):
    """x sigmoid(x), also called swish."""

    def forward(self, input: Any) -> Array:
        return F.silu(input)


class Mish(_TakesInplace):
    """x tanh(softplus(x))."""

    def forward(self, input: Any) -> Array:
        return F.mish(input)


class Sigmoid(Configured):
    """1 / (1 + exp(-x))."""

    def forward(self, input: Any) -> Array:
        return F.sigmoid(input)


class LogSigmoid(Configured):
    """The logarithm of the sigmoid."""

    def forward(self, input: Any) -> Array:
        return F.logsigmoid(input)


class Tanh(Configured):
    """The hyperbolic tangent."""

    def forward(self, input: Any) -> Array:
        return F.tanh(input)


class Hardtanh(Configured):
    """x, held between `min_val` and `max_val`."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        super().__init__()
        self.min_val = min_val
        self.max_val = max_val
        self.inplace = inplace

    def forward(self, input: Any) -> Array:
        return F.hardtanh(input, self.min_val, self.max_val)


class Hardsigmoid(_TakesInplace):
    """relu6(x + 3) / 6."""

    def forward(self, input: Any) -> Array:
        return F.hardsigmoid(input)


class Hardswish(_TakesInplace):
    """x relu6(x + 3) / 6."""

    def forward(self, input: Any) -> Array:
        return F.hardswish(input)


class Softplus(Configured):
    """log(1 + exp(beta x)) / beta."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__()
        self.beta = beta
        self.threshold = threshold

    def forward(self, input: Any) -> Array:
        return F.softplus(input, self.beta, self.threshold)


class Softsign(Configured):
    """x / (1 + |x|)."""

    def forward(self, input: Any) -> Array:
        return F.softsign(input)


class Tanhshrink(Configured):
    """x - tanh(x)."""

    def forward(self, input: Any) -> Array:
        return F.tanhshrink(input)


class Hardshrink(_TakesLambd):
    """Zero where |x| is at most `lambd`, and x elsewhere."""

    def forward(self, input: Any) -> Array:
        return F.hardshrink(input, self.lambd)


class Softshrink(_TakesLambd):
    """x, moved towards zero by `lambd` and no further than zero."""

    def forward(self, input: Any) -> Array:
        return F.softshrink(input, self.lambd)


class Threshold(Configured):
    """x above `threshold`, and `value` elsewhere."""

    def __init__(self, threshold: float, value: float, inplace: bool = False) -> None:
        super().__init__()
        self.threshold = threshold
        self.value = value
        self.inplace = inplace

    def forward(self, input: Any) -> Array:
        return F.threshold(input, self.threshold, self.value)


class Softmin(_TakesAxis):
    """The softmax of -x along `axis`."""

    def forward(self, input: Any) -> Array:
        return F.softmin(input, self.axis)


class Softmax(_TakesAxis):
    """exp(x), scaled to sum to 1 along `axis`."""

    def forward(self, input: Any) -> Array:
        return F.softmax(input, self.axis)


class LogSoftmax(_TakesAxis):
    """The logarithm of the softmax along `axis`."""

    def forward(self, input: Any) -> Array:
        return F.log_softmax(input, self.axis)


class GLU(_TakesAxis):
    """The first half along `axis`, times the sigmoid of the second."""

    def forward(self, input: Any) -> Array:
        return F.glu(input, self.axis)


class PReLU(Configured):
    """LeakyReLU with a learnt slope: one in all, or one for each channel along axis 1."""

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.num_parameters = count = as_int(num_parameters, "num_parameters", 1)
        self.weight = Parameter.lazy((count,), dtype, device)
        self.weight.materialize((count,), lambda weight: weight.fill(init))

    def extra_repr(self) -> str:
        return f"num_parameters={self.num_parameters}"

    def forward(self, input: Any) -> Array:
        return F.prelu(*self._as_computed(input, self.weight))


class RReLU(Configured):
    """LeakyReLU with slopes drawn from `lower` to `upper`, or outside training their mean."""

    def __init__(self, lower: float = 1 / 8, upper: float = 1 / 3, inplace: bool = False) -> None:
        super().__init__()
        self.lower, self.upper, self.inplace = lower, upper, inplace

    def forward(self, input: Any) -> Array:
        return F.rrelu(input, self.lower, self.upper, self.training)
