"""The processor that the cost model assumes. What differs between targets is in their `Target`.

No result depends on these numbers, only speed.
"""

# Hardware figures.
LANES = 16  # float32 elements in a vector of AVX-512, the widest target
FEWEST_LANES = 4  # and of NEON, the narrowest
FIRST_CACHE = 32 << 10  # bytes of a core's first-level data cache, on AMD Zen 3
LAST_CACHE = 32 << 20  # bytes of the third-level cache, likewise

# Chosen, not measured. These are in additions of one lane:
STARTING = 64  # one more stack, or one more kernel on a few elements
STACKED_BYTE = 3  # written and later read back; twice that beyond the first-level cache
WEIGHT_FETCH = 24  # for each element of a weight that one step's few rows are multiplied by
THREAD_BARRIER = 1 << 18  # threads that share out a batch wait for each other
# These are in cycles:
WORTH_SHARING = 12_000  # handing out tasks, and moving their data between cores
EACH_THREAD = 400  # more, since threads report their ends one after another
VECTOR_OPERATION = 0.5
GATHERED_LANE, SCATTERED_LANE, TRANSPOSED_LANE = 1.5, 3, 0.25  # where memory is not consecutive
ACROSS_LANES = 6  # reducing a vector to one number
CACHED_BYTE, UNCACHED_BYTE = 1 / 32, 1 / 16  # streamed from the second-level cache, or from beyond
