import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from rabbet import data
from rabbet.data import DataError, DataWarning

PIXELS = np.random.default_rng(0).integers(0, 256, (10, 4, 6, 3), np.uint8)
ROWS = PIXELS.transpose(0, 3, 1, 2)
NAMES = [f"photos/{number}.png" for number in range(10)]
KINDS = ["cat", "dog"] * 5


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("set/photos").mkdir(parents=True)
    for name, pixels in zip(NAMES, PIXELS):
        Image.fromarray(pixels).save(f"set/{name}")


def table(name="set/labels.csv", **columns):
    frame = pd.DataFrame({"file": NAMES, "kind": KINDS} | columns)
    (frame.to_parquet if name.endswith("parquet") else frame.to_csv)(name, index=False)
    return name


def loaded(path, **options):
    return data.load(path, **{"target": "kind", "test_fraction": 0} | options)


def pixels_of(dataset):
    return dataset.take(range(len(dataset)))[0]


@pytest.mark.parametrize("name", ["set/labels.csv", "set/labels.parquet"])
@pytest.mark.parametrize("separator", ["/", "\\"])
def test_paths_start_from_the_tables_folder(name, separator):
    splits = loaded(table(name, file=[each.replace("/", separator) for each in NAMES]))
    assert np.array_equal(pixels_of(splits.train), ROWS)
    assert [splits.encoder.classes[code] for code in splits.train.targets] == KINDS


@pytest.mark.parametrize("spellings", [("\xf6", "o\u0308"), ("o\u0308", "\xf6")])
def test_an_accent_may_be_spelt_otherwise_than_on_the_disk(spellings):
    Path("set", NAMES[0]).rename(f"set/{spellings[0]}.png")
    splits = loaded(table(file=[f"{spellings[1]}.png", *NAMES[1:]]))
    assert np.array_equal(pixels_of(splits.train), ROWS)


def test_a_quantity_stays_with_its_picture_when_a_row_has_none():
    ages = [np.nan, *np.arange(1.5, 10)]
    with pytest.warns(DataWarning, match="skipped 1 row"):
        splits = loaded(table(kind=ages))
    assert np.array_equal(pixels_of(splits.train), ROWS[1:])
    np.testing.assert_allclose(splits.encoder.decode(splits.train.targets), ages[1:], 1e-6)


def test_beside_other_columns_names_are_pictures_only_when_pictures_are_wanted():
    path = table(weight=np.arange(10) / 4)
    assert len(loaded(path).encoder.shape) == 1
    with pytest.warns(DataWarning, match="only the pictures in 'file' are used, not 'weight'"):
        assert loaded(path, image_size=5).encoder.shape == (3, 5, 5)


def test_a_stored_encoder_knows_its_column_and_its_target():
    path = table(mask=NAMES[::-1])
    with pytest.raises(DataError, match="any of 'file', 'mask' could name the pictures"):
        loaded(path, image_size=5)
    encoder = data.Encoder.from_json(loaded(path, ignore=["mask"]).encoder.to_json())
    encoded = encoder.encode(path)
    assert encoded.columns == {"file": NAMES} and np.array_equal(pixels_of(encoded.dataset), ROWS)
    assert encoder._labelled(path).targets.tolist() == [0, 1] * 5
    Path("set/new.csv").write_text(f"path\n{NAMES[3]}\n")
    assert np.array_equal(pixels_of(encoder.encode("set/new.csv").dataset), ROWS[3:4])


def test_a_repeated_picture_gets_a_note_unless_it_is_a_group():
    path = table(file=NAMES[:5] * 2)
    with pytest.warns(DataWarning, match="line 7.*repeats the picture of line 2"):
        loaded(path)
    splits = loaded(path, split_group="file", image_size=4, test_fraction=0.2)
    learnt, tested = ({row.tobytes() for row in pixels_of(part)} for part in splits[:3:2])
    assert tested and not learnt & tested


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("photos/lost.png", "line 11, column 'file': there is no file 'photos/lost.png'.*set"),
        ("", "line 11, column 'file': names no picture"),
        ("photos", "there is no file 'photos'"),
        ("labels.csv", "labels.csv: cannot be read as a picture"),
    ],
)
def test_a_missing_or_unreadable_file_is_named(last, message):
    with pytest.raises(DataError, match=message):
        loaded(table(file=[*NAMES[:9], last]))


def test_a_table_without_file_names_is_refused_where_pictures_are_wanted():
    with pytest.raises(DataError, match="no column holds their file names"):
        loaded(table(file=range(10)), image_size=5)


def test_bytes_files_images_and_paths_give_the_same_rows():
    encoder, paths = loaded(table()).encoder, [Path("set", name) for name in NAMES]
    contents = [path.read_bytes() for path in paths]
    opened = Image.open(io.BytesIO(contents[3]))
    mixed = [paths[0], str(paths[1]), contents[2], opened, io.BytesIO(contents[4])]
    for rows, expected in [
        (mixed, ROWS[:5]),
        (pd.Series(map(str, paths)), ROWS),
        (contents[7], ROWS[7:8]),
        (Image.fromarray(PIXELS[8]), ROWS[8:9]),
        (list(PIXELS), ROWS),
    ]:
        assert np.array_equal(pixels_of(encoder.encode(rows).dataset), expected)
    assert encoder.encode([]).dataset is None


def test_an_image_is_turned_upright_and_laid_on_white_as_its_file_is():
    encoder, tags = loaded(table()).encoder, Image.Exif()
    tags[0x0112] = 6
    pixels = np.dstack([PIXELS[0], np.full((4, 6), 255, np.uint8)])
    pixels[0, 0, 3] = 0
    Image.fromarray(np.rot90(pixels)).save("turned.png", exif=tags)
    expected = ROWS[:1].copy()
    expected[..., 0, 0] = 255
    with Image.open("turned.png") as image:
        assert np.array_equal(pixels_of(encoder.encode(image).dataset), expected)
        assert (image.size, image.mode) == ((4, 6), "RGBA")


def test_what_is_no_picture_is_refused_by_its_place_in_the_list():
    encoder, good = loaded(table()).encoder, Path("set", NAMES[0]).read_bytes()
    for bad, message in [
        (b"text", "cannot be read as a picture"),
        (Image.open(io.BytesIO(good[:-40])), "cannot be read as a picture"),
        ("lost.png", "there is no file 'lost.png'"),
        (None, "must be a path, bytes or a PIL image, not NoneType"),
    ]:
        with pytest.raises(DataError, match=f"picture 1: {message}"):
            encoder.encode([good, bad])
