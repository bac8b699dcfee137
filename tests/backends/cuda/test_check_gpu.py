"""What tools/check_gpu.py reports."""

import re
import runpy
import sys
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


def test_failures_are_reported_and_take_no_other_figures_with_them(tmp_path, monkeypatch):
    def run(title, arguments, deadline):
        fails = title == "tests" or (title == "vae" and "torch.compile" in arguments[-1])
        return TOOL["Outcome"](title, "failed" if fails else "passed", arguments[-1])

    monkeypatch.setitem(TOOL["main"].__globals__, "run", run)
    monkeypatch.setattr(sys, "argv", ["check_gpu", "--report", str(tmp_path / "report")])
    with pytest.raises(SystemExit, match="True"):
        TOOL["main"]()
    report = (tmp_path / "report").read_text()
    assert "== tests: failed" in report and "== exhaustive tests: passed" in report
    assert "vae under torch.compile: failed" in report and "vae: passed\nrabbet,torch\n" in report
    assert report.endswith("transformer: passed\nrabbet,torch.compile,torch")


@pytest.mark.full
def test_its_tests_are_all_of_a_gpus_and_need_no_other_extra():
    def collected(hidden, *paths):
        code = f"import pytest, sys; sys.modules |= dict.fromkeys({hidden.split()}); "
        code += "sys.exit(pytest.main())"
        arguments = ["-c", code, "--collect-only", "-q", "-m", "gpu", *paths]
        outcome = TOOL["run"]("tests", arguments, time.monotonic() + 200)
        assert outcome.verdict == "passed", outcome.output
        return {line for line in outcome.output.splitlines() if re.match(r"tests/\S+::", line)}

    others = "PIL h5py matplotlib mpi4py onnx onnxruntime openpyxl pandas polars pyarrow pyopencl"
    assert collected(f"{others} sklearn tokenizers transformers", *TOOL["TESTS"]) == collected("")
