"""Seeded damage to the bytes of a file."""

import random

_SPLICES = [
    *(b"\0", b"\xff" * 4, b"\x7f\xff\xff\xff", b"\0" * 8, b"\n", b"\r", b'"', b",", b";", b"\t"),
    *(b"-1", b"0", b"1e999", b"nan", b"9" * 25, b"1,234", b"()", b"[]", b"{}", b"%", b"true", b"."),
]


def mutants(original, count, seed=0):
    """`count` copies with a few cuts, repeats, flipped bits or odd values, often near the start."""
    rng = random.Random(seed)
    for _ in range(count):
        data = bytearray(original)
        for _ in range(rng.choice([1, 1, 2, 4])):
            at = rng.randrange(min(len(data), rng.choice([24, 200, len(data), len(data)])) or 1)
            splice, span = rng.choice(_SPLICES), rng.choice([1, 2, 8, 40])
            match rng.randrange(8):
                case 0:
                    del data[at:]
                case 1:
                    del data[at : at + span]
                case 2:
                    data[at:at] = data[at : at + span]
                case 3:
                    data[at:at] = splice
                case 4 | 5:
                    data[at : at + len(splice)] = splice
                case _ if data:
                    data[at] ^= 1 << rng.randrange(8)
        yield bytes(data)
