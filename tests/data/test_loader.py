import threading

import numpy as np
import pytest

from rabbet.data import Augment, DataError, Dataset, Loader

NUMBERS = Dataset(np.arange(50), np.arange(50) % 5)
IMAGES = np.random.default_rng(0).integers(0, 255, (64, 2, 6, 7), np.uint8)


def order(loader, epoch=0, start=0):
    return np.concatenate([batch.inputs for batch in loader.batches(epoch, start)]).tolist()


def test_an_epoch_gives_each_row_once_with_its_target_and_keeps_the_short_batch():
    batches = list(Loader(NUMBERS, np.int8(16)))
    assert [len(inputs) for inputs, _ in batches] == [16, 16, 16, 2]
    inputs, targets = map(np.concatenate, zip(*batches))
    assert sorted(inputs) == list(range(50)) and (inputs % 5 == targets).all()


def test_the_order_depends_on_the_seed_and_the_epoch_alone():
    first = order(Loader(NUMBERS, 8, seed=1), 3)
    assert first == order(Loader(NUMBERS, 5, seed=1, prefetch=3), 3)
    assert first[16:] == order(Loader(NUMBERS, 8, seed=1), 3, start=2)
    assert order(Loader(NUMBERS, 8, seed=2), 3) != first != order(Loader(NUMBERS, 8, seed=1), 4)


def test_a_batch_below_the_least_size_joins_the_one_before():
    assert [batch.size for batch in Loader(NUMBERS, 7, min_size=2).batches()] == [7] * 6 + [8]


def test_padded_batches_share_one_shape():
    batches = list(Loader(NUMBERS, 16, pad=True).batches())
    assert {batch.inputs.shape for batch in batches} == {(16,)} and batches[-1].size == 2


def test_an_abandoned_pass_leaves_no_thread():
    for _ in Loader(NUMBERS, 2, prefetch=2):
        break
    assert not [thread for thread in threading.enumerate() if "prefetch" in thread.name]


def test_a_split_keeps_each_class_in_proportion():
    rest, held = NUMBERS.split(0.2, seed=3)
    assert np.bincount(held.targets).tolist() == [2] * 5
    assert sorted(order(Loader(rest, 9)) + order(Loader(held, 9))) == list(range(50))


def test_targets_of_another_length_are_refused():
    with pytest.raises(DataError, match="3 rows of inputs"):
        Dataset(np.zeros((3, 2)), np.zeros(4))


def test_flips_mirror_about_half_of_the_images():
    changed = Augment(flip=True)(IMAGES, np.arange(64), 0, 0)
    same, mirrored = ((changed == x).all(axis=(1, 2, 3)) for x in (IMAGES, IMAGES[..., ::-1]))
    assert (same ^ mirrored).all() and 20 < same.sum() < 44


def test_crops_are_windows_of_the_padded_image_at_every_place():
    changed = Augment(crop=1)(IMAGES, np.arange(64), 0, 0)
    padded = np.pad(IMAGES, ((0, 0), (0, 0), (1, 1), (1, 1)), mode="edge")
    windows = [padded[..., top : top + 6, left : left + 7] for top, left in np.ndindex(3, 3)]
    matches = np.array([(changed == window).all(axis=(1, 2, 3)) for window in windows])
    assert matches.any(axis=0).all() and matches.any(axis=1).all()


def test_augmentation_is_keyed_by_the_row_and_not_by_its_batch():
    augment, rows = Augment(flip=True, crop=2), np.arange(64)
    whole = augment(IMAGES, rows, 5, 1)
    np.testing.assert_array_equal(augment(IMAGES[40:], rows[40:], 5, 1), whole[40:])
    assert (augment(IMAGES, rows, 5, 2) != whole).any()
