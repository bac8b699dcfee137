"""Tests see neither the user's settings nor their cache, and in CI none may be skipped."""

import atexit
import os
import shutil
import signal
import sys
import tempfile

import pytest
from support import without_torch

_home = tempfile.mkdtemp(prefix="rabbet-tests-")
atexit.register(shutil.rmtree, _home, ignore_errors=True)
os.environ["RABBET_CACHE_DIR"] = os.path.join(_home, "cache")
os.environ["XDG_CONFIG_HOME"] = _home
os.environ.pop("RABBET_CONFIG", None)
# On a busy machine the oracles' thread pools spend most of their time waiting for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Both inference engines report their use over the network unless they are stopped.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None
# A shell has its background jobs ignore Ctrl-C, which some tests send to themselves.
signal.signal(signal.SIGINT, signal.default_int_handler)
collect_ignore = ["base/system/test_linux.py"] * (sys.platform != "linux")


def pytest_addoption(parser):
    parser.addoption(
        "--without-torch", action="store_true", help="run all that needs no PyTorch, and no more"
    )


def pytest_configure(config):
    from rabbet.passes import pipeline  # Rabbet reads the settings above when it is imported.

    pipeline.always_verify = True
    if config.getoption("without_torch"):
        config.pluginmanager.register(without_torch)


def pytest_collection_modifyitems(config, items):
    other = "unix" if sys.platform == "win32" else "windows"
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(other)])
    items[:] = [item for item in items if not item.get_closest_marker(other)]


def _refuse_skip(report, excused):
    if os.environ.get("CI") and report.skipped and not excused:
        report.outcome = "failed"
        report.longrepr = f"in CI only a test that needs a GPU may be skipped: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    needs_torch = call.excinfo is not None and call.excinfo.errisinstance(without_torch.Needed)
    return _refuse_skip((yield), needs_torch or item.get_closest_marker("gpu") is not None)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _refuse_skip((yield), False)
