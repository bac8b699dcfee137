"""`rabbet export`."""

import os

import click

from rabbet.train import RunError, load
from rabbet.train import folder as files


@click.command()
@click.argument("folder", metavar="DIR")
@click.option("--out", "-o", metavar="FILE", required=True, help="The ONNX file to write.")
def export(folder: str, out: str) -> None:
    """Write the model in DIR as one ONNX file, with its scaling and categories inside.

    The file has an input for each column of a table, and gives `prediction` and, for classes,
    `probabilities`.
    """
    if os.path.basename(out) in files.FILES:
        raise RunError(f"{out}: is named like a run's own file. Choose another --out.")
    predictor = load(folder)
    try:
        predictor.export(out)
    except ModuleNotFoundError as error:
        raise RunError(str(error)) from None
