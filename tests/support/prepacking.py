"""Seeing what is prepacked, and when."""

import re

import numpy as np

import rabbet as rb


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def kept_bytes(function, *args):
    found = re.search(r"kept between calls: (\d+) bytes", rb.explain(function, *args))
    return int(found[1]) if found else 0
