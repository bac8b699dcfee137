"""Cores and caches, from a stand-in for `sysctlbyname`."""

import pytest

from rabbet.base.system import macos

LEVEL = {"physicalcpu": 8, "logicalcpu": 8, "l1dcachesize": 128 << 10, "l2cachesize": 12 << 20}
M1_PRO = {f"perflevel0.{name}": value for name, value in (LEVEL | {"cpusperl2": 4}).items()}
M1_PRO |= {"physicalcpu": 10, "logicalcpu": 10, "l1dcachesize": 64 << 10, "l2cachesize": 4 << 20}
INTEL = {"physicalcpu": 4, "logicalcpu": 8, "l1dcachesize": 32 << 10, "l2cachesize": 256 << 10}


@pytest.mark.parametrize(
    ("name", "numbers", "expected"),
    [
        ("Apple M1 Pro", M1_PRO, (8, "Apple", 128 << 10, 3 << 20)),
        ("Intel(R) Core(TM) i7", INTEL, (4, "", 32 << 10, 256 << 10)),
    ],
)
def test_the_fastest_physical_cores_count(monkeypatch, name, numbers, expected):
    values = {f"hw.{key}": number.to_bytes(4, "little") for key, number in numbers.items()}
    values["machdep.cpu.brand_string"] = name.encode() + b"\0"
    monkeypatch.setattr(macos, "_sysctl", lambda key: values.get(key, b""))
    found = macos.processor.__wrapped__()
    assert found.name == name
    assert (macos.core_count(), found.vendor, found.first_cache, found.second_cache) == expected
