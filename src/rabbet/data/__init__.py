"""Reads users' files into datasets, and cuts those into batches. It needs only NumPy."""

from rabbet.data.augment import Augment
from rabbet.data.columns import Feature
from rabbet.data.dataset import Dataset
from rabbet.data.encoder import Encoder
from rabbet.data.errors import DataError, DataWarning
from rabbet.data.idx import read_idx
from rabbet.data.loader import Batch, Loader
from rabbet.data.loading import Splits, load
from rabbet.data.npy import read_npy, read_npz

__all__ = [
    "Augment",
    "Batch",
    "DataError",
    "DataWarning",
    "Dataset",
    "Encoder",
    "Feature",
    "Loader",
    "Splits",
    "load",
    "read_idx",
    "read_npy",
    "read_npz",
]
