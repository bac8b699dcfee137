"""A user's OpenCL kernel's parameters, from the compiler."""

import re
from collections.abc import Callable
from typing import Any

import pyopencl

from rabbet.backends.gpu.launch import Parameter
from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.base.errors import DTypeError

cl: Any = pyopencl
# Runs C statements after the user's source, and gives the int that they leave in *answer.
Ask = Callable[[str], int]

_SCALARS = {"half": dtypes.float16, "float": dtypes.float32, "double": dtypes.float64}
for _name, _bits in (("char", 8), ("short", 16), ("int", 32), ("long", 64)):
    _SCALARS[_name] = dtypes.BY_NAME[f"int{_bits}"]
    _SCALARS[f"u{_name}"] = dtypes.BY_NAME[f"uint{_bits}"]
_TYPES = {
    f"{name}{count}": (dtype, int(count or 1))
    for name, dtype in _SCALARS.items()
    for count in ("", "2", "3", "4", "8", "16")
}


def read_parameters(kernel: Any, ask: Ask) -> tuple[Parameter, ...]:
    info, spaces = cl.kernel_arg_info, cl.kernel_arg_address_qualifier
    parameters = []
    for position in range(kernel.num_args):
        name, declared, space, qualifiers = (
            kernel.get_arg_info(position, key)
            for key in (info.NAME, info.TYPE_NAME, info.ADDRESS_QUALIFIER, info.TYPE_QUALIFIER)
        )
        constant = space == spaces.CONSTANT or qualifiers & cl.kernel_arg_type_qualifier.CONST
        kind = {spaces.PRIVATE: "value", spaces.LOCAL: "local"}.get(space)
        kind = kind or ("input" if constant else "output")
        dtype, count = _resolve(declared.removesuffix("*").strip(), ask)
        if dtype is None and not declared.endswith("*"):
            raise DTypeError(
                f"{kernel.function_name}: parameter {name!r} is a {declared}. A kernel can take "
                "numbers, vectors of numbers and pointers."
            )
        parameters.append(Parameter(name, declared, kind, dtype, count))
    return tuple(parameters)


def _resolve(element: str, ask: Ask) -> tuple[DType | None, int]:
    """The dtype and count of a type's elements. The driver reports a typedef by its own name."""
    element = element.replace("unsigned ", "u")
    if element not in _TYPES and element != "void" and not element.startswith("struct "):
        # Without their extensions, double and half's vectors are not types.
        names = [name for name in _TYPES if not re.match(r"half\d|double", name)]
        names += [name for name in _TYPES if name.startswith("double")]
        tests = [
            f"if (__builtin_types_compatible_p({element}, {name})) *answer = {number};\n"
            for number, name in enumerate(names, 1)
        ]
        tests.insert(names.index("double"), "#ifdef cl_khr_fp64\n")
        element = ["void", *names][ask("".join([*tests, "#endif\n"]))]
    return _TYPES.get(element, (None, 1))
