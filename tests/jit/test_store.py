"""The disk cache: whatever state its folder is in, it costs time at worst."""

import ctypes
import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import rabbet as rb
from rabbet.base.system import windows
from rabbet.jit import store as module
from rabbet.jit.store import DiskStore

CODE = bytes(range(256)) * 400


@pytest.fixture
def folder(tmp_path):
    with rb.config.override(cache_dir=tmp_path / "deep" / "cache", cache_size=1):
        yield tmp_path / "deep" / "cache"


@pytest.fixture
def entry(folder):
    DiskStore().put("key", CODE)
    (path,) = folder.iterdir()
    return path


def test_code_comes_back_only_for_its_key_and_version(entry, monkeypatch):
    assert DiskStore().get("key") == CODE
    assert DiskStore().get("other") is None
    monkeypatch.setattr(module, "_build", lambda: b"another version")
    assert DiskStore().get("key") is None


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:-1], lambda b: b + b"\0", lambda b: b[:99] + b"\xff" + b[100:]],
)
def test_a_damaged_entry_is_ignored_and_then_replaced(entry, damage):
    entry.write_bytes(damage(entry.read_bytes()))
    assert DiskStore().get("key") is None
    DiskStore().put("key", CODE)
    assert DiskStore().get("key") == CODE


def test_an_entry_under_another_entrys_name_is_ignored(entry, folder):
    DiskStore().put("other", b"other code")
    next(path for path in folder.iterdir() if path != entry).replace(entry)
    assert DiskStore().get("key") is None


@pytest.mark.unix
def test_a_link_in_an_entrys_place_is_neither_read_nor_written_through(entry, tmp_path):
    elsewhere = entry.rename(tmp_path / "elsewhere")
    entry.symlink_to(elsewhere)
    before = elsewhere.read_bytes()
    assert DiskStore().get("key") is None
    DiskStore().put("key", b"new code")
    assert elsewhere.read_bytes() == before
    assert DiskStore().get("key") == b"new code"


@pytest.mark.parametrize("make", ["mkdir", pytest.param("mkfifo", marks=pytest.mark.unix)])
def test_something_else_in_an_entrys_place_is_a_miss(entry, make):
    entry.unlink()
    getattr(os, make)(entry)
    assert DiskStore().get("key") is None


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
@pytest.mark.unix
def test_a_folder_that_others_can_write_to_is_not_used(entry, folder, mode, capsys):
    folder.chmod(mode)
    with rb.config.override(verbosity=1):
        assert DiskStore().get("key") is None
    assert "other users can write" in capsys.readouterr().err
    DiskStore().put("other", CODE)
    assert list(folder.iterdir()) == [entry]


@pytest.mark.unix
def test_a_file_that_others_own_or_can_write_to_is_not_loaded(entry, monkeypatch):
    entry.chmod(0o666)
    assert DiskStore().get("key") is None
    entry.chmod(0o600)
    if os.geteuid() == 0:
        os.chown(entry, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert DiskStore().get("key") is None


def allow_everyone(path, rights):
    api, descriptor = ctypes.WinDLL("advapi32"), ctypes.c_void_p()
    text = f"D:(A;OICI;FA;;;{windows._user()})(A;OICI;{rights};;;WD)"
    parse = api.ConvertStringSecurityDescriptorToSecurityDescriptorW
    assert parse(text, 1, ctypes.byref(descriptor), None)
    assert api.SetFileSecurityW(str(path), 4, descriptor)


@pytest.mark.windows
@pytest.mark.parametrize("what", ["folder", "entry"])
def test_what_an_access_list_lets_everyone_write_to_is_not_used(entry, what):
    allow_everyone(path := entry if what == "entry" else entry.parent, "FR")
    assert DiskStore().get("key") == CODE
    allow_everyone(path, "FA")
    assert DiskStore().get("key") is None


@pytest.mark.windows
def test_a_new_folder_is_private_whatever_its_parents_access_list(folder):
    folder.parent.mkdir()
    allow_everyone(folder.parent, "FA")
    DiskStore().put("key", CODE)
    assert DiskStore().get("key") == CODE


def test_a_new_folder_is_private_whatever_the_umask(folder):
    before = os.umask(0)
    try:
        DiskStore().put("key", CODE)
    finally:
        os.umask(before)
    assert DiskStore().get("key") == CODE


@pytest.mark.parametrize("number", [errno.EROFS, errno.ENOSPC, errno.EACCES])
def test_a_read_only_or_full_folder_is_still_read_and_left_clean(entry, monkeypatch, number):
    def refuse(*args, **kwargs):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    DiskStore().put("other", CODE)
    assert DiskStore().get("key") == CODE
    assert list(entry.parent.iterdir()) == [entry]


def test_a_file_in_the_folders_place_or_no_room_at_all_turns_the_cache_off(entry, folder):
    for settings in ({"cache_dir": entry}, {"cache_size": 0}):
        with rb.config.override(**settings):
            DiskStore().put("other", CODE)
            assert DiskStore().get("key") is DiskStore().get("other") is None
    assert list(folder.iterdir()) == [entry]


def test_the_folder_stays_within_its_size_by_dropping_only_our_unused_entries(entry, folder):
    (folder / "notes.txt").write_text("mine")
    os.utime(folder / "notes.txt", (0, 0))
    store = DiskStore()
    for n in range(40):
        for path in folder.glob("*.code"):
            os.utime(path, (0, path.stat().st_mtime - 10))
        assert store.get("key") == CODE
        store.put(str(n), CODE)
        assert sum(path.stat().st_size for path in folder.glob("*.code")) <= 2**20
    assert (store.get("0"), store.get("39")) == (None, CODE)
    assert (folder / "notes.txt").read_text() == "mine"


def test_stores_that_share_a_folder_see_whole_entries_or_none(folder):
    def work(worker):
        store, found = DiskStore(), 0
        for n in range(60):
            key = (n + worker) % 14
            store.put(str(key), CODE[key:])
            code = store.get(str(key // 2))
            assert code in (None, CODE[key // 2 :])
            found += code is not None
        return found

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(work, range(4))) > 0
