"""A recipe's table of `type` and arguments, as a call of one of Rabbet's classes."""

import difflib
import inspect
from collections.abc import Collection, Mapping
from typing import Any

from rabbet.data.errors import quoted, suggestion
from rabbet.train.errors import RecipeError

# What other libraries call these keys.
_OTHER_NAMES = {"learning_rate": "lr", "name": "type", "dim": "axis", "epsilon": "eps"}


def class_name(place: str, given: object, known: Collection[str]) -> str:
    """The known name that `given` spells, in any letter case."""
    names = {name.casefold(): name for name in known}
    if not isinstance(given, str) or given.casefold() not in names:
        raise RecipeError(f"{place} cannot be {quoted(given)}. {suggestion(str(given), known)}")
    return names[given.casefold()]


def parameters_of(kind: Any, left_out: Collection[str] = ()) -> dict[str, inspect.Parameter]:
    """The arguments that a class takes by name."""
    parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]
    return {
        each.name: each
        for each in parameters
        if each.name not in left_out and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }


def check_keys(place: str, given: Mapping[str, Any], known: Collection[str]) -> None:
    for key in given:
        if key != "type" and key not in known:
            keys = ["type", *known]
            other = difflib.get_close_matches(key, _OTHER_NAMES, 1, 0.8)
            meant = _OTHER_NAMES[other[0]] if other else key
            hint = suggestion(meant if meant in keys else key, keys)
            raise RecipeError(f"{place} has no key {quoted(key)}. {hint}")


def built(place: str, kind: Any, given: Mapping[str, Any], *first: Any) -> Any:
    """An instance of `kind`. Its refusal of a value becomes an error that says where that is."""
    arguments = {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in given.items()
        if key != "type"
    }
    for key, parameter in parameters_of(kind).items():
        # The class would take the text "false" for true.
        if isinstance(parameter.default, bool) and type(given.get(key, True)) is not bool:
            raise RecipeError(f"{place}: {key} must be true or false, without quotation marks.")
    try:
        return kind(*first, **arguments)
    except (ValueError, TypeError, OverflowError) as error:
        raise RecipeError(f"{place}: {error}") from None
