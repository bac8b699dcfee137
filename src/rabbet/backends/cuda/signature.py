"""A user's CUDA kernel's parameters, from the compiler.

Templates before the source turn each parameter's type into a number, and NVRTC gives the numbers
back in the mangled name of a kernel that has them as its template arguments. So typedefs, macros
and templates mean what the compiler takes them to mean.
"""

import re
from collections.abc import Sequence

from cuda import pathfinder

from rabbet.backends.cuda import compiler
from rabbet.backends.gpu.launch import Parameter
from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.base.errors import DeviceError, DTypeError

_LONG = dtypes.as_dtype("long").name
_SCALARS = {
    "bool": "bool",
    "char": "int8",
    "signed char": "int8",
    "unsigned char": "uint8",
    "short": "int16",
    "unsigned short": "uint16",
    "int": "int32",
    "unsigned": "uint32",
    "long": _LONG,
    "unsigned long": f"u{_LONG}",
    "long long": "int64",
    "unsigned long long": "uint64",
    "__half": "float16",
    "__nv_bfloat16": "bfloat16",
    "float": "float32",
    "double": "float64",
}
_VECTORS = {"char": "int8", "uchar": "uint8", "short": "int16", "ushort": "uint16", "int": "int32"}
_VECTORS |= {"uint": "uint32", "float": "float32", "double": "float64"}
_VECTORS |= {"long": _LONG, "ulong": f"u{_LONG}", "longlong": "int64", "ulonglong": "uint64"}
# (C type, dtype, count). Number 0 is every other type.
_TYPES: list[tuple[str, DType | None, int]] = [("void", None, 1)]
_TYPES += [(name, dtypes.BY_NAME[dtype], 1) for name, dtype in _SCALARS.items()]
_TYPES += [(f"{name}{n}", dtypes.BY_NAME[d], n) for name, d in _VECTORS.items() for n in (2, 3, 4)]
_TYPES += [("__half2", dtypes.float16, 2), ("__nv_bfloat162", dtypes.bfloat16, 2)]
_KINDS = ("value", "output", "input")

_NUMBERED = "\n".join(
    f"template <> struct rb_element<{name}> : rb_int<{number}> {{}};"
    for number, (name, _, _) in enumerate(_TYPES)
)
# Every name has a prefix, since a macro from the options or the source could replace a plain one.
_PROBE = f"""
struct __half; struct __half2; struct __nv_bfloat16; struct __nv_bfloat162;
namespace rb_probe {{
template <int rb_n> struct rb_int {{ static const int rb_value = rb_n; }};
template <class rb_t> struct rb_element : rb_int<0> {{}};
{_NUMBERED}
template <class rb_t> struct rb_element<volatile rb_t> : rb_element<rb_t> {{}};
template <class rb_t> struct rb_code : rb_int<3 * rb_element<rb_t>::rb_value> {{}};
template <class rb_t> struct rb_code<rb_t *> : rb_int<3 * rb_element<rb_t>::rb_value + 1> {{}};
template <class rb_t> struct rb_code<const rb_t *> : rb_int<rb_code<rb_t *>::rb_value + 1> {{}};
template <int... rb_n> struct rb_codes {{}};
template <class... rb_t> __device__ rb_codes<rb_code<rb_t>::rb_value...> rb_of(void (*)(rb_t...));
template <class rb_t> __global__ void rb_report() {{}}
}}
#line 1
"""


def compile_user_kernel(
    source: str, name: str, architecture: int, options: Sequence[str]
) -> tuple[bytes, str, tuple[Parameter, ...]]:
    """The cubin, the kernel's symbol in it, and its parameters."""
    if not re.fullmatch(r"[A-Za-z_][\w:]*(<[\w:<>, *-]*>)?", name):
        raise DeviceError(f"{name!r} is not the name of a CUDA kernel")
    headers = pathfinder.find_nvidia_header_directory("cudart")
    flags = [*options, *([f"--include-path={headers}"] if headers else [])]
    report = f"rb_probe::rb_report<decltype(rb_probe::rb_of(&{name}))>"
    cubin, (symbol, mangled) = compiler.compile_cubin(
        _PROBE + source, architecture, flags, [name, report]
    )
    codes = [int(number) for number in re.findall(r"Li(\d+)E", mangled)]
    parameters = []
    for label, code in zip(_names(source, name, len(codes)), codes):
        (element, dtype, count), kind = _TYPES[code // 3], _KINDS[code % 3]
        if dtype is None and kind == "value":
            raise DTypeError(
                f"{name}: parameter {label!r} has a type that Rabbet cannot pass. A kernel can "
                "take numbers, vectors of numbers and pointers."
            )
        declared = {"value": "{}", "output": "{}*", "input": "const {}*"}[kind].format(element)
        parameters.append(Parameter(label, declared, kind, dtype, count))
    return cubin, symbol, tuple(parameters)


def _names(source: str, kernel: str, count: int) -> list[str]:
    """The parameters' names, which no symbol keeps. Where macros hide them, their positions."""
    text = re.sub(r"//[^\n]*|/\*.*?\*/", " ", source, flags=re.DOTALL)
    bare = kernel.partition("<")[0].rpartition("::")[2]
    for match in re.finditer(rf"\b{bare}\s*\(([^()]*)\)\s*\{{", text):
        parts = re.sub(r"<[^<>]*>|\[[^\]]*\]|=[^,]*", " ", match[1]).split(",")
        names = [word for part in parts for word in re.findall(r"(\w+)\s*$", part)]
        if len(names) == len(parts) == count:
            return names
    return [f"number {position + 1}" for position in range(count)]
