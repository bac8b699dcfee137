"""`rb.config`: settings from defaults, a TOML file, `RABBET_*` variables and code, in turn."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from rabbet.base.errors import SettingError

PASSES: tuple[str, ...] = (
    "simplify",
    "hoist",
    "merge_scans",
    "prune",
    "motion",
    "layouts",
    "pair_scans",
    "lookups",
)
PASSES += ("channels_last", "blocks", "fuse", "reuse", "winograd", "fold_norms", "prepack")
FEATURES = ("avx512vnni", "avx512bf16", "avxvnni", "dotprod", "bf16")
_LARGEST_FILE = 2**20


def _word(value: Any) -> str:
    return str(value.__name__ if isinstance(value, type) else value).strip().lower()


def _choice(*options: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if _word(value) not in options:
            raise ValueError(f"one of {', '.join(options)}")
        return _word(value)

    return parse


def _flag(value: Any) -> bool:
    if _word(value) not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("true or false")
    return _word(value) in ("1", "true", "yes", "on")


def _count(most: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if not (_word(value).isdecimal() and int(value) <= most):
            raise ValueError(f"a whole number from 0 to {most}")
        return int(value)

    return parse


def _folder(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or "\0" in os.fsdecode(value):
        raise ValueError("a folder's path")
    return os.fsdecode(value)


def _some_of(options: tuple[str, ...], value: Any) -> tuple[str, ...]:
    given = value.replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(given, Iterable) or not (names := set(map(_word, given))) <= set(options):
        raise ValueError(f"a list of some of {', '.join(options)}")
    return tuple(name for name in options if name in names)


def _features(value: Any) -> tuple[str, ...]:
    names = _some_of(("native", "none", *FEATURES), value)
    if len(names) > 1 and names[0] not in FEATURES:
        raise ValueError(f"{names[0]} only by itself")
    return () if names == ("none",) else names


_SETTINGS: dict[str, tuple[Any, Callable[[Any], Any]]] = {
    "backend": ("compiled", _choice("compiled", "interpreter")),
    "target": ("native", _choice("native", "avx512", "avx2", "neon")),
    "features": (("native",), _features),
    "threads": (0, _count(4096)),
    "precision": ("float32", _choice("float16", "bfloat16", "float32", "float64")),
    "cache_dir": ("", _folder),
    "cache_size": (512, _count(2**30)),
    "disabled_passes": ((), lambda value: _some_of(PASSES, value)),
    "debug": (False, _flag),
    "nan_guard": (False, _flag),
    "guard_pages": (False, _flag),
    "verbosity": (0, _count(9)),
}


# The settings that neither a trace nor a compiled program depends on.
_NOT_FOR_PROGRAMS = ("cache_dir", "cache_size", "verbosity")


def _hint(name: str) -> str:
    import difflib  # Here because it would slow `import rabbet`.

    nearest = difflib.get_close_matches(name.lower(), _SETTINGS, 1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"There are: {', '.join(_SETTINGS)}."


def unknown_variables() -> dict[str, str]:
    """The `RABBET_*` variables that set nothing, each with a hint."""
    known = {f"RABBET_{name.upper()}" for name in (*_SETTINGS, "config")}
    given = sorted(name for name in os.environ.keys() - known if name.startswith("RABBET_"))
    return {name: _hint(name.removeprefix("RABBET_")) for name in given}


def _parsed(name: str, value: Any, source: str) -> Any:
    if name not in _SETTINGS:
        raise SettingError(f"{source}: there is no setting {name!r}. {_hint(name)}")
    try:
        return _SETTINGS[name][1](value)
    except (ValueError, TypeError) as error:
        raise SettingError(f"{source}: {name} cannot be {value!r}: it takes {error}") from None


def _settings_file() -> str | None:
    if named := os.environ.get("RABBET_CONFIG"):
        return named
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    path = os.path.join(home, "rabbet", "config.toml")
    return path if os.path.isfile(path) else None


def _read_toml(path: str) -> dict[str, Any]:
    import tomllib  # Here because most imports of Rabbet read no file.

    cause: object = "it is larger than 1 MiB"
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_LARGEST_FILE + 1)
        if len(text) <= _LARGEST_FILE:
            return tomllib.loads(text)
    except UnicodeDecodeError:
        cause = "it is not UTF-8, as TOML must be. Save it as UTF-8."
    except (OSError, ValueError, RecursionError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
    raise SettingError(f"{path}: cannot read the settings: {cause}")


def _from_file(path: str) -> dict[str, tuple[Any, str]]:
    values = {
        key.lower(): _parsed(key.lower(), item, path) for key, item in _read_toml(path).items()
    }
    if folder := values.get("cache_dir"):
        beside = os.path.dirname(os.path.abspath(path))
        values["cache_dir"] = os.path.join(beside, os.path.expanduser(folder))
    return {name: (value, path) for name, value in values.items()}


class Config:
    """Rabbet's settings, as attributes. `docs/settings.md` describes each."""

    backend: str
    target: str
    features: tuple[str, ...]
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
        vars(self)["_listeners"] = []
        # A wrong file or variable is reported at the first use of a setting. Raised by `import
        # rabbet`, it would reach users of the command line as a traceback.
        with suppress(SettingError):
            self._start()

    def _start(self) -> None:
        found = {name: (default, "default") for name, (default, _) in _SETTINGS.items()}
        if path := _settings_file():
            found |= _from_file(path)
        for name in _SETTINGS:
            if text := os.environ.get(variable := f"RABBET_{name.upper()}"):
                found[name] = _parsed(name, text, variable), variable
        vars(self)["_sources"] = {}
        self._set(found)

    if not TYPE_CHECKING:  # This would make a type checker accept every attribute.

        def __getattr__(self, name):
            if name not in (*_SETTINGS, "_sources", "_for_programs"):
                raise AttributeError(f"rb.config has no setting {name!r}. {_hint(name)}")
            self._start()
            return vars(self)[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self._set({name: (_parsed(name, value, "rb.config"), "rb.config")})

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={getattr(self, name)!r}' for name in _SETTINGS)})"

    def _set(self, found: dict[str, tuple[Any, str]]) -> None:
        self._sources.update({name: source for name, (_, source) in found.items()})
        vars(self).update({name: value for name, (value, _) in found.items()})
        names = [name for name in _SETTINGS if name not in _NOT_FOR_PROGRAMS]
        vars(self)["_for_programs"] = tuple([getattr(self, name) for name in names])
        for listener in self._listeners:
            listener()

    def load(self, path: str | os.PathLike[str]) -> None:
        """Take settings from a TOML file: all of them, or none if one is wrong."""
        self._set(_from_file(os.fspath(path)))

    def describe(self) -> dict[str, tuple[Any, str]]:
        """Each setting's value, and where that value came from."""
        return {name: (getattr(self, name), self._sources[name]) for name in _SETTINGS}

    @contextmanager
    def override(self, **values: Any) -> Iterator[None]:
        """Change settings for the length of a `with` block, in every thread."""
        before = self.describe()
        try:
            for name, value in values.items():
                setattr(self, name, value)
            yield
        finally:
            self._set({name: before[name] for name in values if name in before})


config = Config()


def report(verbosity: int, text: str) -> None:
    """Tell the user, on standard error, if `config.verbosity` is at least this."""
    if config.verbosity >= verbosity:
        print(f"rabbet: {text}", file=sys.stderr)
