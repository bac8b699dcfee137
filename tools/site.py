"""Hooks for MkDocs: the README as the first page, the examples, and the API reference."""

import html
import inspect
import re
import sys
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))

from support import public  # noqa: E402


def described(thing: Any) -> str:
    """A docstring as Markdown, or what a constant is."""
    if isinstance(thing, np.dtype):
        return f"The dtype `{thing}`, which is NumPy's object."
    if isinstance(thing, float | str | None):
        return f"`{thing!r}`"
    if inspect.isclass(thing) and not public.is_ours(thing):
        return f"The class `{thing.__module__}.{thing.__name__}`."
    if isinstance(thing, property) or inspect.ismodule(thing) or public.is_ours(thing):
        return "\n\n".join(map(_paragraph, inspect.cleandoc(thing.__doc__ or "").split("\n\n")))
    return ""


def _paragraph(text: str) -> str:
    if text.startswith((">>>", "    ")):
        return f"```\n{textwrap.dedent(text)}\n```"
    parts = text.split("`")
    parts[::2] = [re.sub(r"([*_\[\]])", r"\\\1", html.escape(part, False)) for part in parts[::2]]
    text = re.sub(r"`docs/(\w+\.md)`", r"[The manual](../\1)", "`".join(parts))
    arguments = re.compile(r"^([\w\\]+): ", re.MULTILINE)
    if arguments.match(text) and len(arguments.findall(text)) > 1:
        return arguments.sub(r"- \1: ", text)
    return text


def section(entry: public.Entry) -> str:
    name, thing, is_member = entry
    call = public.signature(thing)
    if is_member:
        title = f"{name.removesuffix('.__call__')}{call}"
        text = described(thing) if callable(thing) or isinstance(thing, property) else ""
        return f"**`{title}`**\n\n{text}"
    parts = [f"## `{name}`", f"`{name}{call}`" if call else "", described(thing)]
    if inspect.isclass(thing) and public.is_ours(thing) and (bases := public.bases(thing)):
        parts.append(f"A subclass of {' and '.join(f'`{base.__name__}`' for base in bases)}.")
    return "\n\n".join(filter(None, parts))


def reference(name: str, module: Any) -> str:
    return "\n\n".join(
        [f"# {name}", described(module), *map(section, public.entries(name, module))]
    )


def on_config(config: Any) -> None:
    config.nav.append({"Reference": [{name: f"reference/{name}.md"} for name in public.modules()]})


def on_files(files: Files, config: Any) -> None:
    pages = {"index.md": (ROOT / "README.md").read_text("utf-8").replace("](docs/", "](")}
    for name, module in public.modules().items():
        pages[f"reference/{name}.md"] = reference(name, module)
    for path in [*ROOT.glob("examples/*.py"), *ROOT.glob("benchmarks/*.py"), ROOT / "LICENSE"]:
        pages[path.relative_to(ROOT).as_posix()] = path.read_text("utf-8")
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(r"\]\(\.\./(examples|benchmarks)/", r"](\1/", markdown)
