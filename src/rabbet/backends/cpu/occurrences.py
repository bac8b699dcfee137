"""Finding repeated keys with a hash table, by linear probing."""

from rabbet.backends.cpu.codegen.kernel import Job, generator
from rabbet.base.dtypes import int64, uint64
from rabbet.base.sizes import product
from rabbet.primitives.rows import first_occurrence
from rabbet.schedule.steps import Call

_GOLDEN = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio, for Fibonacci hashing
_SLOTS_PER_KEY = 4  # so that few probes collide, and their branch is predicted
_EMPTY = -1


@generator(first_occurrence)
def generate_first_occurrence(job: Job, call: Call) -> None:
    """A slot holds the place of the first key that came to it."""
    (keys,), (result,) = call.operands, call.results
    count = keys.shape[-1]
    k, capacity = job.kernel("first_occurrence"), count * _SLOTS_PER_KEY + 1
    row = k.tasks(product(keys.shape[:-1])) * count * int64.itemsize
    source, target = k.offset(k.at(keys), row), k.offset(k.at(result), row)
    slots, size = k.scratch(capacity * int64.itemsize), k.index(capacity)
    with k.loop(capacity) as each:
        k.store(slots, each, k.literal(_EMPTY, int64))
    with k.loop(count) as place:
        key = k.load(source, place, int64)
        fraction = (key.bitcast(uint64) * _GOLDEN) >> 32
        probe = k.variable(((fraction * size.bitcast(uint64)) >> 32).bitcast(int64))
        first = k.variable(k.index(place))
        with k.repeat():
            slot = k.get(probe)
            held = k.load(slots, slot, int64)
            owner = k.select(held < 0, k.index(place), held)
            k.store(slots, slot, owner)
            k.set(first, owner)
            k.leave_unless(~k.load(source, owner, int64).eq(key))
            k.set(probe, k.select(slot + 1 < size, slot + 1, 0))
        k.store(target, place, k.get(first))
