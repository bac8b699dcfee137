"""`rabbet evaluate`, and scores in words."""

import json
from collections.abc import Mapping
from typing import Any

import click

from rabbet.cli.predict import date_order_option
from rabbet.data.errors import counted, quoted
from rabbet.train import load


@click.command()
@click.argument("folder", metavar="DIR")
@click.argument("data")
@click.option("--target", help="A column, or a lone array's labels.  [default: as in training]")
@click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark of a table.")
@date_order_option
@click.option("--device", metavar="NAME", help="One that `rabbet info` lists.  [default: cpu]")
@click.option("--json", "as_json", is_flag=True, help="Print the scores as one JSON object.")
def evaluate(folder: str, data: str, device: str | None, as_json: bool, **reading: Any) -> None:
    """Score the model in DIR on DATA, which holds the true targets too."""
    scores = load(folder, device).evaluate(data, **reading)
    click.echo(json.dumps(scores) if as_json else "\n".join(score_lines(scores)))


def _each(scores: Mapping[str, float], prefix: str, form: str) -> str:
    own = [name for name in scores if name.startswith(prefix)]
    return ", ".join(f"{quoted(name.removeprefix(prefix))} {scores[name]:{form}}" for name in own)


def score_lines(scores: Mapping[str, float]) -> list[str]:
    """The main score beside a constant's, and then the others."""
    rows = f"on {counted(int(scores['test_rows']), 'row')}"
    if "test_rmse" in scores:
        baseline = f"always the mean: {scores['baseline_rmse']:,.6g}"
        explained = f", R2 {scores['test_r2']:.3f}" if "test_r2" in scores else ""
        each = _each(scores, "test_rmse_", ",.6g")
        return [
            f"Test RMSE: {scores['test_rmse']:,.6g} {rows} ({baseline})",
            f"MAE {scores['test_mae']:,.6g}{explained}{each and f'; RMSE of {each}'}",
        ]
    baseline = f"always the commonest class: {scores['baseline_accuracy']:.2%}"
    area = f", AUC {scores['test_auc']:.3f}" if "test_auc" in scores else ""
    lines = [f"Test accuracy: {scores['test_accuracy']:.2%}{area} {rows} ({baseline})"]
    if "test_log_loss" in scores:
        baseline = f"always the classes' shares: {scores['baseline_log_loss']:.4g}"
        each = _each(scores, "test_recall_", ".1%")
        lines.append(f"Log-loss: {scores['test_log_loss']:.4g} ({baseline})")
        lines.append(f"Mean recall: {scores['test_recall']:.1%}{each and f' ({each})'}")
    return lines
