"""Stand-ins for the parts of cuBLAS and cuDNN that need a GPU, on a stand-in driver's memory.

They read their raw arguments as NVIDIA's manuals say the libraries do. cuDNN's descriptors are the
real library's, and are read back from it.
"""

import ctypes
from ctypes import byref, c_int, c_void_p

import ml_dtypes
import numpy as np
import pytest
from nvmath.bindings import cublas

from rabbet.backends.cuda.cudnn import library
from rabbet.backends.cuda.cudnn.prototypes import FUNCTIONS, Performance

BFLOAT16 = ml_dtypes.bfloat16
CUDA_TYPES = {0: "f4", 1: "f8", 2: "f2", 4: "c8", 5: "c16", 14: BFLOAT16}
CUDNN_TYPES = {0: "f4", 1: "f8", 2: "f2", 3: "i1", 4: "i4", 6: "u1", 9: BFLOAT16}
HANDLE = 77


def scalar_at(address, dtype):
    return np.frombuffer(ctypes.string_at(address, np.dtype(dtype).itemsize), dtype)[0]


def blend(output, result, alpha, beta):
    """With beta zero, neither library reads its output."""
    output[...] = alpha * result + (beta * output.astype(result.dtype) if beta else 0)


class Cublas:
    def __init__(self, driver, patch):
        self.driver, self.calls, self.products = driver, [], []
        self._real = cublas.gemm_strided_batched_ex
        patch.setattr(cublas, "create", lambda: HANDLE)
        patch.setattr(cublas, "gemm_strided_batched_ex", self.gemm)
        for name in ("set_stream", "set_workspace", "set_math_mode"):
            patch.setattr(cublas, name, lambda *_, name=name: self.calls.append(name))

    def gemm(self, handle, turn_a, turn_b, m, n, k, alpha, *rest):
        a, b, beta, c, (count, compute, _) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
        assert handle == HANDLE and self.driver.contexts and min(m, n, k, count) > 0
        if not self.products:
            # The binding converts its arguments before it looks for the driver, or at the handle.
            with pytest.raises(Exception, match=r"driver is not found|NOT_INITIALIZED"):
                self._real(0, turn_a, turn_b, m, n, k, alpha, *rest)
        wide = {cublas.ComputeType.COMPUTE_32F: "f4", cublas.ComputeType.COMPUTE_64F: "f8"}[compute]
        wide = np.result_type(wide, "c8") if c[1] in (4, 5) else wide
        alpha, beta = scalar_at(alpha, wide), scalar_at(beta, wide)
        self.products.append((m, n, k, count, alpha, beta))

        def matrices(operand, rows, columns, turned):
            """Columns are dense, and `leading` apart."""
            address, kind, leading, stride = operand
            shape = (columns, rows) if turned else (rows, columns)
            assert leading >= shape[0]
            stack = self.driver.view(
                address, (count, *shape), CUDA_TYPES[kind], (stride, 1, leading)
            )
            return stack.swapaxes(1, 2) if turned else stack

        def work():
            left, right = matrices(a, m, k, turn_a), matrices(b, k, n, turn_b)
            blend(matrices(c, m, n, 0), left.astype(wide) @ right.astype(wide), alpha, beta)

        self.driver.enqueue(work)


class Cudnn:
    def __init__(self, driver, patch):
        self.driver, self.real, self.calls = driver, library.shared_library(), []
        # Each algorithm in the order of the ranking: (number, status, deterministic, workspace).
        self.ranking = [(1, 0, 1, 4096), (0, 0, 1, 0)]
        self.status = 0
        patch.setattr(library, "shared_library", lambda: self)

    def __getattr__(self, name):
        short = name.removeprefix("cudnn")
        if not FUNCTIONS.get(short, "").startswith("Handle"):
            return getattr(self.real, name)

        def call(*values):
            assert self.driver.contexts
            labels = [parameter.split()[1] for parameter in FUNCTIONS[short].split(", ")]
            return self.status or self.run(short, dict(zip(labels, values, strict=True))) or 0

        return call

    def query(self, kind, handle, *shapes):
        """The ints that a real cudnnGet...Descriptor gives: 1 is one of them, 8 an array."""
        places = [(c_int * n)() for n in shapes]
        room = [c_int(3 if kind.startswith(("Conv", "Pool")) else 8)] * ("Nd" in kind)
        function = self.real[f"cudnnGet{kind}"]  # without Rabbet's own prototype
        assert function(c_void_p(handle), *room, *map(byref, places)) == 0
        return [place[0] if len(place) == 1 else list(place) for place in places]

    def tensor(self, given, label):
        """A function that gives the memory of a tensor or filter, whose descriptor may go first."""
        if label.endswith("w"):
            kind, layout, rank, shape = self.query(
                "FilterNdDescriptor", given[f"{label}Desc"], 1, 1, 1, 8
            )
            order = [0, *range(2, rank), 1] if layout else list(range(rank))
            dense = np.empty([shape[axis] for axis in order], "i1")
            strides = list(dense.transpose(np.argsort(order)).strides)
        else:
            kind, rank, shape, strides = self.query(
                "TensorNdDescriptor", given[f"{label}Desc"], 1, 1, 8, 8
            )
        return lambda: self.driver.view(
            given[label], shape[:rank], CUDNN_TYPES[kind], strides[:rank]
        )

    def run(self, name, given):
        if name == "Create":
            c_void_p.from_address(given["handle"]).value = HANDLE
            return 0
        assert given["handle"] == HANDLE
        if name.endswith("_v7"):
            c_int.from_address(given["count"]).value = len(self.ranking)
            entries = (Performance * given["room"]).from_address(given["ranking"])
            for entry, (number, status, repeatable, _) in zip(entries, self.ranking):
                entry.algo, entry.status, entry.determinism = number, status, repeatable
        elif name.endswith("WorkspaceSize"):
            ctypes.c_size_t.from_address(given["size"]).value = self.workspace(given["algorithm"])
        elif name != "SetStream":
            self.compute(name, given)

    def workspace(self, algorithm):
        return next(size for number, _, _, size in self.ranking if number == algorithm)

    def compute(self, name, given):
        labels = [label.removesuffix("Desc") for label in given if label.endswith("Desc")]
        *inputs, output = [self.tensor(given, label) for label in labels]
        dtype = output().dtype
        kinds = dict.fromkeys(("alpha", "beta"), "f8" if dtype == "f8" else "f4") | {"value": dtype}
        scalars = {key: scalar_at(given[key], kind) for key, kind in kinds.items() if key in given}
        self.calls.append((name, given | scalars))
        if size := given.get("workspace_size"):
            assert size >= self.workspace(given["algorithm"])
            self.driver.view(given["workspace"], size, np.uint8)
        function = self.function(name, given, output().shape)

        def work():
            if name == "SetTensor":
                output()[...] = scalars["value"]
                return
            result = function(*[x().astype(np.float64) for x in inputs or [output]])
            blend(output(), np.asarray(result), scalars["alpha"], scalars.get("beta", 0))

        self.driver.enqueue(work)

    def function(self, name, given, shape):
        if name.endswith("Tensor"):
            return lambda x: x
        if name == "ConvolutionBackwardBias":
            return lambda dy: dy.sum((0, *range(2, dy.ndim)), keepdims=True)
        import torch
        import torch.nn.functional as F

        def gradient(forward, x, dy):
            return torch.func.vjp(forward, x)[1](dy)[0]

        if name.startswith("Convolution"):
            handle = given["convolution"]
            rank, *sizes, mode, _ = self.query("ConvolutionNdDescriptor", handle, 1, 8, 8, 8, 1, 1)
            (groups,) = self.query("ConvolutionGroupCount", handle, 1)
            padding, stride, dilation = (numbers[:rank] for numbers in sizes)

            def convolve(x, w):
                w = w if mode else w.flip(list(range(2, w.ndim)))
                return getattr(F, f"conv{rank}d")(x, w, None, stride, padding, dilation, groups)

            blank = torch.zeros(shape, dtype=torch.float64)
            function = {
                "Forward": convolve,
                "BackwardData": lambda w, dy: gradient(lambda x: convolve(x, w), blank, dy),
                "BackwardFilter": lambda x, dy: gradient(lambda w: convolve(x, w), blank, dy),
            }[name.removeprefix("Convolution")]
        elif name == "SoftmaxBackward":
            assert (given["algorithm"], given["mode"]) == (1, 1)

            def function(y, dy):
                return y * (dy - (y * dy).sum(1, keepdim=True))
        else:
            forward = self.forward(name, given, F)
            function = forward if "Forward" in name else lambda y, dy, x: gradient(forward, x, dy)
        return lambda *arrays: function(*map(torch.tensor, arrays)).numpy()

    def forward(self, name, given, F):
        if name.startswith("Softmax"):
            assert given["mode"] == 1
            return lambda x: (F.log_softmax if given["algorithm"] == 2 else F.softmax)(x, 1)
        if name.startswith("Activation"):
            mode, _, _ = self.query("ActivationDescriptor", given["activation"], 1, 1, 2)
            return (F.sigmoid, F.relu, F.tanh)[mode]
        mode, _, rank, *sizes = self.query(
            "PoolingNdDescriptor", given["pooling"], 1, 1, 1, 8, 8, 8
        )
        window, padding, stride = (numbers[:rank] for numbers in sizes)
        if mode in (0, 3):
            return lambda x: F.max_pool2d(x, window, stride, padding)
        return lambda x: F.avg_pool2d(x, window, stride, padding, count_include_pad=mode == 1)
