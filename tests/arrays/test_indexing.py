"""Random keys of every kind, against NumPy."""

import numpy as np
import pytest
from support.modes import MODES, assert_matches, compiled, eager, sample

import rabbet as rb
from rabbet.base import dtypes

UFUNCS = {"add": np.add, "multiply": np.multiply, "min": np.minimum, "max": np.maximum}


def random_part(rng, shape):
    def bound():
        return None if rng.random() < 0.4 else int(rng.integers(-6, 7))

    indices = rng.integers(-2, 2, [(), (2,), (1,), (3, 1), (0,)][rng.integers(5)])
    first = rng.integers(len(shape))
    parts = [
        int(rng.integers(-3, 3)),
        np.int8(rng.integers(-2, 2)),
        slice(None),
        slice(bound(), bound(), bound() or None),
        slice(bound(), bound(), bound() or None),
        None,
        ...,
        indices,
        abs(indices).astype(np.uint8),
        indices.tolist(),
        rng.random(shape[first : first + rng.integers(1, 3)]) < 0.6,
        bool(rng.random() < 0.8),
    ]
    return parts[rng.integers(len(parts))]


def cases(count, seed):
    """An array, a key that NumPy takes for it, and an update."""
    rng = np.random.default_rng(seed)
    while count:
        x = sample([(4,), (3, 4), (2, 3, 4), (3, 2, 3, 2)][rng.integers(4)], "float32", count)
        key = tuple(random_part(rng, x.shape) for _ in range(rng.integers(5)))
        try:
            shape = x[key].shape
        except IndexError:
            with pytest.raises(IndexError):
                rb.asarray(x)[key]
            continue
        count -= 1
        yield x, key, sample(shape[rng.integers(len(shape) + 1) :], "float32", count + 999)


def results(key, x, update):
    assigned, added = x.copy(), x.copy()
    assigned[key] = update
    added[key] += update
    if isinstance(x, rb.Array):
        combined = [getattr(x.at[key], name)(update) for name in UFUNCS]
        return x[key], assigned, x.at[key].set(update), added, combined, x
    places, combined = np.arange(x.size).reshape(x.shape)[key], []
    for ufunc in UFUNCS.values():
        combined.append(x.copy())
        ufunc.at(
            combined[-1].ravel(), places.ravel(), np.broadcast_to(update, places.shape).ravel()
        )
    return x[key], assigned, assigned, added, combined, x


@pytest.mark.filterwarnings("error::DeprecationWarning")
@pytest.mark.parametrize(
    ("mode", "count"),
    [(eager, 400), (compiled, 25), *[pytest.param(m, 1500, marks=pytest.mark.full) for m in MODES]],
)
def test_reading_assigning_and_at_agree_with_numpy(mode, count):
    for x, key, update in cases(count, count):
        actual = mode(lambda x, update, key=key: results(key, x, update), x, update)
        assert_matches(actual, results(key, x, update), repr(key))


@pytest.mark.parametrize("mode", MODES)
def test_indices_that_broadcast_to_nothing_are_not_checked(mode):
    x, far, none = np.ones((2, 2)), np.array([9]), np.zeros(0, int)
    actual = mode(lambda x, i, j: (x[i, j], x[i, False], x.at[i, j].add(1)), x, far, none)
    assert_matches(actual, (x[far, none], x[far, False], x))


@pytest.mark.parametrize("count", [25, pytest.param(1000, marks=pytest.mark.full)])
def test_indices_may_be_known_only_at_run_time(count):
    for x, key, update in cases(count, 1):
        data = {i: p for i, p in enumerate(key) if isinstance(p, np.ndarray) and p.dtype != bool}

        def function(x, update, data, key=key):
            return results(tuple(data.get(i, part) for i, part in enumerate(key)), x, update)

        assert_matches(rb.jit(function)(x, update, data), results(key, x, update), repr(key))


def test_gradients_of_indexing_count_each_use_and_only_the_last_write():
    for x, key, update in cases(150, 2):
        places = np.arange(x.size).reshape(x.shape)[key]
        uses = np.bincount(places.ravel(), minlength=x.size).reshape(x.shape).astype("float32")
        assert_matches(rb.grad(lambda x, key=key: x[key].sum())(x), uses, repr(key))
        of_x, of_update = rb.grad(lambda x, u, key=key: x.at[key].set(u).sum(), (0, 1))(x, update)
        assert_matches(of_x, (uses == 0).astype("float32"), repr(key))
        assert of_update.sum() == np.count_nonzero(uses)


@pytest.mark.parametrize("mode", [eager, compiled])
def test_of_duplicate_indices_the_last_wins_and_gets_the_gradient(mode):
    def function(update):
        result = rb.zeros(2).at[[1, 0, 1]].set(update)
        return result.sum(), result

    gradient, result = mode(rb.grad(function, has_aux=True), np.array([1.0, 2, 3]))
    assert (result.tolist(), gradient.tolist()) == ([2, 3], [0, 1, 1])


@pytest.mark.parametrize("dtype", sorted(dtype.name for dtype in dtypes.ALL))
def test_every_dtype_can_be_written_through_a_traced_mask_or_index(dtype):
    def function(x, columns):
        x[:, columns] = 1
        x[x == 0] = x[0, 1]
        return x

    x = np.array([[0, 0, 0]], dtype)
    assert_matches(compiled(function, x, np.array([1, 1])), np.ones_like(x))


@pytest.mark.parametrize("mode", [eager, compiled])
@pytest.mark.parametrize(
    "index", [np.int8(3), np.int64(-4), np.uint64(2**64 - 1), np.int64(2**32), np.int64(-(2**63))]
)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i],
        lambda x, i: x.at[i].add(1),
        lambda x, i: (x.take(i), x)[1],
    ],
)
def test_an_index_out_of_range_raises_with_its_value(mode, index, function):
    with pytest.raises(IndexError, match=f"index {index} .* size 3"):
        mode(function, np.zeros(3), np.array([0, index], index.dtype))


@pytest.mark.parametrize("key", [1.0, [0.5], "a", (..., ...), (0, 0, 0), np.ones(3, bool), 2**70])
def test_a_key_that_is_not_valid_raises_index_error(key):
    with pytest.raises(IndexError):
        rb.zeros((2, 2))[key]
