"""Random numbers with NumPy's names: counter-based, and the same stream eager and compiled."""

from rabbet.arrays.random import (
    Generator,
    categorical,
    choice,
    default_rng,
    exponential,
    get_state,
    gumbel,
    integers,
    normal,
    permutation,
    random,
    seed,
    set_state,
    shuffle,
    standard_normal,
    uniform,
)

__all__ = [
    "Generator",
    "categorical",
    "choice",
    "default_rng",
    "exponential",
    "get_state",
    "gumbel",
    "integers",
    "normal",
    "permutation",
    "random",
    "seed",
    "set_state",
    "shuffle",
    "standard_normal",
    "uniform",
]
