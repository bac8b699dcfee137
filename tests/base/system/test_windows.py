"""Cores and caches, from records that are laid out as winnt.h declares them."""

import ctypes
import os
from ctypes import c_uint8, c_uint16, c_uint32, c_uint64
from pathlib import Path

import pytest

from rabbet.base.system import windows


def record(relation, fields, **values):
    affinity = [("mask", c_uint64), ("group", c_uint16), ("unused", c_uint16 * 3)]
    fields = [("relation", c_uint32), ("size", c_uint32), *fields, *affinity]
    kind = type("Record", (ctypes.Structure,), {"_fields_": fields})
    return bytes(kind(relation, ctypes.sizeof(kind), **values))


def core(mask, speed):
    fields = [("flags", c_uint8), ("speed", c_uint8), ("_", c_uint8 * 20), ("groups", c_uint16)]
    return record(0, fields, speed=speed, groups=1, mask=mask)


def cache(mask, level, kibibytes, kind=0):
    fields = [("level", c_uint8), ("ways", c_uint8), ("line", c_uint16), ("bytes", c_uint32)]
    fields += [("kind", c_uint32), ("_", c_uint8 * 18), ("groups", c_uint16)]
    return record(2, fields, level=level, bytes=kibibytes << 10, kind=kind, groups=1, mask=mask)


# Two performance cores with hyperthreads, and four efficient ones that share a cache.
CORES = [core(0b11, 1), core(0b1100, 1), *[core(1 << n, 0) for n in range(4, 8)]]
CACHES = [cache(0b11, 1, 48, 2), cache(0b11, 1, 32, 1), cache(0b11, 2, 1280), cache(0xF0, 2, 2048)]


@pytest.mark.parametrize(
    ("allowed", "cores", "caches"),
    [(range(8), 2, {1: 48 << 10, 2: 1280 << 10}), (range(5, 8), 3, {2: 512 << 10})],
)
def test_the_fastest_physical_cores_that_are_allowed_count(monkeypatch, allowed, cores, caches):
    monkeypatch.setattr(windows, "_records", lambda kind: b"".join(CACHES if kind else CORES))
    monkeypatch.setattr(windows, "_cores", windows._cores.__wrapped__)
    monkeypatch.setattr(windows, "affinity", lambda: set(allowed))
    assert (windows.core_count(), windows._caches()) == (cores, caches)


@pytest.mark.windows
def test_windows_own_records_give_its_processors():
    assert len(windows.affinity()) == os.cpu_count() >= windows.core_count()
    assert windows.processor().vendor in os.environ["PROCESSOR_IDENTIFIER"]


@pytest.mark.windows
def test_others_have_no_rights_at_all_to_a_private_folder(tmp_path, monkeypatch):
    windows.make_private(folder := tmp_path / "deep" / "private")
    monkeypatch.setattr(windows, "_WRITING", -1)
    assert windows.is_ours_alone(folder)
    assert not windows.is_ours_alone(Path(os.environ["SYSTEMROOT"]))
