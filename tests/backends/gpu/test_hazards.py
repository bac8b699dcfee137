"""The order that launches must keep, against a comparison of every pair."""

import itertools
import random

from rabbet.backends.gpu.hazards import Access, Hazards


def conflict(a, b):
    overlap = a.resource == b.resource and max(a.start, b.start) < min(a.stop, b.stop)
    return overlap and (a.writes or b.writes)


def test_a_launch_waits_for_all_that_it_conflicts_with_and_for_nothing_twice():
    rng = random.Random(0)

    def access():
        start = rng.randrange(12)
        return Access(rng.choice("ab"), rng.random() < 0.3, start, start + rng.randint(1, 4))

    for _ in range(100):
        hazards, launches, ancestors = Hazards(), [], []
        for _ in range(20):
            accesses = [access() for _ in range(rng.randint(0, 3))]
            rivals = {
                n
                for n, earlier in enumerate(launches)
                if any(itertools.starmap(conflict, itertools.product(earlier, accesses)))
            }
            indirect = set().union(*[ancestors[n] for n in rivals])
            assert sorted(hazards.add(accesses)) == sorted(rivals - indirect)
            launches.append(accesses)
            ancestors.append(rivals | indirect)
