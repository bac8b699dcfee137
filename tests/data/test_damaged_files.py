import gzip
import warnings

import numpy as np
import pytest
from support import samples
from support.mutation import mutants

from rabbet.data import DataError, DataWarning, Encoder, load


def sample(kind, folder):
    """What to load, the file to damage, and the options."""
    images, labels = samples.stripes(12)
    if kind in ("csv", "utf-16", "csv.gz"):
        text = samples.as_csv(samples.table_rows(25), ";" if kind == "utf-16" else ",")
        contents = text.encode("utf-16" if kind == "utf-16" else "utf-8")
        path = folder / "table.csv"
        path.write_bytes(gzip.compress(contents, mtime=0) if kind == "csv.gz" else contents)
        return path, path, {"target": "price" if kind == "csv" else "kind"}
    if kind in ("idx", "idx.gz"):
        samples.write_idx_folder(folder, 12, 6, zipped=kind == "idx.gz")
        return folder, next(folder.glob("train-images*")), {}
    if kind in ("npy", "labels"):
        np.save(folder / "x.npy", images.astype("f4"))
        np.save(folder / "y.npy", np.array(["a", "b", "c"])[labels])
        return folder, folder / ("x.npy" if kind == "npy" else "y.npy"), {}
    if kind == "npz":
        np.savez_compressed(path := folder / "a.npz", x=images, y=labels)
        return path, path, {}
    samples.write_pictures(folder, 2)
    return folder, folder / "red" / {"png": "0.png", "jpeg": "1.JPG"}[kind], {}


COUNTS = [60, pytest.param(3000, marks=pytest.mark.full)]
KINDS = ["csv", "utf-16", "csv.gz", "idx", "idx.gz", "npy", "labels", "npz", "png", "jpeg"]


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_damaged_file_ends_in_finite_rows_or_a_clear_error(tmp_path, kind, count):
    data, path, options = sample(kind, tmp_path)
    refused = 0
    for contents in mutants(path.read_bytes(), count):
        path.write_bytes(contents)
        with warnings.catch_warnings(action="error"):
            warnings.simplefilter("ignore", DataWarning)
            try:
                splits = load(data, **options)
            except DataError as error:
                assert str(error).startswith(str(tmp_path)) and "\n" not in str(error)
                refused += 1
            else:
                for part in (splits.train, splits.test):
                    inputs, targets = samples.everything(part)
                    assert np.isfinite(inputs).all()
                    assert targets is None or np.isfinite(targets).all()
    assert refused


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("kind", ["csv", "utf-16", "npy"])
def test_each_damaged_encoder_works_or_gives_a_clear_error(tmp_path, kind, count):
    data, _, options = sample(kind, tmp_path)
    refused = 0
    for text in mutants(load(data, **options).encoder.to_json().encode(), 3 * count):
        with warnings.catch_warnings(action="error"):
            warnings.simplefilter("ignore", DataWarning)
            try:
                encoder = Encoder.from_json(text)
                inputs, _ = samples.everything(encoder.encode(data).dataset)
            except DataError:
                refused += 1
            else:
                mean, scale = encoder.scaling
                assert np.isfinite((inputs - mean) / scale).all()
                assert len(encoder.decode(np.zeros((2, encoder.outputs)))) == 2
    assert refused
