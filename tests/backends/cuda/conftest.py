"""These tests need the extra `cuda`, though no GPU. CI has it, so there they are never left out."""

import importlib.util
import os

if importlib.util.find_spec("nvmath") is None and not os.environ.get("CI"):
    collect_ignore_glob = ["test_*.py"]
