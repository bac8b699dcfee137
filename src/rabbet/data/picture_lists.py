"""Pictures that are listed one by one: in a table's column of file names, or in Python."""

import os
import sys
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rabbet.data.cells import TEXT
from rabbet.data.errors import DataError, counted, listed, note, quoted
from rabbet.data.pictures import Held, Picture, Pictures, has_picture_suffix
from rabbet.data.table import Table


class NoPictureColumn(DataError):
    """A table that was expected to name pictures, and does not."""


def picture_columns(table: Table, names: Sequence[str]) -> list[str]:
    """Those of the named columns in which most cells that are not empty name a picture's file."""

    def fits(name: str) -> bool:
        if table.columns[name].dtype != TEXT:
            return False
        cells = list(filter(None, table.columns[name].tolist()))
        return 2 * sum(map(has_picture_suffix, cells)) > len(cells)

    return list(filter(fits, names))


def picture_column(table: Table, names: Sequence[str]) -> str:
    """The one of the named columns that holds the pictures' file names."""
    found = picture_columns(table, names)
    if not found:
        raise NoPictureColumn(
            f"{table.name}: this model or option is for pictures, and no column holds their file "
            f"names, such as 'photos/1.jpg'. There are: {listed(table.columns, 30)}."
        )
    if len(found) > 1:
        raise DataError(
            f"{table.name}: any of {listed(found)} could name the pictures. Leave the others out, "
            "in training with --ignore."
        )
    return found[0]


def named_in(table: Table, column: str) -> Pictures:
    """The pictures in a column of paths, which start from the folder of the table's file."""
    folder = Path(table.name).parent if os.path.isfile(table.name) else Path()
    cells = list(map(str, table.columns[column].tolist()))
    paths = [_path(folder, cell) for cell in cells]
    if lost := [row for row, path in enumerate(paths) if not os.path.isfile(path)]:
        row = lost[0]
        others = f" ({counted(len(lost), 'such row')})" if len(lost) > 1 else ""
        cause = f"there is no file {quoted(cells[row])}" if cells[row] else "names no picture"
        raise DataError(
            f"{table.place(row, column)}: {cause}{others}. Paths start from "
            f"{folder.absolute()}. Correct or remove the row."
        )
    return Pictures(paths)


def _path(folder: Path, cell: str) -> Path:
    """A table from Windows has its separator, and one from macOS may spell accents otherwise."""
    name = os.path.expanduser(cell.replace("\\", "/"))
    spellings = (folder / unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
    path = folder / name
    return path if os.path.isfile(path) else next(filter(os.path.isfile, spellings), path)


def training_pictures(table: Table, column: str, inputs: Sequence[str]) -> Pictures:
    """`named_in`, with notes on what a model will not learn, or will be flattered by."""
    pictures = named_in(table, column)
    if unused := [name for name in inputs if name != column]:
        note(f"{table.name}: only the pictures in {quoted(column)} are used, not {listed(unused)}.")
    first_rows: dict[Picture, int] = {}
    # A column that is no input holds the groups, so its repeats stay together.
    for row, path in enumerate(pictures.paths if column in inputs else ()):
        if (first := first_rows.setdefault(path, row)) != row:
            note(
                f"{table.place(row, column)}: repeats the picture of {table.line(first)}. It may "
                "be both learnt and tested, unless --split-group names this column."
            )
            break
    return pictures


def given_pictures(rows: Any) -> Pictures | None:
    """A file's bytes, an open file or a PIL image, or a list of those and paths; else None."""
    if _is_held(rows):
        return Pictures([_picture(rows, "the picture")])
    if getattr(rows, "ndim", None) == 1 and getattr(rows.dtype, "kind", "") in ("O", "T", "U"):
        rows = list(rows)  # an array or a Series
    if not isinstance(rows, list | tuple):
        return None
    if rows and not any(_is_held(item) or isinstance(item, str | os.PathLike) for item in rows):
        return None
    return Pictures([_picture(item, f"picture {number}") for number, item in enumerate(rows)])


def _is_held(item: Any) -> bool:
    images = sys.modules.get("PIL.Image")  # Whoever has an image has imported it.
    is_image = images is not None and isinstance(item, images.Image)
    return is_image or isinstance(item, bytes | bytearray) or hasattr(item, "readline")


def _picture(item: Any, name: str) -> Picture:
    if isinstance(item, str | os.PathLike):
        if not os.path.isfile(path := Path(os.path.expanduser(item))):
            raise DataError(f"{name}: there is no file {str(path)!r}.")
        return path
    if not _is_held(item):
        raise DataError(f"{name}: must be a path, bytes or a PIL image, not {type(item).__name__}.")
    return Held.of(name, item.read() if hasattr(item, "readline") else item)
