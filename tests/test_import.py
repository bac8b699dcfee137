from support.children import in_child


def test_importing_rabbet_leaves_slow_modules_until_they_are_needed():
    def loaded():
        import sys

        return list(sys.modules)

    slow = {"llvmlite", "numpy.random", "safetensors", "click", "tqdm", "platformdirs", "tomllib"}
    slow |= {"rabbet.nn", "rabbet.passes", "rabbet.kernels", "rabbet.backends.cpu", "pyopencl"}
    slow |= {"scipy", "threadpoolctl"}
    assert not slow.intersection(in_child(loaded))
