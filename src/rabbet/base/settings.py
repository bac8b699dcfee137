"""`rb.config`: settings from defaults, a TOML file, `RABBET_*` variables and code, in turn."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rabbet.base.errors import SettingError

PASSES = ("simplify", "hoist", "blocks", "fuse", "reuse")


def _choice(*options: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if str(value) not in options:
            raise ValueError(f"one of {', '.join(options)}")
        return str(value)

    return parse


def _flag(value: Any) -> bool:
    word = str(value).lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("true or false")
    return word in ("1", "true", "yes", "on")


def _count(value: Any) -> int:
    if not str(value).isdecimal():
        raise ValueError("a whole number, 0 or more")
    return int(value)


def _passes(value: Any) -> tuple[str, ...]:
    names = tuple(value.replace(",", " ").split() if isinstance(value, str) else value)
    if not set(names) <= set(PASSES):
        raise ValueError(f"a list of some of {', '.join(PASSES)}")
    return names


_SETTINGS: dict[str, tuple[Any, Callable[[Any], Any]]] = {
    "backend": ("compiled", _choice("compiled", "interpreter")),
    "target": ("native", _choice("native", "avx512", "avx2", "sse2", "neon")),
    "threads": (0, _count),
    "precision": ("float32", _choice("float16", "bfloat16", "float32", "float64")),
    "cache_dir": ("", os.fspath),
    "cache_size": (512, _count),
    "disabled_passes": ((), _passes),
    "debug": (False, _flag),
    "nan_guard": (False, _flag),
    "guard_pages": (False, _flag),
    "verbosity": (0, _count),
}


class Config:
    """Rabbet's settings, as attributes. `docs/settings.md` describes each."""

    backend: str
    target: str
    threads: int
    precision: str
    cache_dir: str
    cache_size: int
    disabled_passes: tuple[str, ...]
    debug: bool
    nan_guard: bool
    guard_pages: bool
    verbosity: int
    _sources: dict[str, str]
    _listeners: list[Callable[[], None]]

    def __init__(self) -> None:
        vars(self).update(_sources={}, _listeners=[])
        for name, (default, _) in _SETTINGS.items():
            variable = f"RABBET_{name.upper()}"
            self._set(name, default, "default")
            if os.environ.get(variable):
                self._set(name, os.environ[variable], variable)

    def __setattr__(self, name: str, value: Any) -> None:
        self._set(name, value, "rb.config")

    def _set(self, name: str, value: Any, source: str) -> None:
        if name not in _SETTINGS:
            raise SettingError(f"{source}: there is no setting {name!r}: {', '.join(_SETTINGS)}")
        try:
            vars(self)[name] = _SETTINGS[name][1](value)
        except (ValueError, TypeError) as error:
            raise SettingError(f"{source}: {name} cannot be {value!r} ({error})") from None
        self._sources[name] = source
        for listener in self._listeners:
            listener()

    def describe(self) -> dict[str, tuple[Any, str]]:
        """Each setting's value, and where that value came from."""
        return {name: (getattr(self, name), self._sources[name]) for name in _SETTINGS}

    @contextmanager
    def override(self, **values: Any) -> Iterator[None]:
        """Change settings for the length of a `with` block."""
        before = self.describe()
        try:
            for name, value in values.items():
                setattr(self, name, value)
            yield
        finally:
            for name in values.keys() & before.keys():
                self._set(name, *before[name])


config = Config()
