"""`pytest --without-torch`: every test runs until it first uses PyTorch, and is skipped there.

Test files import PyTorch at the top, though many of their tests never use it. So the tests and the
examples, and no library, are given a placeholder for it while they are collected.
"""

import builtins
from pathlib import Path

import pytest

_OURS = tuple(str(Path(__file__).parents[2] / folder) for folder in ("tests", "examples"))
_real_import = builtins.__import__
_collecting = True


class Needed(pytest.skip.Exception):
    """The test has come to where it needs PyTorch."""


class _Placeholder:
    """Anything of PyTorch's. A file may name it, call it and derive from it; a test may not."""

    def _use(self, *args, **kwargs):
        if not _collecting:
            raise Needed("needs PyTorch")
        return self

    __call__ = __getitem__ = _use

    def __getattr__(self, name):
        if name.startswith("_"):  # what pytest and inspect ask of every global
            raise AttributeError(name)
        return self._use()

    def __mro_entries__(self, bases):
        return (_Base,)


class _Base:
    def __new__(cls, *args, **kwargs):
        return _Placeholder()()


def _import(name, globals=None, locals=None, fromlist=(), level=0):
    ours = str((globals or {}).get("__file__")).startswith(_OURS)
    if not (ours and "torch" in name.split(".")):
        return _real_import(name, globals, locals, fromlist, level)
    if fromlist or name.startswith("torch"):
        return _Placeholder()
    package = _real_import(name.removesuffix(".torch"))  # as in `import safetensors.torch`
    package.torch = _Placeholder()
    return package


def pytest_configure():
    builtins.__import__ = _import


def pytest_collection_finish():
    global _collecting
    _collecting, builtins.__import__ = False, _real_import


def pytest_runtest_setup(item):
    if item.get_closest_marker("torch"):
        raise Needed("needs PyTorch")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
    raise Needed("needs PyTorch")
