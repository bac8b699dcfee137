"""`rabbet predict`."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import BinaryIO

import click

from rabbet.base.files import atomic_write
from rabbet.data.dates import ORDERS
from rabbet.train import RunError, load

date_order_option = click.option(
    "--date-order",
    type=click.Choice(ORDERS),
    help="Where the day, the month and the year are, in dates that do not prove it.",
)


@click.command()
@click.argument("folder", metavar="DIR")
@click.argument("data")
@click.option("--out", "-o", metavar="FILE", help="Where to write.  [default: standard output]")
@click.option("--keep", metavar="COLUMNS", multiple=True, help="Columns to copy, such as an id.")
@click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark of a table.")
@date_order_option
@click.option("--device", metavar="NAME", help="One that `rabbet info` lists.  [default: cpu]")
def predict(
    folder: str,
    data: str,
    out: str | None,
    keep: tuple[str, ...],
    decimal: str | None,
    date_order: str | None,
    device: str | None,
) -> None:
    """Apply the model in DIR to DATA, and write CSV.

    DATA is any kind of file or folder that `rabbet train` takes, one picture, or - for a table
    on standard input.
    """
    if out is not None and all(map(os.path.exists, (out, data))) and os.path.samefile(out, data):
        raise RunError(f"{out}: is the data itself. Choose another --out.")
    predictor = load(folder, device)
    with _destination(out) as file:
        # A file's name need not be valid text.
        text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
        try:
            predictor.write_csv(data, text, keep=keep, decimal=decimal, date_order=date_order)
        finally:
            text.detach()


@contextlib.contextmanager
def _destination(out: str | None) -> Iterator[BinaryIO]:
    if out is None or out == "-":
        yield sys.stdout.buffer
    elif os.path.exists(out) and not os.path.isfile(out):
        with open(out, "wb") as file:  # A pipe or a device cannot be replaced.
            yield file
    else:
        with atomic_write(out) as file:
            yield file
