"""Counter-based random bits: Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011)."""

import numpy as np

from rabbet.base import dtypes
from rabbet.primitives.pointwise import Elementwise

ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
KEY_PARITY = 0x1BD11BDA
# NumPy takes longer over a Python number than over the shift itself.
_SHIFTS = [np.array(count, np.uint32) for count in range(32)]
_CHUNK = 1 << 15  # a hundred passes over each chunk, which therefore has to stay in cache


def _words(number: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return number.astype(np.uint32), (number >> 32).astype(np.uint32)


def _encrypt(key: np.ndarray, counter: np.ndarray) -> np.ndarray:
    low, high = _words(key)
    schedule = (low, high, low ^ high ^ KEY_PARITY)
    x, y = _words(counter)
    x += low
    y += high
    for group in range(1, 6):
        for rotation in ROTATIONS[(group - 1) % 2]:
            x += y
            carried = y >> _SHIFTS[32 - rotation]
            y <<= _SHIFTS[rotation]
            y |= carried
            y ^= x
        x += schedule[group % 3]
        y += schedule[(group + 1) % 3] + group
    return x | (y.astype(np.uint64) << 32)


def _threefry(key: np.ndarray, counter: np.ndarray) -> np.ndarray:
    keys, counters = key.reshape(-1), counter.reshape(-1)
    bits = np.empty(counters.size, np.uint64)
    for start in range(0, bits.size, _CHUNK):
        part = slice(start, start + _CHUNK)
        bits[part] = _encrypt(keys[part] if keys.strides[0] else keys[:1], counters[part])
    return bits.reshape(counter.shape)


# (key, counter) -> bits. The low half of each uint64 is the cipher's word 0.
threefry = Elementwise("threefry", frozenset({dtypes.uint64}), _threefry, cost=80)
