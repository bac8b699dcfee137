import os
from pathlib import Path

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn
from rabbet.base.settings import PASSES, Config


@pytest.fixture
def file(tmp_path, monkeypatch):
    """Where the user's settings file goes, in an environment that sets nothing."""
    for name in [name for name in os.environ if name.startswith("RABBET_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "rabbet").mkdir()
    return tmp_path / "rabbet" / "config.toml"


def test_code_beats_variables_which_beat_the_file_and_each_is_named(file, monkeypatch):
    file.write_text("threads = 1\nverbosity = 1\ncache_size = 1\n")
    monkeypatch.setenv("RABBET_VERBOSITY", "2")
    monkeypatch.setenv("RABBET_CACHE_SIZE", "2")
    config = Config()
    config.cache_size = 3
    described = config.describe()
    assert [described[name] for name in ("debug", "threads", "verbosity", "cache_size")] == [
        (False, "default"),
        (1, str(file)),
        (2, "RABBET_VERBOSITY"),
        (3, "rb.config"),
    ]


def test_a_named_file_is_read_as_windows_saves_it_with_folders_beside_it(file, monkeypatch):
    other = file.with_name("other.toml")
    other.write_bytes('Debug = true\r\ncache_dir = "café"\r\n'.encode("utf-8-sig"))
    monkeypatch.setenv("RABBET_CONFIG", str(other))
    assert (Config().debug, Config().cache_dir) == (True, str(file.parent / "café"))


@pytest.mark.parametrize(
    ("name", "given", "value"),
    [
        ("debug", " ON", True),
        ("debug", 0, False),
        ("threads", np.int8(3), 3),
        ("precision", rb.bfloat16, "bfloat16"),
        ("precision", np.float64, "float64"),
        ("disabled_passes", "reuse, Fuse", ("fuse", "reuse")),
        ("disabled_passes", ["hoist"], ("hoist",)),
    ],
)
def test_a_value_may_be_written_in_its_usual_ways(file, name, given, value):
    config = Config()
    setattr(config, name, given)
    assert getattr(config, name) == value


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"threads = 2\nthred = 1", "Did you mean 'threads'"),
        (b"threads = 2\ncache_size = -1", "cache_size cannot be -1.*whole number"),
        (b"threads = 1.5", "whole number"),
        (b"threads = true", "whole number"),
        (b"debug = 'perhaps'", "true or false"),
        (b"target = 'sse2'", "one of native, avx512, avx2, neon"),
        (b"disabled_passes = ['fusion']", "some of simplify"),
        (b"cache_dir = 3", "folder"),
        (b"threads = 2\ndebug", "line 2|end of document"),
        ("threads = 2".encode("utf-16"), "UTF-8"),
        (b"a = " + b"[" * 10_000, "cannot read"),
        (b"#" * 2**21, "larger than 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_named_with_the_cause_and_changes_nothing(file, content, message):
    config = Config()
    file.write_bytes(content)
    with pytest.raises(rb.SettingError, match=f"config.toml: .*({message})"):
        config.load(file)
    assert config.threads == 0


@pytest.mark.parametrize(
    ("variable", "message"),
    [("RABBET_THREADS", "RABBET_THREADS: threads cannot be 'x'"), ("RABBET_CONFIG", "x: cannot")],
)
def test_a_wrong_variable_raises_at_first_use_and_not_at_import(
    file, monkeypatch, variable, message
):
    monkeypatch.setenv(variable, "x")
    config = Config()
    with pytest.raises(rb.SettingError, match=message):
        config.describe()


def test_an_unknown_name_gets_the_nearest_one():
    with pytest.raises(rb.SettingError, match="Did you mean 'nan_guard'"):
        rb.config.nanguard = True
    with pytest.raises(AttributeError, match="Did you mean 'threads'"):
        print(rb.config.thread)


def test_override_restores_values_and_sources_even_after_an_error():
    before = rb.config.describe()
    with rb.config.override(precision="float64"):
        assert nn.Linear(1, 1).weight.dtype == rb.float64
    with pytest.raises(rb.SettingError), rb.config.override(debug=True, threads=-1):
        pass
    assert rb.config.describe() == before


def test_a_setting_selects_another_program_only_if_programs_depend_on_it(capsys):
    f = rb.jit(rb.sin)
    f(1.0)
    with rb.config.override(verbosity=2):
        f(1.0)
        assert not capsys.readouterr().err
        with rb.config.override(backend="interpreter"):
            f(1.0)
    f(1.0)
    assert "traced sin: a setting changed" in capsys.readouterr().err
    assert f.cache_info().misses == 2


def test_the_manual_has_a_row_for_every_setting_and_pass():
    docs = Path(__file__).parents[2] / "docs"
    for page, names in {"settings.md": rb.config.describe(), "inspecting.md": PASSES}.items():
        assert [name for name in names if f"| `{name}` |" not in (docs / page).read_text()] == []
