"""cuDNN's calls on device memory, for compiled programs and for `rabbet.cudnn` alike."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rabbet.backends.cuda.cudnn.descriptors import ConvolutionDescriptor
from rabbet.backends.cuda.cudnn.errors import NotSupportedError
from rabbet.backends.cuda.cudnn.library import call, create
from rabbet.backends.cuda.cudnn.prototypes import Performance, member
from rabbet.backends.cuda.scalars import scaling_factor
from rabbet.base import dtypes, native

WORKSPACE_LIMIT = 256 << 20
_MOST_ALGORITHMS = 32

Operand = tuple[Any, int]  # a tensor's or filter's descriptor, and a device address


def run(runtime: Any, name: str, *arguments: Any) -> None:
    """Call a function that takes a handle first. The handle queues on the runtime's stream."""
    with runtime.active():
        if "cudnn" not in runtime.libraries:
            handle = create("Create")
            call("SetStream", handle, int(runtime.stream))
            runtime.libraries["cudnn"] = handle
        call(name, runtime.libraries["cudnn"], *arguments)


def run_scaled(
    runtime: Any,
    name: str,
    inputs: Sequence[Operand],
    output: Operand,
    alpha: Any = 1,
    beta: Any = 0,
    before: Sequence[Any] = (),
    between: Sequence[Any] = (),
) -> None:
    """output = alpha * name(inputs) + beta * output."""
    dtype = output[0].dtype
    factors = scaling_factor(alpha, dtype, "alpha"), scaling_factor(beta, dtype, "beta")
    # cuDNN would add zero times the result, which is NaN where the result is not finite.
    if factors[0] == 0 and factors[1] == 1:
        return
    flat = [part for operand in inputs for part in operand]
    run(runtime, name, *before, factors[0], *flat, *between, factors[1], *output)


class Algorithm(NamedTuple):
    number: int
    math: int
    workspace: int


class Convolution:
    """One of the three passes over tensors of known descriptors, with its algorithm chosen.

    It is the first in cuDNN's ranking that is repeatable and fits the workspace limit.
    """

    def __init__(
        self,
        runtime: Any,
        name: str,
        settings: ConvolutionDescriptor,
        descriptors: Sequence[Any],
        workspace_limit: int = WORKSPACE_LIMIT,
    ) -> None:
        self.runtime, self.name, self.settings = runtime, name, settings
        self.descriptors = descriptors
        self.algorithm = self._choose(workspace_limit)

    def _choose(self, limit: int) -> Algorithm:
        problem = (*self.descriptors[:2], self.settings, self.descriptors[2])
        ranking, count = np.zeros(_MOST_ALGORITHMS, Performance), np.zeros((), native.INT)
        query = f"GetConvolution{self.name}"
        run(self.runtime, f"{query}Algorithm_v7", *problem, len(ranking), count, ranking)
        for entry in ranking[: int(count)]:
            if entry["status"] or entry["determinism"] != member("Determinism", "DETERMINISTIC"):
                continue
            # For float32 every other kind of math allows TF32, which has ten bits of precision.
            narrow = self.settings.dtype in dtypes.HALF
            math = int(entry["mathType"]) if narrow else member("MathType", "FMA_MATH")
            call("SetConvolutionMathType", self.settings, math)
            size = np.zeros((), native.SIZE)
            try:
                run(self.runtime, f"{query}WorkspaceSize", *problem, entry["algo"], size)
            except NotSupportedError:
                continue
            if size <= limit:
                return Algorithm(int(entry["algo"]), math, int(size))
        raise NotSupportedError(
            f"cuDNN has no repeatable algorithm for Convolution{self.name} of {self.descriptors} "
            f"with {self.settings} in a workspace of {limit:,} bytes",
            member("Status", "NOT_SUPPORTED"),
        )

    def __call__(
        self, addresses: Sequence[int], workspace: int, alpha: Any = 1, beta: Any = 0
    ) -> None:
        *inputs, output = zip(self.descriptors, addresses, strict=True)
        number, math, size = self.algorithm
        with self.runtime.active():
            call("SetConvolutionMathType", self.settings, math)
            between = (self.settings, number, workspace, size)
            name = f"Convolution{self.name}"
            run_scaled(self.runtime, name, inputs, output, alpha, beta, between=between)
