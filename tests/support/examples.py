"""Running the programs in examples/."""

import runpy
from pathlib import Path


def names_of(name):
    """What the program defines."""
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))


def example(name, *arguments):
    return names_of(name)["main"](list(map(str, arguments)))
