"""An array is a value behind a mutable handle."""

import copy
import operator
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from support.modes import assert_matches, compiled, eager, sample

import rabbet as rb

DERIVED = [
    lambda x: x[:],
    lambda x: x[1:],
    lambda x: x.T,
    lambda x: x.reshape(-1),
    lambda x: +x,
    lambda x: x.real,
    lambda x: x.astype(x.dtype),
    lambda x: rb.broadcast_to(x, (2, 3, 4)),
    lambda x: rb.concat([x]),
    lambda x: rb.pad(x, 0),
    lambda x: rb.einsum("ij", x),
    lambda x: x.at[...].set(x),
    lambda x: x.to_device("cpu"),
    rb.stop_gradient,
    copy.copy,
    copy.deepcopy,
]
WRITES = [
    lambda x: x.__setitem__((1, ...), 9.0),
    lambda x: x.__setitem__([1], rb.asarray(9.0)),
    lambda x: x.__iadd__(1),
    lambda x: x.__ipow__(2),
    lambda x: rb.copyto(x, 9),
    lambda x: x.fill(9),
]


@pytest.mark.parametrize("write", WRITES)
def test_a_write_changes_one_array_and_never_another(write):
    for derive in [*DERIVED, np.asarray, np.from_dlpack]:
        x = rb.asarray(sample((3, 4), "float64"))
        other = derive(x)
        source, before = np.array(x), np.array(other)
        write(x)
        assert np.array_equal(other, before)
        assert not np.array_equal(x, source)
    for derive in DERIVED[2:]:
        x = rb.asarray(source)
        write(derive(x))
        assert np.array_equal(x, source)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("borrow", [rb.from_dlpack, lambda a: rb.asarray(a, copy=False)])
def test_borrowed_memory_is_never_written(write, borrow):
    source = np.full((3, 4), 3.0)
    x = borrow(source)
    assert np.shares_memory(np.asarray(x), source)
    write(x)
    assert (source == 3).all() and (x != 3).any()


@pytest.mark.parametrize("write", WRITES[:3])
@pytest.mark.parametrize("rows", [3, 3000])
def test_the_buffer_is_reused_when_nothing_else_sees_it(write, rows):
    x = rb.zeros((rows, 4))
    address = np.asarray(x).ctypes.data
    write(x)
    assert np.asarray(x).ctypes.data == address


@pytest.mark.parametrize("mode", [eager, compiled])
@pytest.mark.parametrize(
    "write",
    [lambda w: w[0].__setitem__(1, 5), lambda w: rb.copyto(w[:1], 1), lambda w: w[0].sort()],
)
def test_assigning_into_a_slice_raises_and_names_the_remedy(mode, write):
    with pytest.raises(rb.StateError, match=r"W\[0, 1\] = 5.*\.copy\(\)"):
        mode(write, np.zeros((2, 2)))


@pytest.mark.parametrize("mode", [eager, compiled])
@pytest.mark.parametrize(
    "statement",
    [
        "w.T[0] = 5",
        "w.mT[:1] = 5",
        "w.T[0] += 5",
        "w.real[w == 3] = 5",
        "w.reshape(-1)[...] = w[0, 0]",
        "w[0].reshape(2, 1)[0] = 5",
        "xp.flip(w)[0, 0], other = 5, 6",
        "w.T.__setitem__(0, 5)",
        "w.ravel().fill(5)",
        "w.reshape(2, 2)[0] = 5",
        "w.squeeze()[0] = 5",
        "w.T.sort()",
        "xp.copyto(w.T, 5)",
        "xp.copyto(dst=w.T, src=5)",
    ],
)
def test_a_write_that_numpy_passes_through_a_view_is_not_lost_in_silence(mode, statement):
    data = np.array([[3.0, 2.0], [1.0, 0.0]])
    changed = data.copy()
    exec(statement, {"w": changed, "xp": np})
    assert not np.array_equal(changed, data)
    with pytest.raises(rb.StateError, match=r"would be lost.*W\[:, 0\] = 5"):
        mode(lambda w: exec(statement, {"w": w, "xp": rb}), data)


@pytest.mark.parametrize("mode", [eager, compiled])
@pytest.mark.parametrize(
    "write",
    [
        "{}[0] = 5",
        "{}[:1] += 5",
        "{}.__setitem__(0, 5)",
        "operator.setitem({}, 0, 5)",
        "{}.fill(5)",
        "{}.sort()",
        "xp.copyto({}, 5)",
    ],
)
@pytest.mark.parametrize(
    ("keep", "name"),
    [
        ("t = w.T", "t"),
        ("global t; t = w.T", "t"),
        ("t = w.T; closure = lambda: t", "t"),
        ("t = [w.T]", "t[0]"),
        ("t = SimpleNamespace(a=w.T)", "t.a"),
    ],
)
def test_an_array_can_be_written_whatever_keeps_it(mode, write, keep, name):
    def function(xp):
        names = {"xp": xp, "operator": operator, "SimpleNamespace": SimpleNamespace}
        exec(f"def f(w): {keep}; {write.format(name)}; return {name}", names)
        return names["f"]

    data = np.array([[3.0, 2.0], [1.0, 0.0]])
    assert_matches(mode(function(rb), data), function(np)(data.copy()))


def test_a_bad_write_to_an_array_that_nothing_keeps_gets_its_own_error():
    with pytest.raises(IndexError):
        rb.zeros(3).reshape(3, 1)[3] = 1


@pytest.mark.parametrize("mode", [eager, compiled])
def test_a_new_array_needs_no_name_to_be_written(mode):
    def tried(w):
        rb.copyto(rb.zeros((2, 2), rb.float32), w)
        rb.ones_like(w)[0] = 5
        return w

    assert_matches(mode(tried, np.eye(2)), np.eye(2))


@pytest.mark.parametrize("mode", [eager, compiled])
def test_augmented_item_assignment_and_copies_of_slices_work(mode):
    def function(w):
        alias, row = w, w[0].copy()
        w[0] += 1
        w[:, 1] *= 3
        row[0] = 7
        return alias, row

    assert [x.tolist() for x in mode(function, np.ones((2, 2)))] == [[[2, 6], [1, 3]], [7, 1]]


@pytest.mark.parametrize(
    ("write", "error"),
    [
        (lambda x: x.__iadd__(0.5), TypeError),
        (lambda x: x.__itruediv__(2), TypeError),
        (lambda x: x.__iadd__(rb.ones((2, 3), rb.int8)), ValueError),
        (lambda x: x.__iadd__(300), OverflowError),
        (lambda x: x.__setitem__(0, 300), OverflowError),
        (lambda x: x.__setitem__(..., [1, 2, 300]), OverflowError),
        (lambda x: x.__setitem__([0, 3], 9), IndexError),
        (lambda x: x.__setitem__(slice(2), [1, 2, 3]), ValueError),
        (lambda x: rb.copyto(x, np.ones(3)), TypeError),
        (lambda x: rb.copyto(x, np.ones(3, "int16"), casting="safe"), TypeError),
        (lambda x: rb.copyto(x, 1, casting="loose"), ValueError),
    ],
)
def test_a_write_that_raises_changes_nothing(write, error):
    x = rb.asarray([1, 2, 3], rb.int8)
    with pytest.raises(error):
        write(x)
    assert x.tolist() == [1, 2, 3]


@pytest.mark.parametrize("mode", [eager, compiled])
def test_copyto_gives_one_result_for_every_layout_and_byte_order(mode):
    data = sample((4, 4), "float64")
    sources = [data, np.asfortranarray(data), data.astype(">f8"), data.repeat(2, 1)[:, ::2]]

    def function(dense):
        targets = [t for _ in sources for t in (dense.copy(), dense.T, rb.flip(dense))]
        for target, source in zip(targets, sources * 3):
            rb.copyto(target, source)
        return targets

    assert_matches(mode(function, np.zeros((4, 4), "float16")), [data.astype("float16")] * 12)


@pytest.mark.parametrize("casting", ["no", "equiv", "safe", "same_kind", "unsafe"])
def test_copyto_allows_the_casts_that_numpy_does(casting):
    names = ["bool", "int8", "uint8", "int64", "float16", "float64"]
    for target in names:
        for source in [*[np.ones(2, name) for name in names], np.ones(2, ">f8"), True, 1, 1.0]:
            expected, actual = np.zeros(2, target), rb.zeros(2, target)
            # Under "no" a Python number takes any width of its kind, which NumPy 2.6 refuses.
            rule = "safe" if casting == "no" and type(source) in (int, float) else casting
            try:
                np.copyto(expected, source, rule)
            except TypeError:
                with pytest.raises(TypeError, match="cannot cast"):
                    rb.copyto(actual, source, casting)
            else:
                rb.copyto(actual, source, casting)
            assert_matches(actual, expected)


def test_copyto_reads_all_of_an_overlapping_source_first():
    x = rb.arange(4)
    rb.copyto(x, x[::-1])
    rb.copyto(x, np.asarray(x)[::-1], where=[True, True, False, True])
    assert x.tolist() == [0, 1, 1, 3]


def test_asarray_copies_foreign_data_and_keeps_its_own_arrays():
    source = np.zeros(2)
    x = rb.asarray(source)
    source[0] = 1
    assert not x.any()
    assert rb.asarray(x, copy=False) is x is not rb.asarray(x, copy=True)
    with pytest.raises(ValueError, match="copy"):
        rb.asarray(source, rb.float32, copy=False)


def test_arrays_survive_pickling():
    x = rb.asarray([[1.5, 2]], rb.bfloat16)
    assert_matches(pickle.loads(pickle.dumps(x.T)), np.asarray(x).T)
