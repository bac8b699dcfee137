"""cuDNN 9 on Rabbet arrays, with every argument converted to the C type that cuDNN reads.

An operation's last array is its output, which is written in place as
`alpha * result + beta * output`. `alpha=0, beta=1` leaves it unchanged, and `beta=0` ignores what
it held. Descriptors and `version` need the extra `cuda` and no GPU.
"""

from rabbet.backends.cuda.cudnn.descriptors import (
    ActivationDescriptor,
    ConvolutionDescriptor,
    FilterDescriptor,
    PoolingDescriptor,
    TensorDescriptor,
)
from rabbet.backends.cuda.cudnn.errors import (
    AllocFailedError,
    BadParamError,
    CudnnError,
    ExecutionFailedError,
    InternalError,
    NotInitializedError,
    NotSupportedError,
)
from rabbet.backends.cuda.cudnn.functions import (
    activation_backward,
    activation_forward,
    add_tensor,
    convolution_backward_bias,
    convolution_backward_data,
    convolution_backward_filter,
    convolution_forward,
    pooling_backward,
    pooling_forward,
    scale_tensor,
    set_tensor,
    softmax_backward,
    softmax_forward,
    transform_tensor,
)
from rabbet.backends.cuda.cudnn.library import version

__all__ = [
    "ActivationDescriptor",
    "AllocFailedError",
    "BadParamError",
    "ConvolutionDescriptor",
    "CudnnError",
    "ExecutionFailedError",
    "FilterDescriptor",
    "InternalError",
    "NotInitializedError",
    "NotSupportedError",
    "PoolingDescriptor",
    "TensorDescriptor",
    "activation_backward",
    "activation_forward",
    "add_tensor",
    "convolution_backward_bias",
    "convolution_backward_data",
    "convolution_backward_filter",
    "convolution_forward",
    "pooling_backward",
    "pooling_forward",
    "scale_tensor",
    "set_tensor",
    "softmax_backward",
    "softmax_forward",
    "transform_tensor",
    "version",
]
