"""What Rabbet declares of cuDNN, against the headers and the library in cuDNN's wheel."""

import copy
import ctypes
import functools
import gc
import re
import struct
from pathlib import Path

import numpy as np
import pytest

from rabbet import cudnn
from rabbet.backends.cuda.cudnn import descriptors, errors, library, prototypes
from rabbet.backends.cuda.scalars import scaling_factor
from rabbet.base import dtypes

pytest.importorskip("cuda.pathfinder")


@functools.cache
def header():
    folder = Path(library.shared_library()._name).parents[1] / "include"
    text = "".join((folder / f"cudnn_{part}.h").read_text() for part in ("graph", "ops", "cnn"))
    return re.sub(r"/\*.*?\*/|//[^\n]*|CUDNN_DEPRECATED\w*", " ", text, flags=re.DOTALL)


def shortened(declaration):
    """ "const cudnnHandle_t *x" as "Handle*"."""
    words = [word for word in re.findall(r"\w+", declaration) if word != "const"]
    name = words[0] if words[0] == "size_t" else words[0].removeprefix("cudnn").removesuffix("_t")
    return name + "*" * (declaration.count("*") + declaration.count("["))


def enumeration(name):
    body = re.search(rf"typedef enum\s*\{{([^}}]*)\}}\s*cudnn{name}_t\b", header())[1]
    return {key: int(value) for key, value in re.findall(r"(\w+)\s*=\s*(\d+)", body)}


@pytest.mark.parametrize("name", library._prototypes())
def test_each_prototype_is_the_headers(name):
    result, parameters = library._prototypes()[name]
    found = re.search(rf"([\w *]+)CUDNNWINAPI\s+cudnn{name}\(([^)]*)\)", header())
    declared = [shortened(part) for part in found[2].split(",") if part.strip() != "void"]
    assert (result, [kind for kind, _ in parameters]) == (shortened(found[1]), declared)
    for kind, passed in zip(declared, getattr(library.shared_library(), f"cudnn{name}").argtypes):
        opaque = re.search(rf"typedef struct \w+ \*cudnn{kind}_t\b", header())
        if kind.endswith("*") or opaque or kind in ("cudaStream", "size_t"):
            assert passed is ctypes.c_size_t
        elif kind == "double":
            assert passed is ctypes.c_double
        else:
            assert passed is ctypes.c_int and (kind == "int" or enumeration(kind))


@pytest.mark.parametrize("name", prototypes.ENUMS)
def test_each_enumeration_is_the_headers(name):
    prefix, members = prototypes.ENUMS[name]
    assert {prefix + key: n for key, n in members.items()}.items() <= enumeration(name).items()


@pytest.mark.parametrize("algorithm", [kind for kind, _ in prototypes.PASSES.values()])
def test_the_ranking_structure_is_the_headers(algorithm):
    body = re.search(rf"\{{([^}}]*)\}}\s*cudnn{algorithm}Perf_t", header())[1]
    kinds = {"float": ctypes.c_float, "size_t": ctypes.c_size_t}
    fields = [
        (
            name,
            kinds.get(kind, ctypes.c_int) * int(count) if count else kinds.get(kind, ctypes.c_int),
        )
        for kind, name, count in re.findall(r"(\w+)\s+(\w+)(?:\[(\d+)\])?;", body)
    ]
    assert tuple(fields) == prototypes.Performance._fields_


def test_each_status_is_an_exception_of_its_family():
    for name, status in enumeration("Status").items():
        error = errors.error_for(status, name)
        assert isinstance(error, cudnn.CudnnError) and (error.status, str(error)) == (status, name)
        assert isinstance(error, cudnn.BadParamError) == bool(
            re.search("BAD_PARAM(?!$)|S_BAD_PARAM|INVALID_VALUE", name)
        )
        assert isinstance(error, cudnn.NotSupportedError) == ("NOT_SUPPORTED" in name)
        assert isinstance(error, MemoryError) == ("ALLOCATION_FAILED" in name)


@pytest.mark.parametrize(
    ("dtype", "packed"),
    [
        ("float16", struct.pack("f", 0.1)),
        ("bfloat16", struct.pack("f", 0.1)),
        ("float32", struct.pack("f", 0.1)),
        ("int8", struct.pack("f", 0.1)),
        ("int32", struct.pack("f", 0.1)),
        ("float64", struct.pack("d", 0.1)),
        ("complex64", struct.pack("2f", 0.1, 0)),
        ("complex128", struct.pack("2d", 0.1, 0)),
    ],
)
def test_alpha_and_beta_have_the_bytes_that_the_libraries_read(dtype, packed):
    for value in (0.1, np.float64(0.1)):
        assert scaling_factor(value, dtypes.as_dtype(dtype), "alpha").tobytes() == packed


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int8"])
def test_the_real_library_reads_back_a_descriptor_made_from_numpy_integers(dtype):
    tensor = cudnn.TensorDescriptor(np.array([128, 3, 128, 100], np.uint8), dtype, "NHWC")
    kind, rank, shape, strides = (np.zeros(n, np.int32) for n in ((), (), 4, 4))
    library.call("GetTensorNdDescriptor", tensor, 4, kind, rank, shape, strides)
    assert (shape.tolist(), strides.tolist()) == ([128, 3, 128, 100], [38400, 1, 300, 3])
    assert tensor.nbytes == 128 * 3 * 128 * 100 * dtypes.as_dtype(dtype).itemsize


def test_the_real_library_gives_the_shapes_of_results():
    x, w = cudnn.TensorDescriptor((128, 6, 128, 64)), cudnn.FilterDescriptor((32, 3, 3, 3))
    convolution = cudnn.ConvolutionDescriptor(np.int64(2), (1, 2), np.int64(2), groups=2)
    assert convolution.output_shape(x, w) == (128, 32, 128, 32)
    assert cudnn.PoolingDescriptor("max", 3, 1, 2).output_shape(x) == (128, 6, 64, 32)
    assert cudnn.version()[0] == 9


def test_the_real_librarys_refusal_is_an_exception():
    x, w = cudnn.TensorDescriptor((1, 3, 2, 2)), cudnn.FilterDescriptor((4, 3, 5, 5))
    with pytest.raises(cudnn.BadParamError, match="CUDNN_STATUS_BAD_PARAM"):
        cudnn.ConvolutionDescriptor().output_shape(x, w)


def test_sizes_are_checked_before_they_reach_the_library():
    with pytest.raises(OverflowError, match=r"shape\[0\]"):
        cudnn.TensorDescriptor((2**32 + 1, 1, 1, 1))
    with pytest.raises(TypeError, match="shape"):
        cudnn.TensorDescriptor((1.0, 1, 1, 1))
    with pytest.raises(TypeError, match="complex64"):
        cudnn.TensorDescriptor((1, 1, 1, 1), "complex64")
    with pytest.raises(ValueError, match="'relu'"):
        cudnn.ActivationDescriptor("rule")


def test_a_descriptor_frees_itself_once(monkeypatch):
    names = []
    monkeypatch.setattr(descriptors, "call", lambda *a: names.append(a[0]) or library.call(*a))
    cudnn.ActivationDescriptor("relu")
    with cudnn.FilterDescriptor((1, 1, 1, 1)) as closed, pytest.raises(TypeError):
        copy.copy(closed)
    with pytest.raises(ValueError, match="closed"):
        library.call("DestroyFilterDescriptor", closed)
    del closed
    gc.collect()
    freed = [name for name in names if name.startswith("Destroy")]
    assert freed == ["DestroyActivationDescriptor", "DestroyFilterDescriptor"]
