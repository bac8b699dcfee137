"""`rb.Kernel`: a kernel that the user wrote."""

import re
from collections.abc import Sequence
from typing import Any

from rabbet.arrays.convert import dtype_of
from rabbet.arrays.devices import CPU, as_device
from rabbet.backends.gpu.discovery import runtime_for
from rabbet.backends.gpu.launch import Launch
from rabbet.backends.gpu.operands import buffer_of, check_operand, refuse_transforms, unshare
from rabbet.base.errors import DeviceError, DTypeError


class Kernel:
    """A kernel in CUDA C++ or OpenCL C, whose every argument is checked against its C type.

    `device` is by default "opencl" if the source has an OpenCL kernel, and otherwise "cuda".
    `options` go to the compiler, after those that keep each operation exactly rounded.

        source = "__kernel void scale(__global float *x, float by) { x[get_global_id(0)] *= by; }"
        x = rb.ones(256, rb.float32, device="opencl")
        rb.Kernel(source, "scale", device="opencl")(4, 64, x, 0.5)
    """

    def __init__(
        self, source: str, name: str, device: str | None = None, *, options: Sequence[str] = ()
    ) -> None:
        flags = options.split() if isinstance(options, str) else list(options)
        if not all(isinstance(text, str) for text in (source, name, *flags)):
            raise DTypeError("Kernel: the source, the name and the options must be strings")
        if device is None:
            device = "opencl" if re.search(r"\b__kernel\b|\bkernel\s+void\b", source) else "cuda"
        self.name, self.device = name, as_device(device)
        if self.device == CPU:
            raise DeviceError("a Kernel runs on 'cuda' or 'opencl', not on 'cpu'")
        self._runtime = runtime_for(self.device)
        self._entry = self._runtime.load_user_kernel(source, name, flags)

    def __repr__(self) -> str:
        parameters = ", ".join(f"{p.declared} {p.name}" for p in self._entry.parameters)
        return f"<Kernel {self.name}({parameters}) on {self.device}>"

    def __call__(self, grid: Any, block: Any, *args: Any, shared: Any = 0) -> None:
        """Queue `grid` blocks of `block` threads; each is one to three sizes.

        An array behind a pointer that is not const is written in place, and no other array
        changes. `shared` is CUDA's dynamic shared memory in bytes; in OpenCL, pass a count of
        bytes for each `__local` pointer.
        """
        runtime, entry = self._runtime, self._entry
        refuse_transforms(f"the kernel {self.name}")
        launch = Launch(runtime.limits, entry, grid, block, args, shared)
        arrays = [pair for pair in zip(entry.parameters, args) if pair[0].is_array]
        for parameter, x in arrays:
            check_operand(x, self.device, entry.describe(parameter), parameter.kind == "output")
            if not parameter.takes(dtype_of(x)):
                raise DTypeError(
                    f"{entry.describe(parameter)} needs a {parameter.dtype} array, not a "
                    f"{dtype_of(x)} one. Convert it with rb.astype."
                )
        for parameter, x in arrays:
            if parameter.kind == "output":
                unshare(x)
        runtime.launch(launch, [buffer_of(x, runtime).block for _, x in arrays])
