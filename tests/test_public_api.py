"""A released name or signature never goes. `python tests/test_public_api.py` records new ones."""

import ast
import inspect
from itertools import repeat
from pathlib import Path

import pytest
from support import public

from rabbet.cli.program import command as program

RECORD = Path(__file__).with_name("public_api.txt")


def everything():
    for name, module in public.modules().items():
        for entry in public.entries(name, module):
            yield f"{name}.{entry.name}", entry


def lines():
    """A line for each name with its signature, each base of a class, and each command's option."""
    found = set()
    for name, (_, thing, _) in everything():
        found.add(name + public.signature(thing))
        if inspect.isclass(thing) and public.is_ours(thing):
            found |= {f"{name} is a {base.__name__}" for base in public.bases(thing)}
    for name, command in program.commands.items():
        options = [option for each in command.params for option in each.opts + each.secondary_opts]
        found |= {f"$ rabbet {name} {option}" for option in options}
    return found


def recorded():
    return set(RECORD.read_text("utf-8").splitlines())


def signature_in(line):
    """The parameters of a recorded line, with each default as its text."""
    given = ast.parse(f"def f{line[line.index('(') :]}: ...").body[0].args
    positional, kinds = given.posonlyargs + given.args, inspect.Parameter
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    return [
        (each.arg, kind, default and ast.unparse(default))
        for each, kind, default in [
            *zip(given.posonlyargs, repeat(kinds.POSITIONAL_ONLY), defaults),
            *zip(
                given.args, repeat(kinds.POSITIONAL_OR_KEYWORD), defaults[len(given.posonlyargs) :]
            ),
            (given.vararg, kinds.VAR_POSITIONAL, None),
            *zip(given.kwonlyargs, repeat(kinds.KEYWORD_ONLY), given.kw_defaults),
            (given.kwarg, kinds.VAR_KEYWORD, None),
        ]
        if each
    ]


def extends(new, old):
    """Whether the line `new` is `old` with further keyword-only parameters that have defaults."""
    if "(" not in old or not new.startswith(old[: old.index("(") + 1]):
        return False
    before = signature_in(old)
    return before == [
        (name, kind, default)
        for name, kind, default in signature_in(new)
        if (name, kind, default) in before or kind != inspect.Parameter.KEYWORD_ONLY or not default
    ]


@pytest.mark.parametrize(
    ("new", "holds"),
    [
        ("f(a, b=1, *, c=2, d=None)", True),
        ("f(a, b=1, *, d=3, c=2)", True),
        ("f(a, b=1, *, c=2, d)", False),
        ("f(a, d=0, b=1, *, c=2)", False),
        ("f(a, b=1, *, c=3)", False),
        ("f(a, /, b=1, *, c=2)", False),
        ("f(a, b=1)", False),
        ("g(a, b=1, *, c=2)", False),
    ],
)
def test_a_signature_may_gain_only_optional_keywords(new, holds):
    assert extends(new, "f(a, b=1, *, c=2)") is holds


def test_no_recorded_name_has_gone_or_changed_its_signature():
    now = lines()
    assert [old for old in sorted(recorded() - now) if not any(extends(n, old) for n in now)] == []


def test_every_public_name_is_recorded():
    assert sorted(lines() - recorded()) == []


def test_every_public_function_class_and_property_has_a_docstring():
    def lacks_one(name, thing):
        described = isinstance(thing, property) or (callable(thing) and public.is_ours(thing))
        # A layer's own docstring says what it computes.
        return described and not thing.__doc__ and not name.endswith((".forward", ".__call__"))

    assert [name for name, entry in everything() if lacks_one(name, entry.thing)] == []


if __name__ == "__main__":
    whole = sorted(recorded() | lines())
    RECORD.write_text("".join(f"{line}\n" for line in whole), "utf-8", newline="\n")
