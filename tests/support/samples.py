"""Small files of each kind that `rabbet.data` reads.

The extra `data` is imported on use, since the tests of a GPU run without it.
"""

import gzip
import struct

import numpy as np


def idx_bytes(array):
    code = {"u1": 8, "i1": 9, "i2": 11, "i4": 12, "f4": 13, "f8": 14}[array.dtype.str[1:]]
    header = struct.pack(f">xxBB{array.ndim}I", code, array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def stripes(count, side=8, seed=0):
    """Noisy images of bytes, in which the place of a bright band gives one of three classes."""
    rng = np.random.default_rng(seed)
    labels = (np.arange(count) % 3).astype(np.uint8)
    images = rng.integers(0, 90, (count, side, side), np.uint8)
    images[(np.arange(side) * 3 // side) == labels[:, None]] += 160
    return images, labels


def write_idx_folder(folder, train=60, test=21, zipped=True):
    folder.mkdir(exist_ok=True)
    for part, (images, labels) in {"train": stripes(train), "t10k": stripes(test, seed=1)}.items():
        for name, array in {"images-idx3": images, "labels-idx1": labels}.items():
            contents = gzip.compress(idx_bytes(array), mtime=0) if zipped else idx_bytes(array)
            (folder / f"{part}-{name}-ubyte{'.gz' * zipped}").write_bytes(contents)
    return folder


def write_neon(path, count=60, mean=None, **options):
    import h5py

    images, labels = stripes(count)
    with h5py.File(path, "w") as file:
        inputs = file.create_dataset("input", data=images.reshape(count, -1), **options)
        inputs.attrs["lshape"] = np.array([1, 8, 8], np.int64)
        file.create_dataset("output", data=labels[:, None]).attrs["nclass"] = 3
        if mean is not None:
            file["mean"] = mean
    return path


def write_pictures(folder, each=12):
    """A folder for each of three colours, with pictures of mixed sizes, modes and formats."""
    from PIL import Image

    rng = np.random.default_rng(0)
    kinds = [("RGB", "png"), ("RGB", "JPG"), ("RGBA", "png"), ("P", "gif"), ("CMYK", "jpeg")]
    for channel, name in enumerate(["red", "green", "blue"]):
        (folder / name).mkdir(parents=True)
        for number in range(each):
            pixels = rng.integers(0, 80, (*rng.integers(8, 20, 2), 3), np.uint8)
            pixels[..., channel] += 170
            mode, suffix = kinds[number % len(kinds)]
            Image.fromarray(pixels).convert(mode).save(folder / name / f"{number}.{suffix}")
    return folder


def table_rows(count=120, seed=0):
    """A header and rows in which `kind` and `price` follow from the size and the town."""
    rng = np.random.default_rng(seed)
    rows = [["size", "town", "age", "kind", "price"]]
    for number in range(count):
        size, town = rng.uniform(20, 200), ["Köln", "York", "São Paulo"][rng.integers(3)]
        age = "" if number % 11 == 5 else str(rng.integers(1, 90))
        price = 1000 * size + 50_000 * (town == "York")
        rows.append([f"{size:.2f}", town, age, "big" if size > 110 else "small", f"{price:.1f}"])
    return rows


def as_csv(rows, delimiter=",", newline="\n"):
    return "".join(delimiter.join(row) + newline for row in rows)


def write_table(path, count=120, seed=0):
    path.write_text(as_csv(table_rows(count, seed)), encoding="utf-8")
    return path


def everything(dataset):
    return dataset.take(np.arange(len(dataset)))
