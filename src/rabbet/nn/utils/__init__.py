"""Weight and spectral norm, other reparametrisations, and padding of sequences."""

from rabbet.nn.utils import parametrizations, parametrize, rnn
from rabbet.nn.utils.norms import (
    remove_spectral_norm,
    remove_weight_norm,
    spectral_norm,
    weight_norm,
)

__all__ = [
    "parametrizations",
    "parametrize",
    "remove_spectral_norm",
    "remove_weight_norm",
    "rnn",
    "spectral_norm",
    "weight_norm",
]
