import gzip
import struct
import tracemalloc

import h5py
import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits
from support.samples import (
    everything,
    idx_bytes,
    stripes,
    write_idx_folder,
    write_neon,
    write_pictures,
)

from rabbet.data import DataError, DataWarning, Loader, load, read_idx, read_npy
from rabbet.data.loading import DIGITS


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_the_shipped_digits_are_scikit_learns_rows_with_their_credit():
    digits = load_digits()
    np.testing.assert_array_equal(read_idx(DIGITS / "images-idx3-ubyte.gz"), digits.images)
    np.testing.assert_array_equal(read_idx(DIGITS / "labels-idx1-ubyte.gz"), digits.target)
    credit = (DIGITS / "README.md").read_text(encoding="utf-8")
    assert all(words in credit for words in ("Alpaydin", "Kaynak", "CC BY 4.0"))
    splits = load()
    assert (len(splits.train), len(splits.test)) == (1438, 359)


@pytest.mark.parametrize("dtype", ["u1", "i1", "i2", "i4", "f4", "f8"])
def test_idx_holds_every_dtype(tmp_path, dtype):
    array = np.arange(24).astype(dtype).reshape(2, 3, 4)
    (tmp_path / "a").write_bytes(idx_bytes(array))
    np.testing.assert_array_equal(read_idx(tmp_path / "a"), array, strict=True)


@pytest.mark.parametrize("zipped", [False, True])
def test_an_idx_folder_keeps_its_own_split(tmp_path, zipped):
    splits = load(write_idx_folder(tmp_path, zipped=zipped))
    images, labels = stripes(21, seed=1)
    assert len(splits.train) == 60
    np.testing.assert_equal(everything(splits.test), (images[:, None], labels))


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("train-images-idx3-ubyte.gz", lambda old: old[:-40], "truncated"),
        ("train-images-idx3-ubyte.gz", lambda old: b"<html>", "not an idx file"),
        ("t10k-labels-idx1-ubyte.gz", lambda old: idx_bytes(np.zeros(5, "u1")), r"shape \(5,\)"),
        ("t10k-labels-idx1-ubyte.gz", lambda old: b"", "empty"),
    ],
)
def test_a_broken_idx_file_is_named_with_its_cause(tmp_path, name, change, words):
    path = write_idx_folder(tmp_path) / name
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(DataError, match=f"{name}.*{words}"):
        load(tmp_path)


def test_a_header_that_claims_too_much_is_refused_before_allocating(tmp_path):
    claim = struct.pack(">xxBB3I", 8, 3, 10**6, 1000, 1000) + bytes(100)
    (tmp_path / "a.idx").write_bytes(claim)
    (tmp_path / "a.idx.gz").write_bytes(gzip.compress(claim))
    with open(tmp_path / "a.npy", "wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
        np.lib.format.write_array_header_1_0(file, header)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("input", (10**9, 1000), "f4", chunks=(10, 1000))

    def refuse_all():
        for path in tmp_path.iterdir():
            with pytest.raises(DataError, match=f"{path.name}.*claims"):
                load(path)

    assert peak_bytes(refuse_all) < 2**20


def test_pickles_are_never_loaded(tmp_path):
    np.save(tmp_path / "x.npy", np.array([{}], object))
    np.savez(tmp_path / "both.npz", x=np.array([{}], object))
    for name in ("x.npy", "both.npz"):
        with pytest.raises(DataError, match="pickled"):
            load(tmp_path / name)


def test_npy_in_any_byte_or_axis_order_reads_as_numpy_does(tmp_path):
    array = np.asfortranarray(np.arange(24, dtype=">f4").reshape(2, 3, 4))
    np.save(tmp_path / "a.npy", array)
    np.testing.assert_array_equal(read_npy(tmp_path / "a.npy"), array)


def test_every_container_of_arrays_gives_the_same_rows(tmp_path):
    images, labels = stripes(60)
    np.savez(tmp_path / "named.npz", X=images, y=np.eye(3)[labels])
    np.savez_compressed(tmp_path / "bare.npz", images, labels)
    np.save(tmp_path / "images.npy", images[..., None])
    np.save(tmp_path / "labels.npy", labels)
    expected = everything(load((images, labels)).train)
    for splits in (
        load(tmp_path / "named.npz"),
        load(tmp_path / "bare.npz"),
        load(tmp_path),
        load(tmp_path / "images.npy", target=str(tmp_path / "labels.npy")),
        load(write_neon(tmp_path / "neon.h5")),
        load(write_neon(tmp_path / "packed.h5", chunks=(7, 64), compression="gzip")),
    ):
        np.testing.assert_equal(everything(splits.train), expected)


def test_images_are_scaled_by_channel_from_the_training_rows():
    images = np.random.default_rng(0).normal([1, 50, -3], [1, 9, 2], (40, 6, 6, 3))
    splits = load((images, np.arange(40) % 2))
    rows, (mean, scale) = everything(splits.train)[0], splits.encoder.scaling
    np.testing.assert_allclose(mean.ravel(), rows.mean(axis=(0, 2, 3)))
    np.testing.assert_allclose(scale.ravel(), rows.std(axis=(0, 2, 3)))


def test_a_nan_in_an_array_is_refused_by_row():
    inputs = np.ones((9, 2))
    inputs[7, 1] = np.nan
    with pytest.raises(DataError, match="row 7: holds nan"):
        load((inputs, np.arange(9) % 2))


@pytest.mark.parametrize("mean", [np.array([7.0]), np.arange(64.0)])
def test_neons_mean_is_for_each_channel_or_each_feature(tmp_path, mean):
    encoder = load(write_neon(tmp_path / "a.h5", mean=mean)).encoder
    np.testing.assert_array_equal(encoder.scaling[0].ravel(), mean)
    assert encoder.shape == (1, 8, 8) and set(map(type, encoder.shape)) == {int}


@pytest.mark.parametrize(
    ("dataset", "key", "value", "words"),
    [
        ("input", "lshape", [3, 8, 8], "'input': lshape"),
        ("input", "lshape", "8x8", "'input': lshape must be"),
        ("output", "nclass", 2, "row 2: the label 2"),
    ],
)
def test_a_wrong_hdf5_attribute_is_named(tmp_path, dataset, key, value, words):
    with h5py.File(write_neon(tmp_path / "a.h5"), "a") as file:
        file[dataset].attrs[key] = value
    with pytest.raises(DataError, match=words):
        load(tmp_path / "a.h5")


def test_a_streamed_files_memory_does_not_grow_with_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr("rabbet.data.hdf5._BLOCK_BYTES", 1 << 15)

    def one_epoch(count):
        with h5py.File(tmp_path / f"{count}.h5", "w") as file:
            file["input"] = np.arange(count, dtype="f4")[:, None].repeat(2048, axis=1)
            file["output"] = np.arange(count) % 2

        def work():
            train = load(tmp_path / f"{count}.h5").train
            seen = [(x[:, 0].copy(), y) for x, y in Loader(train, 16, prefetch=0)]
            rows, labels = map(np.concatenate, zip(*seen))
            assert len(set(rows)) == len(train) and (rows % 2 == labels).all()

        return peak_bytes(work)

    assert one_epoch(4000) < 1.2 * one_epoch(400)


def test_a_picture_folder_takes_mixed_files_and_skips_strays(tmp_path):
    write_pictures(tmp_path)
    for stray in ("notes.txt", "red/Thumbs.db", "red/.DS_Store", "blue/._0.png"):
        (tmp_path / stray).write_bytes(b"x")
    with pytest.warns(DataWarning, match="skipped 2 stray files"):
        splits = load(tmp_path, image_size=10)
    pixels, codes = everything(splits.train)
    assert splits.encoder.classes == ("blue", "green", "red") and pixels.shape == (29, 3, 10, 10)
    np.testing.assert_array_equal(pixels.mean(axis=(2, 3)).argmax(axis=1), 2 - codes)


def test_deep_grey_and_turned_pictures_read_as_they_look(tmp_path):
    upright = np.arange(16, dtype=np.uint8).reshape(4, 4) * 16
    turn = Image.Exif()
    turn[0x0112] = 6
    for name in "ab":
        (tmp_path / name).mkdir()
        Image.fromarray(upright.astype(np.uint16) * 257).save(tmp_path / name / "deep.png")
        Image.fromarray(np.rot90(upright)).save(tmp_path / name / "turned.png", exif=turn)
    assert (everything(load(tmp_path).train)[0] == upright).all()


def test_a_damaged_picture_is_named(tmp_path):
    path = write_pictures(tmp_path) / "red" / "0.png"
    path.write_bytes(path.read_bytes()[:80])
    with pytest.raises(DataError, match=r"0\.png: cannot be read as a picture"):
        load(tmp_path)


@pytest.mark.parametrize(
    "names", ["Xtrain ytrain Xtest ytest", "trainX trainY testX testY", "pixels y"]
)
def test_arrays_are_paired_under_joined_or_unknown_names(tmp_path, names):
    rows, labels = np.arange(40.0).reshape(20, 2), np.arange(20) % 2
    np.savez(tmp_path / "a.npz", **dict(zip(names.split(), (rows, labels, rows[:4], labels[:4]))))
    splits = load(tmp_path / "a.npz")
    assert (len(splits.test), splits.encoder.shape, splits.encoder.classes) == (4, (2,), (0, 1))


def test_a_linked_class_folder_is_read_once(tmp_path):
    pictures = write_pictures(tmp_path / "pictures", 5)
    (pictures / "red").rename(tmp_path / "elsewhere")
    (pictures / "red").symlink_to(tmp_path / "elsewhere")
    (pictures / "blue" / "circle").symlink_to(pictures)
    splits = load(pictures)
    assert splits.encoder.classes == ("blue", "green", "red")
    assert len(splits.train) + len(splits.test) == 15


def test_folders_of_a_split_are_never_taken_for_classes(tmp_path):
    write_pictures(tmp_path / "unpacked" / "training_set", 3)
    write_pictures(tmp_path / "unpacked" / "test_set", 1)
    (tmp_path / "unpacked" / "docs").mkdir()
    with pytest.warns(DataWarning, match="'docs' is not used"):
        splits = load(tmp_path)
    assert splits.encoder.classes == ("blue", "green", "red")
    assert (len(splits.train), len(splits.test)) == (9, 3)


def test_train_may_be_a_class_and_an_array_a_stray_file(tmp_path):
    (write_pictures(tmp_path, 3) / "red").rename(tmp_path / "train")
    np.save(tmp_path / "labels.npy", np.arange(3))
    with pytest.warns(DataWarning, match="skipped 1 stray file"):
        assert load(tmp_path).encoder.classes == ("blue", "green", "train")
        with pytest.raises(DataError, match="--target does not apply"):
            load(tmp_path, target="label")
