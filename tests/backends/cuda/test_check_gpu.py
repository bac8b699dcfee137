"""What tools/check_gpu.py reports of a run of pytest."""

import runpy
import time
from pathlib import Path

import pytest

TOOL = runpy.run_path(Path(__file__).parents[3] / "tools" / "check_gpu.py")


def outcome_of(folder, source):
    (folder / "test_it.py").write_text(source)
    arguments = ["-m", "pytest", "-q", "-p", "no:cacheprovider", str(folder)]
    return TOOL["run"]("tests", arguments, time.monotonic() + 100)


@pytest.mark.parametrize(("other", "verdict"), [("pass", "passed"), ("skip()", "all skipped")])
def test_tests_that_were_all_skipped_have_not_passed(tmp_path, other, verdict):
    source = f"from pytest import skip\ndef test_a(): skip()\ndef test_b(): {other}"
    assert outcome_of(tmp_path, source).verdict == verdict
