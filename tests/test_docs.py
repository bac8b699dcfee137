"""The examples in the README and the manual run, page by page, as a reader would run them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^(<!-- not run: [^\n]+ -->\n+)?```python\n(.*?)^```$", re.M | re.S)
PRINTED = re.compile(r"^<!-- printed -->\n```text\n(.*?)^```$", re.M | re.S)


def examples(page):
    return [code for excuse, code in BLOCK.findall(page.read_text("utf-8")) if not excuse]


def case(page):
    needs_torch = re.search(r"^(import|from) torch", "\n".join(examples(page)), re.M)
    return pytest.param(page, id=page.stem, marks=[pytest.mark.torch] if needs_torch else [])


@pytest.mark.parametrize("page", [case(page) for page in PAGES if examples(page)])
def test_the_examples_of_a_page_run_in_order(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(examples(page)), "utf-8")
    done = subprocess.run(
        [sys.executable, "-X", "utf8", script], cwd=tmp_path, capture_output=True, encoding="utf-8"
    )
    assert done.returncode == 0, done.stderr
    for printout in PRINTED.findall(page.read_text("utf-8")):
        assert printout in done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files_that_exist(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
