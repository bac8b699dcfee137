"""Whether a traced function could have told one Parameter from another that is like it.

If not, one program serves them all, as for an update that is called on each of a model's weights.
Only plain things are known to hide no other name for a Parameter, so anything else counts as one.
"""

from collections.abc import Iterable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, SimpleNamespace

import numpy as np

from rabbet.arrays.core import Array
from rabbet.base.trees import Structure
from rabbet.jit.guards import checks
from rabbet.jit.guards.explorer import ATOMS
from rabbet.transforms.autodiff.owners import Owners

# What the function reads of these has guards of its own.
_OPEN = (FunctionType, ModuleType, CodeType, SimpleNamespace, dict, list)
_SHOW_ALL = (checks.Entry, checks.Item, checks.Cell, checks.Attribute, checks.Variable)
_BY_ADDRESS = {"id": id, "hash": hash}


def is_plain(thing: object) -> bool:
    """Whether it is a mere value, which refers to nothing else."""
    if type(thing) is tuple:
        return all(map(is_plain, thing))
    return type(thing) in (*ATOMS, Array) or issubclass(type(thing), np.dtype | np.number)


def _shows_no_parameter(thing: object) -> bool:
    if type(thing) is BuiltinFunctionType:
        return type(thing.__self__) is ModuleType and thing not in _BY_ADDRESS.values()
    return thing is checks.MISSING or type(thing) in _OPEN or is_plain(thing)


def reads_no_parameter(guards: Iterable[checks.Guard]) -> bool:
    return all(
        (isinstance(guard, _SHOW_ALL) or type(guard) in (checks.Contents, checks.Length))
        and not (type(guard.key) is str and guard.key in _BY_ADDRESS)
        and all(map(_shows_no_parameter, guard.expected))
        for guard in guards
    )


def names_owners(tree: Structure) -> bool:
    """Whether it has gradients that know their Parameters."""
    return isinstance(tree.extra, Owners) or any(map(names_owners, tree.children))
