"""Pictures of more than 8 bits, and pictures that are stored on their side."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from support.runs import quiet_run, small_recipe

import rabbet as rb
from rabbet import data, train
from rabbet.data.pictures import Decoding, Pictures

RAMP = np.array([[0, 1], [2, 3]])


def save(path, levels):
    Image.fromarray(levels).save(path)


def save_png(path, levels):
    """Pillow writes no 16-bit colour."""

    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    height, width, channels = levels.shape
    head = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels))
    chunks = chunk(b"IHDR", head) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


def save_ppm(path, levels):
    path.write_bytes(b"P6 2 2 65535\n" + levels.astype(">u2").tobytes())


def save_tiff(path, levels, deflate=False, planar=False, order="<"):
    """Nor does it write unsigned levels of 32 bits, separate planes, or every byte order."""
    levels = np.atleast_3d(levels).astype(levels.dtype.newbyteorder(order))
    height, width, channels = levels.shape
    strips = [part.tobytes() for part in np.split(levels, channels if planar else 1, axis=2)]
    strips = [zlib.compress(strip) if deflate else strip for strip in strips]
    sizes, body, entries = list(map(len, strips)), b"".join(strips), b""
    body += b"\0" * (len(body) % 2)
    tags = {256: width, 257: height, 258: 8 * levels.itemsize, 259: 8 if deflate else 1}
    tags |= {262: 1 + (channels > 1), 273: np.cumsum([8, *sizes[:-1]]), 277: channels, 278: height}
    tags |= {279: sizes, 284: 1 + planar, 339: 1 + "uif".index(levels.dtype.kind)}
    for tag, values in tags.items():
        field = np.array(values, f"{order}u2").tobytes()
        if len(field) > 4:
            field, body = struct.pack(f"{order}I", 8 + len(body)), body + field
        entries += struct.pack(f"{order}HHI4s", tag, 3, np.size(values), field)
    head = struct.pack(f"{order}2sHI", b"II" if order == "<" else b"MM", 42, 8 + len(body))
    path.write_bytes(head + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4))


def folder_of(folder, levels, suffix="tif", write=save):
    """Two classes, of which the second is twice as bright."""
    for times, name in enumerate("ab", 1):
        (folder / name).mkdir(parents=True)
        for number in range(5):
            write(folder / name / f"{number}.{suffix}", levels * times)
    return folder


COLOUR = (RAMP[..., None] + [10, 300, 1000]).astype(np.uint16)


@pytest.mark.parametrize(
    ("levels", "suffix", "write", "white"),
    [
        ((RAMP + 10).astype(np.uint16), "png", save, 255),
        ((RAMP + 2000).astype(np.uint16), "tif", save, 4095),
        ((RAMP + 30_000).astype(np.uint16), "pgm", save, 65535),
        ((RAMP + 10**9).astype(np.int32), "tif", save, 2**31 - 1),
        ((RAMP + 2 * 10**9).astype(np.uint32), "tif", save_tiff, 2**32 - 1),
        ((RAMP * 500 - 1000).astype(np.int32), "tif", save, 2047),
        (((RAMP + 1) * 1e-6).astype(np.float32), "tif", save, 1),
        ((RAMP * 0.25).astype(np.float32), "tif", save, 255),
        (COLOUR, "png", save_png, 2047),
        (COLOUR, "ppm", save_ppm, 2047),
        (COLOUR, "tif", save_tiff, 2047),
        (COLOUR, "tif", lambda *given: save_tiff(*given, deflate=True), 2047),
    ],
)
def test_all_pictures_keep_their_levels_by_one_stored_scale(tmp_path, levels, suffix, write, white):
    rows, _, _, encoder = data.load(folder_of(tmp_path, levels, suffix, write))
    inputs, labels = rows.take(range(len(rows)))
    expected = np.atleast_3d(levels).transpose(2, 0, 1) * (255 / white)
    for row, label in zip(inputs, labels):
        np.testing.assert_allclose(row, expected * (1 + label), 1e-6)
        assert len(np.unique(row)) == levels.size
    stored = data.Encoder.from_json(encoder.to_json())
    darker = stored.encode(tmp_path / "a" / f"0.{suffix}").dataset.take([0])[0][0]
    np.testing.assert_array_equal(darker, inputs[labels == 0][0])


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("form", [{}, {"deflate": True}, {"planar": True}], ids=str)
@pytest.mark.parametrize(
    "levels", [COLOUR, *(COLOUR[..., 2:].astype(dtype) for dtype in ("u2", "i2", "i4", "f4"))]
)
def test_a_tiff_has_the_same_levels_however_it_is_stored(tmp_path, levels, form, order):
    save_tiff(tmp_path / "one.tif", levels, order=order, **form)
    pictures = Pictures([tmp_path / "one.tif"])
    (row,) = pictures.decode(pictures.usual_decoding())
    np.testing.assert_allclose(row.transpose(1, 2, 0), levels * (255 / 1023), 1e-6)


def test_colour_whose_low_bytes_cannot_be_read_says_so(tmp_path):
    save_tiff(tmp_path / "planes.tif", COLOUR, deflate=True, planar=True)
    (tmp_path / "text.ppm").write_text("P3 1 1 65535 10 300 1000")
    for path in tmp_path.iterdir():
        with pytest.warns(rb.RabbetWarning, match=f"{path.name}: only 8 of its 16 bits"):
            Pictures([path]).usual_decoding()


def test_the_scale_comes_from_the_training_pictures_alone(tmp_path):
    folder_of(tmp_path / "train", np.uint16(RAMP * 100))
    folder_of(tmp_path / "test", np.uint16(RAMP * 10_000))
    splits = data.load(tmp_path)
    assert splits.test.take([0])[0].max() == pytest.approx(30_000 * 255 / 1023)


def test_resizing_keeps_levels_that_float32_would_not(tmp_path):
    folder_of(tmp_path, np.int32(RAMP * 4 + 10**9))
    row = data.load(tmp_path, image_size=1).train.take([0])[0].item()
    assert row * (2**31 - 1) / 255 == pytest.approx(10**9 + 6, abs=0.01)


@pytest.mark.parametrize("channels", [2, 4])
def test_deep_pictures_are_laid_on_white(tmp_path, channels):
    levels = np.full((1, 2, channels), 257, np.uint16)
    levels[..., -1] = 0, 65535
    save_png(tmp_path / "one.png", levels)
    rows = Pictures([tmp_path / "one.png"]).decode(Decoding((1, 1, 2), 65535))
    np.testing.assert_allclose(rows.ravel(), [255, 1], 1e-6)


def test_gaps_and_infinities_in_floats_are_black_or_white(tmp_path):
    folder_of(tmp_path, np.float32([[np.nan, np.inf], [-np.inf, 0.25]]))
    assert data.load(tmp_path).train.take([0])[0].ravel().tolist() == [0, 255, 0, 63.75]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize(("turn", "size"), [(3, (8, 24)), (6, (24, 8)), (7, (24, 8))])
def test_the_default_size_is_that_of_the_upright_picture(tmp_path, suffix, turn, size):
    tags = Image.Exif()
    tags[0x0112] = turn
    picture = Image.fromarray(np.zeros((8, 24), np.uint8))
    folder_of(tmp_path, 0, suffix, lambda path, _: picture.save(path, exif=tags))
    assert data.load(tmp_path).train.shape[1:] == size


def test_a_run_that_learnt_deep_pictures_as_bytes_goes_on_doing_so(tmp_path, monkeypatch):
    pictures = folder_of(tmp_path / "pictures", np.uint16(RAMP * 9000))
    recipe = small_recipe(pictures, schedule={"type": "constant"})
    with monkeypatch.context() as earlier:
        earlier.setattr(Pictures, "usual_decoding", lambda *_: Decoding((1, 3, 2)))
        whole = quiet_run(recipe, tmp_path / "whole").predictor.predict_proba(pictures)
        quiet_run(recipe.updated(train={"epochs": 2}), tmp_path / "broken")
    quiet_run(recipe, tmp_path / "broken", resume=True)
    predictor = train.load(tmp_path / "broken")
    assert predictor.encoder.encode(pictures).dataset.dtype == np.uint8
    np.testing.assert_array_equal(predictor.predict_proba(pictures), whole)
