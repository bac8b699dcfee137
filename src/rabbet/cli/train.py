"""`rabbet train`."""

import json
from typing import Any

import click

from rabbet import distributed
from rabbet.cli.evaluate import score_lines
from rabbet.cli.predict import date_order_option
from rabbet.train import Recipe, run
from rabbet.train import folder as files
from rabbet.train.fine_tuning import PUBLISHED
from rabbet.train.runs import Result

option = click.option
_COUNT = click.IntRange(min=1)


def _columns(context: object, parameter: object, values: tuple[str, ...]) -> list[str] | None:
    return list(values) or None


def _targets(context: object, parameter: object, values: tuple[str, ...]) -> Any:
    return values[0] if len(values) == 1 else list(values) or None


def _weights(context: object, parameter: object, values: tuple[str, ...]) -> Any:
    if values in ((), ("balanced",)):
        return next(iter(values), None)
    pairs = [value.rpartition("=") for value in values]
    if not all(sign for _, sign, _ in pairs):
        raise click.BadParameter("give either 'balanced', or CLASS=WEIGHT for each class.")
    return {label: click.FLOAT(weight) for label, _, weight in pairs}


@click.command()
@click.argument("recipe", required=False)
@option(
    "--data",
    "path",
    metavar="PATH",
    help="A table (CSV, TSV, Parquet, Feather, xlsx, JSON Lines, or - for standard input), HDF5, "
    ".npz, or a folder of idx files, .npy files or pictures.  "
    "[default: the UCI optical digits]",
)
@option(
    "--target",
    metavar="COLUMNS",
    multiple=True,
    callback=_targets,
    help="What to predict: one or more columns, an array's name, or the labels' file.",
)
@option("--test-data", metavar="PATH", help="Test rows, in place of a held-out part.")
@option(
    "--test-fraction",
    type=float,
    help="The part to hold out; 0 trains on all rows.  [default: 0.2]",
)
@option("--split-time", metavar="COLUMN", help="Hold out the latest rows by this column.")
@option("--split-group", metavar="COLUMN", help="Hold out whole groups, such as patients.")
@option(
    "--validation",
    "validation_fraction",
    type=float,
    metavar="FRACTION",
    help="The part of the training rows that picks the best epoch.  [default: 0]",
)
@option(
    "--ignore",
    metavar="COLUMNS",
    multiple=True,
    callback=_columns,
    help="Columns to leave out, with commas between.",
)
@option(
    "--categorical",
    metavar="COLUMNS",
    multiple=True,
    callback=_columns,
    help="Columns whose numbers are codes.",
)
@option("--text", metavar="COLUMNS", multiple=True, callback=_columns, help="Columns of free text.")
@option(
    "--missing",
    metavar="WORDS",
    multiple=True,
    callback=_columns,
    help="What stands for a gap, besides an empty cell.  [default: NA, N/A, NaN, null, ?]",
)
@date_order_option
@option(
    "--task",
    type=click.Choice(["classification", "regression"]),
    help="[default: told from the targets]",
)
@option(
    "--decimal", type=click.Choice([".", ","]), help="The decimal mark, where a table is ambiguous."
)
@option("--image-size", type=_COUNT, metavar="N", help="Resize pictures to N by N pixels.")
@option("--flip/--no-flip", default=None, help="Mirror half of the training images.")
@option(
    "--crop",
    type=click.IntRange(min=0),
    metavar="N",
    help="Shift training images by up to N pixels.",
)
@option(
    "--model",
    metavar="[ensemble|mlp|convnet|resnet18]",
    help="resnet18 fine-tunes published weights on pictures.  "
    "[default: ensemble for a table, unless the optimizer is set; else mlp]",
)
@option(
    "--weights",
    metavar="NAME|DIR",
    help="What resnet18 starts from: a name on the Hugging Face Hub, or a folder with "
    f"model.safetensors.  [default: {PUBLISHED}]",
)
@option(
    "--class-weight",
    metavar="[balanced|CLASS=WEIGHT]",
    multiple=True,
    callback=_weights,
    help="Make mistakes on some classes count for more.",
)
@option(
    "--optimizer",
    metavar="NAME",
    help="SGD, Adam, AdamW, NAdam, RAdam, RMSprop, Adagrad or Adadelta.  [default: AdamW]",
)
@option("--lr", type=float, help="The learning rate.")
@option("--max-grad-norm", type=float, metavar="X", help="Clip the gradients to this norm.")
@option("--schedule", metavar="[cosine|step|constant]", help="[default: cosine]")
@option("--epochs", type=_COUNT, metavar="N", help="[default: by the number of rows]")
@option("--batch-size", type=_COUNT, metavar="N", help="[default: by the number of rows]")
@option(
    "--patience",
    type=_COUNT,
    metavar="N",
    help="Stop after N epochs with no better validation loss.",
)
@option(
    "--precision",
    metavar="DTYPE",
    help="float32 or float64; float16 or bfloat16 for mixed precision.",
)
@option("--device", metavar="NAME", help="One that `rabbet info` lists.  [default: cpu]")
@option(
    "--seed",
    type=click.IntRange(min=0),
    metavar="N",
    help="Fixes the split, the weights and the order.  [default: 0]",
)
@option("--out", metavar="DIR", help="The run's folder.  [default: a new one under runs/]")
@option("--resume", is_flag=True, help="Go on from the last checkpoint, if there is one.")
@option("--overwrite", is_flag=True, help="Replace the run in --out.")
@option("--plots/--no-plots", default=None, help="[default: drawn if Matplotlib is installed]")
@option("--quiet", "-q", is_flag=True, help="Show no progress.")
@option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
def train(recipe: str | None, **given: Any) -> None:
    """Train a model, and score it on held-out rows.

    RECIPE is a TOML file that describes the run. Options take precedence over it.
    """
    rank = distributed.rank()  # First, so that an error from here on ends all ranks.
    if recipe is not None and not recipe.lower().endswith(".toml"):
        if given["path"] is not None:
            raise click.UsageError(f"{recipe} is not a .toml recipe, and --data is given too.")
        recipe, given["path"] = None, recipe

    def taken(names: str) -> dict[str, Any]:
        return {name: given[name] for name in names.split()}

    described = (Recipe() if recipe is None else Recipe.read(recipe)).updated(
        data=taken(
            "path target test_data test_fraction validation_fraction ignore categorical task "
            "decimal image_size flip crop text missing date_order split_time split_group"
        ),
        model={"name": given["model"], "weights": given["weights"]},
        optimizer={"type": given["optimizer"], "lr": given["lr"]},
        schedule={"type": given["schedule"]},
        train=taken("epochs batch_size patience max_grad_norm precision device seed class_weight"),
    )
    result = run(
        described, **taken("out resume overwrite"), progress=not given["quiet"], plot=given["plots"]
    )
    if rank > 0:
        return
    if given["as_json"]:
        click.echo(json.dumps(result.report))
    if not (given["as_json"] and given["quiet"]):
        click.echo("\n".join(_closing_lines(result)), err=given["as_json"])


def _closing_lines(result: Result) -> list[str]:
    report, folder = result.report, result.folder
    lines = []
    if "best_epoch" in report:
        lines.append(f"Kept epoch {report['best_epoch']}, which had the least validation loss.")
    if report["test_rows"]:
        lines += score_lines(report)
    else:
        lines.append("No rows were held out. `rabbet evaluate` scores the model on others.")
    if drawn := [str(path) for name in files.PLOTS if (path := folder / name).exists()]:
        lines.append(f"Plots: {', '.join(drawn)}")
    return [*lines, f"Model saved in {folder}"]
