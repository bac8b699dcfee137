"""The group of commands, and how their errors and notes reach the user."""

import errno
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import click

import rabbet as rb
from rabbet.base.errors import RabbetError, SettingError
from rabbet.cli.evaluate import evaluate
from rabbet.cli.export import export
from rabbet.cli.info import info
from rabbet.cli.predict import predict
from rabbet.cli.train import train
from rabbet.distributed.world import joined

_INTERRUPTED = 130


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: _note(message)
                return super().invoke(ctx)
        except KeyboardInterrupt as error:
            _stop("interrupted", error, _INTERRUPTED)
        except BrokenPipeError:
            raise  # Click ends quietly, as `rabbet predict ... | head` expects.
        except (RabbetError, OSError, MemoryError) as error:
            # With a wrong setting, none can be read.
            if not isinstance(error, SettingError) and rb.config.debug:
                raise
            _stop(f"error: {_cause(error)}", error, 1)


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        place = "" if error.filename is None else f"{os.fsdecode(error.filename)}: "
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        return f"{place}{error.strerror}.{' Make room on the disk.' if full else ''}"
    return f"out of memory. {error}" if isinstance(error, MemoryError) else str(error)


def _say(kind: str, message: object) -> None:
    # One line, in which a file's name cannot steer the terminal.
    text = " ".join(str(message).splitlines())
    text = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    click.echo(f"{kind}: {text}", err=True)


def _note(message: object) -> None:
    if not joined() or joined().rank == 0:
        _say("note", message)


def _stop(message: str, error: BaseException, status: int) -> NoReturn:
    notes = getattr(error, "__notes__", [])
    text = " ".join([message.rstrip(".") + ".", *notes]) if notes else message
    if joined():
        joined().fail(text, lambda: _say("rabbet", text), status)
    else:
        _say("rabbet", text)
    sys.exit(status)


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(rb.__version__, message="rabbet %(version)s")
def command() -> None:
    """Train a model on your own files, and predict with it."""


for _each in (train, predict, evaluate, export, info):
    command.add_command(_each)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the `rabbet` command with these arguments, or else with those of the process."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A code page may lack a class's letters.
    command.main(arguments, prog_name="rabbet")
