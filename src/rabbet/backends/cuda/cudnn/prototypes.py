"""What Rabbet declares of cuDNN. A test holds each line against the headers in cuDNN's wheel.

A parameter is "type name", with C's type less `const` and the cudnn prefix and _t suffix.
"""

import ctypes

# An enumeration's prefix, and its members' values by the rest of their names.
ENUMS: dict[str, tuple[str, dict[str, int]]] = {
    "DataType": (
        "CUDNN_DATA_",
        {"FLOAT": 0, "DOUBLE": 1, "HALF": 2, "INT8": 3, "INT32": 4, "UINT8": 6, "BFLOAT16": 9},
    ),
    "TensorFormat": ("CUDNN_TENSOR_", {"NCHW": 0, "NHWC": 1}),
    "MathType": ("CUDNN_", {"DEFAULT_MATH": 0, "TENSOR_OP_MATH": 1, "FMA_MATH": 3}),
    "NanPropagation": ("CUDNN_", {"PROPAGATE_NAN": 1}),
    "Determinism": ("CUDNN_", {"DETERMINISTIC": 1}),
    "ConvolutionMode": ("CUDNN_", {"CONVOLUTION": 0, "CROSS_CORRELATION": 1}),
    "ActivationMode": (
        "CUDNN_ACTIVATION_",
        {"SIGMOID": 0, "RELU": 1, "TANH": 2, "CLIPPED_RELU": 3, "ELU": 4},
    ),
    "PoolingMode": (
        "CUDNN_POOLING_",
        {
            "AVERAGE_COUNT_INCLUDE_PADDING": 1,
            "AVERAGE_COUNT_EXCLUDE_PADDING": 2,
            "MAX_DETERMINISTIC": 3,
        },
    ),
    "SoftmaxAlgorithm": ("CUDNN_SOFTMAX_", {"FAST": 0, "ACCURATE": 1, "LOG": 2}),
    "SoftmaxMode": ("CUDNN_SOFTMAX_MODE_", {"INSTANCE": 0, "CHANNEL": 1}),
    "Status": (
        "CUDNN_STATUS_",
        {
            "SUCCESS": 0,
            "NOT_INITIALIZED": 1001,
            "BAD_PARAM": 2000,
            "NOT_SUPPORTED": 3000,
            "INTERNAL_ERROR": 4000,
            "INTERNAL_ERROR_HOST_ALLOCATION_FAILED": 4003,
            "INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED": 4004,
            "EXECUTION_FAILED": 5000,
        },
    ),
}


def member(enum: str, name: str) -> int:
    return ENUMS[enum][1][name]


class Performance(ctypes.Structure):
    """Each of the three cudnnConvolution...AlgoPerf_t."""

    _fields_ = (
        ("algo", ctypes.c_int),
        ("status", ctypes.c_int),
        ("time", ctypes.c_float),
        ("memory", ctypes.c_size_t),
        ("determinism", ctypes.c_int),
        ("mathType", ctypes.c_int),
        ("reserved", ctypes.c_int * 3),
    )


def _tensors(*names: str) -> str:
    """Descriptors and their data. A filter's name ends in w."""
    kinds = ["FilterDescriptor" if name.endswith("w") else "TensorDescriptor" for name in names]
    return ", ".join(f"{kind} {name}Desc, void* {name}" for kind, name in zip(kinds, names))


def _scaled(before: str, inputs: tuple[str, ...], output: str, between: str = "") -> str:
    """The usual form: output = alpha * f(inputs) + beta * output."""
    first, second = _tensors(*inputs), _tensors(output)
    return f"Handle handle, {before}void* alpha, {first}, {between}void* beta, {second}"


_POOL, _ACTIVATION = "PoolingDescriptor pooling, ", "ActivationDescriptor activation, "
_SOFTMAX = "SoftmaxAlgorithm algorithm, SoftmaxMode mode, "

# The functions that return a status, by their names less the cudnn prefix.
FUNCTIONS: dict[str, str] = {
    "Create": "Handle* handle",
    "SetStream": "Handle handle, cudaStream stream",
    "SetTensorNdDescriptor": (
        "TensorDescriptor tensor, DataType dtype, int rank, int* shape, int* strides"
    ),
    "GetTensorNdDescriptor": (
        "TensorDescriptor tensor, int room, DataType* dtype, int* rank, int* shape, int* strides"
    ),
    "GetTensorSizeInBytes": "TensorDescriptor tensor, size_t* size",
    "SetFilterNdDescriptor": (
        "FilterDescriptor filter, DataType dtype, TensorFormat layout, int rank, int* shape"
    ),
    "SetConvolutionNdDescriptor": (
        "ConvolutionDescriptor convolution, int rank, int* padding, int* stride, int* dilation, "
        "ConvolutionMode mode, DataType dtype"
    ),
    "SetConvolutionGroupCount": "ConvolutionDescriptor convolution, int groups",
    "SetConvolutionMathType": "ConvolutionDescriptor convolution, MathType math",
    "GetConvolutionNdForwardOutputDim": (
        "ConvolutionDescriptor convolution, TensorDescriptor x, FilterDescriptor w, int rank, "
        "int* shape"
    ),
    "SetPoolingNdDescriptor": (
        "PoolingDescriptor pooling, PoolingMode mode, NanPropagation nan, int rank, int* window, "
        "int* padding, int* stride"
    ),
    "GetPoolingNdForwardOutputDim": _POOL + "TensorDescriptor x, int rank, int* shape",
    "SetActivationDescriptor": _ACTIVATION + "ActivationMode mode, NanPropagation nan, double coef",
    "SetTensor": f"Handle handle, {_tensors('y')}, void* value",
    "ScaleTensor": f"Handle handle, {_tensors('y')}, void* alpha",
    "AddTensor": _scaled("", ("x",), "y"),
    "TransformTensor": _scaled("", ("x",), "y"),
    "ConvolutionBackwardBias": _scaled("", ("dy",), "db"),
    "PoolingForward": _scaled(_POOL, ("x",), "y"),
    "PoolingBackward": _scaled(_POOL, ("y", "dy", "x"), "dx"),
    "ActivationForward": _scaled(_ACTIVATION, ("x",), "y"),
    "ActivationBackward": _scaled(_ACTIVATION, ("y", "dy", "x"), "dx"),
    "SoftmaxForward": _scaled(_SOFTMAX, ("x",), "y"),
    "SoftmaxBackward": _scaled(_SOFTMAX, ("y", "dy"), "dx"),
}
for _kind in ("Tensor", "Filter", "Convolution", "Pooling", "Activation"):
    FUNCTIONS[f"Create{_kind}Descriptor"] = f"{_kind}Descriptor* descriptor"
    FUNCTIONS[f"Destroy{_kind}Descriptor"] = f"{_kind}Descriptor descriptor"

# Each pass of a convolution: its algorithms' type, and its two inputs and its output.
PASSES = {
    "Forward": ("ConvolutionFwdAlgo", ("x", "w", "y")),
    "BackwardData": ("ConvolutionBwdDataAlgo", ("w", "dy", "dx")),
    "BackwardFilter": ("ConvolutionBwdFilterAlgo", ("x", "dy", "dw")),
}
for _pass, (_algorithm, _names) in PASSES.items():
    _first, _second, _result = (_tensors(name).partition(",")[0] for name in _names)
    _problem = f"Handle handle, {_first}, {_second}, ConvolutionDescriptor convolution, {_result}"
    FUNCTIONS[f"GetConvolution{_pass}Algorithm_v7"] = (
        f"{_problem}, int room, int* count, {_algorithm}Perf* ranking"
    )
    FUNCTIONS[f"GetConvolution{_pass}WorkspaceSize"] = (
        f"{_problem}, {_algorithm} algorithm, size_t* size"
    )
    FUNCTIONS[f"Convolution{_pass}"] = _scaled(
        "",
        _names[:2],
        _names[2],
        f"ConvolutionDescriptor convolution, {_algorithm} algorithm, void* workspace, "
        "size_t workspace_size, ",
    )

# The others: what each returns, and its parameters.
PLAIN_FUNCTIONS = {
    "GetVersion": ("size_t", ""),
    "GetErrorString": ("char*", "Status status"),
    "GetLastErrorString": ("void", "char* message, size_t room"),
}
