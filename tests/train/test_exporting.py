"""An exported run gives the Predictor's answers in ONNX Runtime, or fails."""

import json
import unicodedata
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from support import samples
from support.runs import command, quiet_run

import rabbet as rb
from rabbet import data, nn, train
from rabbet.train.models import build_model

pytestmark = pytest.mark.filterwarnings("ignore::rabbet.data.DataWarning")
STORED = Path(__file__).with_name("format1")


class Served:
    """A file in ONNX Runtime."""

    def __init__(self, path):
        onnx.checker.check_model(path)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self.session = onnxruntime.InferenceSession(path, options)
        self.types = {each.name: each.type for each in self.session.get_inputs()}

    def __call__(self, columns):
        dtypes = {"tensor(string)": object, "tensor(double)": "f8", "tensor(float)": "f4"}
        feed = {name: np.array(columns[name], dtypes[kind]) for name, kind in self.types.items()}
        names = [each.name for each in self.session.get_outputs()]
        return dict(zip(names, self.session.run(None, feed)))


def assert_same_answers(answers, predictor, rows):
    expected = predictor.predict(rows)
    assert answers["prediction"].shape == expected.shape
    if predictor.classes is None:
        assert list(answers) == ["prediction"]
        np.testing.assert_allclose(answers["prediction"], expected, atol=1e-4 * np.ptp(expected))
    else:
        assert answers["prediction"].tolist() == expected.tolist()
        np.testing.assert_allclose(
            answers["probabilities"], predictor.predict_proba(rows), atol=1e-4
        )


def exported(folder, tmp_path):
    ending = command("export", folder, "--out", tmp_path / "model.onnx")
    assert ending.status == 0, ending.err
    return Served(tmp_path / "model.onnx"), train.load(folder)


HOUSES = {
    "size": [25, 195, np.nan, 60, 90],
    "town": ["Köln", " york ", "Oslo", "", "SÃO PAULO"],
    "age": [5, np.nan, 70, 1, 30],
    "kind": ["small", "big", "NA", "big", "big"],
    "price": [3e4, 2e5, 1e5, 1e5, np.nan],
}


def test_a_released_regression_is_exported(tmp_path):
    served, predictor = exported(STORED / "table", tmp_path)
    number, text = "tensor(double)", "tensor(string)"
    assert served.types == {"size": number, "town": text, "age": number, "kind": text}
    assert_same_answers(served(HOUSES), predictor, HOUSES)
    assert served({name: [] for name in HOUSES})["prediction"].shape == (0,)
    with pytest.raises(InvalidArgument, match="column 'age': give a finite number"):
        served(HOUSES | {"age": [np.inf] * 5})


def test_a_released_classifier_of_images_is_exported(tmp_path):
    served, predictor = exported(STORED / "images", tmp_path)
    images = np.load(STORED / "images.npz")["x"]
    assert_same_answers(served({"input": images}), predictor, images)


@pytest.mark.parametrize(
    ("model", "target"),
    [
        ("ensemble", "kind"),
        pytest.param("ensemble", "price", marks=pytest.mark.full),
        pytest.param("ensemble", ["price", "size"], marks=pytest.mark.full),
        pytest.param("mlp", "kind", marks=pytest.mark.full),
        pytest.param("mlp", ["price", "size"], marks=pytest.mark.full),
    ],
)
def test_a_new_run_is_exported_with_gaps_and_unseen_categories(tmp_path, model, target):
    source = {"path": samples.write_table(tmp_path / "a.csv"), "target": target}
    recipe = train.Recipe(data=source, model={"name": model}, train={"epochs": 2})
    with rb.config.override(backend="interpreter"):
        quiet_run(recipe, tmp_path / "run")
        served, predictor = exported(tmp_path / "run", tmp_path)
        assert_same_answers(served(HOUSES), predictor, HOUSES)
    if predictor.classes:
        stored = served.session.get_modelmeta().custom_metadata_map["classes"]
        assert json.loads(stored) == ["big", "small"]


@pytest.mark.parametrize(
    "task", ["classification", pytest.param("regression", marks=pytest.mark.full)]
)
def test_recurring_rows_are_recalled_after_loading_and_in_the_export(tmp_path, task):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(60, 3)), columns=list("abc"))
    rows["y"] = rng.integers(0, 2, 60)
    pd.concat([rows] * 4).to_csv(tmp_path / "a.csv", index=False)
    recipe = train.Recipe(
        data={"path": tmp_path / "a.csv", "target": "y", "task": task},
        model={"members": 8, "width": 4, "depth": 1},
        train={"epochs": 1, "batch_size": 256},
    )
    with rb.config.override(backend="interpreter"):
        quiet_run(recipe, tmp_path / "run")
        served, predictor = exported(tmp_path / "run", tmp_path)
        assert abs(predictor.predict(rows).astype(float) - rows["y"]).mean() < 0.1
        near = pd.concat([rows, rows + 0.05, rows + 1])
        assert_same_answers(served(near), predictor, near)


@pytest.mark.full
def test_a_run_on_pictures_is_exported(tmp_path):
    recipe = train.Recipe(
        data={"path": samples.write_pictures(tmp_path / "photos")},
        model={"name": "convnet"},
        train={"epochs": 1},
    )
    quiet_run(recipe, tmp_path / "run")
    served, predictor = exported(tmp_path / "run", tmp_path)
    pixels = samples.everything(predictor.encoder.encode(tmp_path / "photos").dataset)[0]
    assert_same_answers(served({"input": pixels}), predictor, tmp_path / "photos")


@pytest.mark.parametrize("shape", [(5,), (6, 5), (6, 5, 3)])
def test_arrays_are_taken_in_the_shape_of_trainings_file(tmp_path, shape):
    x = np.random.default_rng(0).normal(1e9, 1, (12, *shape))
    encoder = data.load((x, np.arange(12) % 2 == 0)).encoder
    layers = train.Standardize(*encoder.scaling), nn.Flatten(), nn.Linear(x[0].size, 2)
    (predictor := train.Predictor(nn.Sequential(*layers), encoder)).export(tmp_path / "a.onnx")
    with rb.config.override(backend="interpreter"):
        assert_same_answers(Served(tmp_path / "a.onnx")({"input": x}), predictor, x)


def served_encoder(tmp_path, table, encoding="features", **options):
    """An encoder, and a file whose `prediction` is the encoded rows."""
    rows = len(next(iter(table.values())))
    table = table | {"y": np.linspace(0, 1, rows)}
    encoder = data.load(table, target="y", encoding=encoding, test_fraction=0, **options).encoder
    fields, width = json.loads(encoder.to_json()), encoder.shape[0]
    fields["quantities"] = {"mean": [0.0] * width, "scale": [1.0] * width}
    train.Predictor(nn.Identity(), data.Encoder.from_json(json.dumps(fields))).export(
        tmp_path / "a.onnx"
    )
    return encoder, Served(tmp_path / "a.onnx")


def check_cells(encoder, served, taken, others=()):
    """The file reads the `taken` cells as the encoder does. Of `others` it may refuse some."""

    def check(cells):
        columns = dict.fromkeys(served.types, cells)
        rows = served(columns)["prediction"].reshape(len(cells), -1)
        expected = samples.everything(encoder.encode(columns).dataset)[0]
        for cell, row, wanted in zip(cells, rows, expected):
            np.testing.assert_allclose(row, wanted, 1e-6, 1e-6, err_msg=repr(cell))

    check(taken)
    refused = []
    for cell in others:
        try:
            check([cell])
        except InvalidArgument as error:
            assert "column '" in str(error)
            refused.append(cell)
    return refused


def mistyped(texts, letters, count):
    """The texts with a few characters added, changed or left out, in any case and normal form."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        text = texts[rng.integers(len(texts))]
        for _ in range(rng.integers(3)):
            at = rng.choice([0, len(text), rng.integers(len(text) + 1)])
            new = letters[rng.integers(len(letters))] if rng.integers(4) else ""
            text = text[:at] + new + text[at + rng.integers(2) :]
        text = [str, str, str.upper, str.lower][rng.integers(4)](text)
        yield unicodedata.normalize("NFD", text) if rng.integers(5) == 0 else text


COUNTS = [30, pytest.param(3000, marks=pytest.mark.full)]
ODD_LETTERS = " \t\n\xa0\u3000..,,-+$%()e0019aAsSßİıſKÅéö\u0301\u0308ﬁＡ１，…™½ℍ𝐚ŁЖж日カか\u3099😀"
TOWNS = ["New York", "Köln", "Straße", "St. Ives.", "bath", "Bath", "Москва", "a\tb", "", "none"]
CODES = ["060", "7", "1.5", "0", "4+", "true", "2024-03-25", "2024-03-26 10:00:00", "1e3", "-999x"]


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize(
    ("encoding", "missing"),
    [
        ("features", None),
        ("one-hot", ["unknown", "-999"]),
        pytest.param("features", ["unknown", "-999"], marks=pytest.mark.full),
        pytest.param("one-hot", None, marks=pytest.mark.full),
    ],
)
def test_categories_are_matched_as_the_predictor_matches_them(tmp_path, encoding, missing, count):
    table = {"town": TOWNS * 2, "code": CODES * 2}
    pair = served_encoder(tmp_path, table, encoding, categorical=list(table), missing=missing)
    taken = [
        *TOWNS,
        *CODES,
        " new  york\n",
        "\xa0KÖLN",
        "Ko\u0308ln",
        "STRASSE",
        "st. ives",
        " bath",
    ]
    taken += [
        "BATH",
        "МОСКВА",
        " n/A ",
        "Unknown",
        "-999.0",
        "60",
        "7.0",
        "-0",
        "1000",
        "TRUE",
        "8",
    ]
    taken += ["Łódź", "東京", "2024-03-25T00:00:00", "2024-03-27", "Köln.", "Ｋöln"][
        : 5 + (encoding == "features")
    ]
    others = ["$7", *mistyped(taken, ODD_LETTERS, count)]
    refused = check_cells(*pair, taken, others)
    assert "$7" in refused and len(refused) < count / 3


def test_words_of_plain_english_are_found(tmp_path):
    texts = ["A fine day.", "(not) so_fine", "refine 2 days"]
    check_cells(*served_encoder(tmp_path, {"says": texts * 2}, text="says"), [*texts, "", "FINE!"])


@pytest.mark.full
@pytest.mark.parametrize("count", [3000])
def test_words_are_found_as_the_predictor_finds_them(tmp_path, count):
    texts = [
        "The café's fine, ß!",
        "a fine day_2 of 1 tm",
        "Жук и ёж",
        "日本か kay",
        "is (it) a.b*c?",
    ]
    pair = served_encoder(tmp_path, {"says": texts * 2}, text="says")
    taken = [*texts, "", "CAFE\u0301\nSS…ﬁne", "ЖУК，日a😀", "Łódź ™ refine", "ＫＡＹ"]
    refused = check_cells(*pair, taken, ["𝐚", *mistyped(taken, ODD_LETTERS, count)])
    assert "𝐚" in refused and len(refused) < count / 3


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize(
    "spelling",
    [
        "%d/%m/%Y %H:%M",
        *(
            pytest.param(each, marks=pytest.mark.full)
            for each in ("%Y-%m-%d %H:%M:%S", "%m-%d-%y %I:%M %p", "%d.%m.%Y %H:%M", "%Y%m%d")
        ),
    ],
)
def test_dates_are_read_as_the_predictor_reads_them(tmp_path, spelling, count):
    days = pd.date_range("1999-12-01", periods=300, freq="4001min").strftime(spelling).tolist()
    pair = served_encoder(tmp_path, {"start": [*days, ""], "end": ["", *days[::-1]]})
    taken = [
        *days,
        "",
        " NA",
        "2024-02-29 ",
        "1900-03-01T23:59:59-05:30",
        "2100/2/28 7:05",
        "14:30",
    ]
    taken += ["25 Mar 2024 12:30 AM", "May 1, 1969 1:02:03PM", "3-Sept-68", "20240325", "2024-03"]
    taken += ["2024-03-25T14:30:00Z", "2024-12-31 00:00:00+14:00"]
    wrong = ["2023-02-29", "2024-13-01", "soon", "Monday, 25 March 2024"]
    others = mistyped(
        [*taken[-14:], *days[:9], "2024-03-25 01:02:03.25"], " -/.:,TZ+0123459", count
    )
    assert check_cells(*pair, taken, [*wrong, *others])[:4] == wrong


@pytest.mark.full
def test_the_users_gaps_are_gaps_in_every_spelling_and_kind_of_column(tmp_path):
    table = {
        "size": [1.5, 2.5, -99.9] * 10,
        "day": [*pd.date_range("2024-01-01", periods=29).strftime("%Y%m%d"), "19000101"],
        "town": ["York", "Köln", ""] * 10,
        "says": ["a 99 b", "9 or 0", ""] * 10,
    }
    missing = ["-99.9", "19000101", "weiß nicht"]
    encoder, served = served_encoder(tmp_path, table, text="says", missing=missing)
    gaps = {"size": [np.nan], "day": [""], "town": [""], "says": [""]}
    spelt = {
        "size": np.array([-99.9], np.float32),
        "day": ["19000101.0"],
        "town": ["WEISS NICHT"],
        "says": [" -99.90"],
    }
    expected = samples.everything(encoder.encode(gaps).dataset)[0]
    np.testing.assert_allclose(served(spelt)["prediction"], expected, 1e-6)
    for rows in (spelt, pd.DataFrame(spelt)):
        np.testing.assert_array_equal(samples.everything(encoder.encode(rows).dataset)[0], expected)
    with pytest.raises(InvalidArgument, match="column 'says'"):
        served(spelt | {"says": ["(99.9)"]})


def test_the_notes_name_the_columns_that_the_file_takes_otherwise(tmp_path):
    days = pd.date_range("2024-01-01", periods=30).strftime("%d/%m/%Y").tolist()
    table = {"same": [1] * 30, "prediction": [1, 2, -999] * 10, "day": [*days[:-1], "soon"]}
    with warnings.catch_warnings(record=True, action="always") as notes:
        encoder, served = served_encoder(tmp_path, table, missing=["-999"])
    said = " ".join(str(each.message) for each in notes)
    assert "no input for 'same'" in said and "'day' it reads those like 25/03/2024" in said
    assert "Column 'prediction' is the input '_prediction'" in said
    rows = {"prediction": [-999, 2], "day": ["later", "02/01/2024"]}
    answers = served(rows | {"_prediction": rows["prediction"]})["prediction"]
    np.testing.assert_allclose(answers, samples.everything(encoder.encode(rows).dataset)[0], 1e-6)
    assert served({"_prediction": [], "day": []})["prediction"].shape == (0, *encoder.shape)


def test_a_runs_own_file_is_not_written_over(tmp_path):
    ending = command("export", STORED / "table", "--out", tmp_path / "model.safetensors")
    assert ending.status == 1 and "Choose another --out" in ending.err


@pytest.mark.full
def test_a_resnet_is_exported_with_its_own_resizing(tmp_path):
    splits = data.load(samples.write_pictures(tmp_path / "photos"))
    rb.random.seed(0)
    model = build_model({"name": "resnet18", "side": 64}, splits.encoder, "float32")
    *_, head = (each for each in model.modules() if isinstance(each, nn.Linear))
    head.weight[...] = 0.02 * rb.random.standard_normal(head.weight.shape)
    predictor, pixels = train.Predictor(model, splits.encoder), samples.everything(splits.test)[0]
    predictor.export(tmp_path / "a.onnx")
    answers = Served(tmp_path / "a.onnx")({"input": pixels})
    assert np.ptp(answers["probabilities"], axis=0).max() > 1e-3
    assert_same_answers(answers, predictor, pixels)
