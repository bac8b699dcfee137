"""`rabbet info`."""

import contextlib
import json
import platform
import warnings
from typing import Any

import click

import rabbet as rb
from rabbet.backends.cpu.target import first_processor, host_features, selected_target, thread_count
from rabbet.base.errors import RabbetWarning
from rabbet.base.settings import unknown_variables
from rabbet.jit.store import cache_folder


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def info(as_json: bool) -> None:
    """Show the processor, the devices, the cache, and where each setting came from."""
    facts = _facts()
    for name, hint in unknown_variables().items():
        warnings.warn(f"{name} is not a setting. {hint}", RabbetWarning, stacklevel=1)
    if as_json:
        click.echo(json.dumps(facts, default=str))
        return
    rows = {
        "version": f"Rabbet {facts['version']} on Python {platform.python_version()}",
        "processor": facts["processor"],
        "vector width": f"{facts['vector_bits']} bits ({facts['target']})",
        "dot products": _dot_products(facts["features"], facts["features_used"]),
        "threads": facts["threads"],
        "devices": ", ".join(facts["devices"]),
        "cache": f"{facts['cache']} ({facts['cache_bytes'] / 2**20:.1f} MB used)",
    }
    for name, value in rows.items():
        click.echo(f"{name:<17}{value}")
    values = {name: _shown(each["value"]) for name, each in facts["settings"].items()}
    width = max(map(len, values.values())) + 2
    click.echo(f"\n{'setting':<17}{'value':<{width}}from")
    for name, value in values.items():
        click.echo(f"{name:<17}{value:<{width}}{facts['settings'][name]['source']}")


def _facts() -> dict[str, Any]:
    target, cache = selected_target(), cache_folder()
    used = 0
    # Another process may be trimming the cache.
    with contextlib.suppress(OSError):
        used = sum(entry.stat().st_size for entry in cache.glob("*.code"))
    return {
        "version": rb.__version__,
        "processor": _processor(),
        "target": target.name,
        "vector_bits": 8 * target.vector_bytes,
        "features": host_features(),
        "features_used": target.features,
        "threads": thread_count(),
        "devices": list(map(str, rb.devices())),
        "cache": str(cache),
        "cache_bytes": used,
        "settings": {
            name: {"value": value, "source": source}
            for name, (value, source) in rb.config.describe().items()
        },
    }


def _processor() -> str:
    name = first_processor().get("model name")
    return f"{name} ({platform.machine()})" if name else platform.machine()


def _dot_products(present: list[str], used: list[str]) -> str:
    return ", ".join(name if name in used else f"{name} (unused)" for name in present) or "none"


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return (", ".join(value) if isinstance(value, tuple) else str(value)) or "-"
