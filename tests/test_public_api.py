"""A released name or signature never goes. `python tests/test_public_api.py` records new ones."""

import inspect
from pathlib import Path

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


def test_no_recorded_name_has_gone_or_changed_its_signature():
    assert sorted(recorded() - lines()) == []


def test_every_public_name_is_recorded():
    assert sorted(lines() - recorded()) == []


def test_every_public_function_class_and_property_has_a_docstring():
    def lacks_one(name, thing):
        described = isinstance(thing, property) or (callable(thing) and public.is_ours(thing))
        # A layer's own docstring says what it computes.
        return described and not thing.__doc__ and not name.endswith((".forward", ".__call__"))

    assert [name for name, entry in everything() if lacks_one(name, entry.thing)] == []


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted(lines())), "utf-8", newline="\n")
