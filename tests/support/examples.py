"""Running the programs in examples/."""

import runpy
from pathlib import Path


def example(name, *arguments):
    path = Path(__file__).parents[2] / "examples" / f"{name}.py"
    return runpy.run_path(str(path))["main"](list(map(str, arguments)))
