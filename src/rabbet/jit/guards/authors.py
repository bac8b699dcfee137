"""Telling the user's code, which jit reads, from libraries, whose objects it only compares."""

import functools
import os
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from rabbet.jit.guards.recording import RABBET, is_namedtuples

_STANDARD = os.path.dirname(os.__file__) + os.sep
# Packages whose functions and constants stay as they are.
FIXED = frozenset({"rabbet", "numpy", "math", "torch"})


def package_of(thing: Any) -> str:
    """The top-level package that a module, class or function comes from."""
    name = thing.__name__ if type(thing) is ModuleType else getattr(thing, "__module__", None)
    return str(name).partition(".")[0]


class Authors:
    """The user's code is what is not installed, and any module that is written with Rabbet.

    A function that lives in an installed package makes that whole package the user's.
    """

    def __init__(self, function: Any) -> None:
        while type(function) is functools.partial:
            function = function.func
        self._package = package_of(function)
        self._answers: dict[int, tuple[Any, bool]] = {}

    def is_own(self, namespace: Mapping[str, Any]) -> bool:
        """Whether a module, given by its globals, is the user's and no library."""
        file, package = namespace.get("__file__"), str(namespace.get("__name__")).partition(".")[0]
        if type(file) is not str:  # a prompt, `exec`, or a module that is built in
            standard = package in sys.stdlib_module_names or is_namedtuples(namespace)
            return not standard and package not in FIXED
        if file.startswith(RABBET):
            return False
        if "-packages" + os.sep in file:
            return package == self._package and package not in FIXED
        return not file.startswith(_STANDARD)

    def is_users(self, namespace: Mapping[str, Any]) -> bool:
        if (known := self._answers.get(id(namespace))) is None:
            users = self.is_own(namespace) or _uses_rabbet(namespace)
            known = self._answers[id(namespace)] = namespace, users
        return known[1]

    def is_users_class(self, kind: type) -> bool:
        if not kind.__flags__ & _HEAP_TYPE or kind.__flags__ & _IMMUTABLE_TYPE:
            return False
        module = sys.modules.get(kind.__module__)
        return module is None or self.is_users(vars(module))


_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # CPython's flags; `class` makes a mutable heap type


def _uses_rabbet(namespace: Mapping[str, Any]) -> bool:
    if str(namespace.get("__name__")).partition(".")[0] in FIXED:
        return False
    values = list(namespace.values())
    return any(type(value) is ModuleType and package_of(value) == "rabbet" for value in values)
