"""`rb.config`: settings from defaults, a TOML file, `RABBET_*` variables and code, in turn."""

import os
import sys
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
    "target": ("native", _choice("native", "avx512", "avx2", "neon")),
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


# The settings that neither a trace nor a compiled program depends on.
_NOT_FOR_PROGRAMS = ("cache_dir", "cache_size", "verbosity")


def _parsed(name: str, value: Any, source: str) -> Any:
    if name not in _SETTINGS:
        import difflib  # Here because it would slow `import rabbet`.

        nearest = difflib.get_close_matches(name.lower(), _SETTINGS, 1)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else f"There are: {', '.join(_SETTINGS)}."
        raise SettingError(f"{source}: there is no setting {name!r}. {hint}")
    try:
        return _SETTINGS[name][1](value)
    except (ValueError, TypeError) as error:
        raise SettingError(f"{source}: {name} cannot be {value!r} ({error})") from None


def _settings_file() -> str | None:
    if named := os.environ.get("RABBET_CONFIG"):
        return named
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    path = os.path.join(home, "rabbet", "config.toml")
    return path if os.path.isfile(path) else None


def _read_toml(path: str) -> dict[str, Any]:
    import tomllib  # Here because most imports of Rabbet read no file.

    try:
        with open(path, encoding="utf-8-sig") as file:
            return tomllib.loads(file.read())
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise SettingError(f"{path}: cannot read the settings: {cause}") from None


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
    _for_programs: tuple[Any, ...]  # the values that are part of every program's key

    def __init__(self) -> None:
        vars(self).update({name: default for name, (default, _) in _SETTINGS.items()})
        vars(self).update(_sources=dict.fromkeys(_SETTINGS, "default"), _listeners=[])
        self._changed()
        if path := _settings_file():
            self.load(path)
        for name in _SETTINGS:
            variable = f"RABBET_{name.upper()}"
            if os.environ.get(variable):
                self._set(name, os.environ[variable], variable)

    def __setattr__(self, name: str, value: Any) -> None:
        self._set(name, value, "rb.config")

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={getattr(self, name)!r}' for name in _SETTINGS)})"

    def _set(self, name: str, value: Any, source: str) -> None:
        vars(self)[name] = _parsed(name, value, source)
        self._sources[name] = source
        self._changed()

    def _changed(self) -> None:
        names = [name for name in _SETTINGS if name not in _NOT_FOR_PROGRAMS]
        vars(self)["_for_programs"] = tuple([getattr(self, name) for name in names])
        for listener in self._listeners:
            listener()

    def load(self, path: str | os.PathLike[str]) -> None:
        """Take settings from a TOML file: all of them, or none if one is wrong."""
        source = os.fspath(path)
        values = {name: _parsed(name, value, source) for name, value in _read_toml(source).items()}
        if folder := values.get("cache_dir"):
            beside = os.path.dirname(os.path.abspath(source))
            values["cache_dir"] = os.path.join(beside, os.path.expanduser(folder))
        for name, value in values.items():
            self._set(name, value, source)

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


def report(verbosity: int, text: str) -> None:
    """Tell the user, on standard error, if `config.verbosity` is at least this."""
    if config.verbosity >= verbosity:
        print(f"rabbet: {text}", file=sys.stderr)
