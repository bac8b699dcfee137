"""Hooks for MkDocs: the README as the first page, the examples, and the API reference."""

import html
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
PARTS = ("nn", "optim", "data", "train", "distributed", "cudnn")
PACKAGES = ["rabbet", *(f"rabbet.{part}" for part in PARTS)]


def public_modules() -> dict[str, Any]:
    found = {}
    pending = [(name, importlib.import_module(name)) for name in PACKAGES]
    for name, module in pending:
        found[name] = module
        members = [(f"{name}.{member}", getattr(module, member)) for member in module.__all__]
        pending += [member for member in members if inspect.ismodule(member[1])]
    return dict(sorted(found.items()))


def signature(thing: Any) -> str:
    try:
        parameters = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return ""
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return re.sub(r"<[^<>]*>", "...", str(inspect.Signature(bare)))


def described(thing: Any) -> str:
    """A docstring as Markdown. Its line breaks are kept, since many list their arguments."""
    ours = isinstance(thing, property) or inspect.ismodule(thing)
    ours = ours or str(getattr(thing, "__module__", "")).startswith("rabbet")
    paragraphs = (inspect.getdoc(thing) or "").split("\n\n") if ours else []
    return "\n\n".join(map(_paragraph, paragraphs))


def _paragraph(text: str) -> str:
    if text.startswith((">>>", "    ")) or re.search(r"^\w+: .*\n", text + "\n" * ("\n" in text)):
        return f"```\n{text}\n```"
    parts = text.split("`")
    parts[::2] = [re.sub(r"([*_\[\]])", r"\\\1", html.escape(part, False)) for part in parts[::2]]
    return "`".join(parts)


def entries(module: Any) -> Iterator[str]:
    for name in sorted(module.__all__, key=str.lower):
        thing = getattr(module, name)
        if inspect.ismodule(thing):
            continue
        call = f"`{name}{signature(thing)}`" if callable(thing) else ""
        yield f"## `{name}`\n\n{call}\n\n{described(thing)}"
        for member, value in vars(thing).items() if inspect.isclass(thing) else ():
            value = getattr(value, "__func__", value)
            if member[0] != "_" and (inspect.isfunction(value) or isinstance(value, property)):
                yield f"**`{name}.{member}{signature(value)}`**\n\n{described(value)}"


def on_config(config: Any) -> None:
    config.nav.append({"Reference": [f"reference/{name}.md" for name in public_modules()]})


def on_files(files: Files, config: Any) -> None:
    pages = {"index.md": (ROOT / "README.md").read_text("utf-8").replace("](docs/", "](")}
    for name, module in public_modules().items():
        parts = [f"# {name}", described(module), *entries(module)]
        pages[f"reference/{name}.md"] = "\n\n".join(parts)
    for path in [*ROOT.glob("examples/*.py"), *ROOT.glob("benchmarks/*.py"), ROOT / "LICENSE"]:
        pages[path.relative_to(ROOT).as_posix()] = path.read_text("utf-8")
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(r"\]\(\.\./(examples|benchmarks)/", r"](\1/", markdown)
