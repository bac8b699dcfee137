"""`rabbet info`."""

import contextlib
import json
import platform
import warnings
from typing import Any

import click

import rabbet as rb
from rabbet.backends.cpu.target import (
    host_features,
    host_targets,
    selected_target,
    thread_count,
    what_is_lacking,
)
from rabbet.base import system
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
        "vector width": _vector_width(facts["vector_bits"], facts["target"]),
        "dot products": _dot_products(facts["features"], facts["features_used"]),
        "threads": facts["threads"],
        "core's caches": _caches(facts["core_cache_bytes"]),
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
    target = selected_target() if host_targets() else None
    host, cache = system.processor(), cache_folder()
    used = 0
    # Another process may be trimming the cache.
    with contextlib.suppress(OSError):
        used = sum(entry.stat().st_size for entry in cache.glob("*.code"))
    return {
        "version": rb.__version__,
        "processor": _processor(),
        "target": target.name if target else None,
        "vector_bits": 8 * target.vector_bytes if target else 0,
        "features": host_features(),
        "features_used": target.features if target else [],
        "threads": thread_count(),
        "core_cache_bytes": [host.first_cache, host.second_cache],
        "devices": list(map(str, rb.devices())),
        "cache": str(cache),
        "cache_bytes": used,
        "settings": {
            name: {"value": value, "source": source}
            for name, (value, source) in rb.config.describe().items()
        },
    }


def _processor() -> str:
    name = system.processor().name
    return f"{name} ({platform.machine()})" if name else platform.machine()


def _vector_width(bits: int, target: str | None) -> str:
    return f"{bits} bits ({target})" if target else f"none: {what_is_lacking()}"


def _caches(sizes: list[int]) -> str:
    known = [f"{size >> 10} kB at level {level}" for level, size in enumerate(sizes, 1) if size]
    return ", ".join(known) or "unknown"


def _dot_products(present: list[str], used: list[str]) -> str:
    return ", ".join(name if name in used else f"{name} (unused)" for name in present) or "none"


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return (", ".join(value) if isinstance(value, tuple) else str(value)) or "-"
