import numpy as np
import pytest
from PIL import Image
from support.examples import example


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.full)])
def test_a_small_turing_machine_learns_to_copy_and_draws_its_heads(dtype, tmp_path):
    sizes = "--symbols 3 --bits 4 --rows 16 --heads 1 --batch 32 --steps 1500"
    score = example("ntm", *sizes.split(), "--dtype", dtype, "--picture", tmp_path / "heads.png")
    assert score > 0.99
    assert np.asarray(Image.open(tmp_path / "heads.png")).std() > 10


@pytest.mark.full
def test_the_turing_machine_copies_ten_symbols():
    assert example("ntm") > 0.99


def test_the_decoder_builds_new_trees():
    assert example("tree_decoder", "--leaves", 4, "--hidden", 32, "--steps", 150) > 0.95


def test_the_lstm_learns_a_text_and_writes_its_words(tmp_path):
    words, path = ["naïve ", "ξύλο ", "rabbet\n", "木工 "], tmp_path / "words.txt"
    text = "".join(np.random.default_rng(0).choice(words, 2000))
    path.write_text(text, "utf-8-sig", newline="\r\n")
    options = "--hidden 32 --window 24 --steps 300 --lr 0.01 --temperature 0.3"
    bits, sample = example("char_lstm", path, *options.split())
    # A word holds two bits, in 5.25 characters.
    assert 0.35 < bits < 0.5
    assert {*sample.split()[1:-1]} == {word.strip() for word in words}


@pytest.mark.parametrize(
    ("content", "words"), [(b"", "has 0 characters"), (b"caf\xe9 " * 99, "--encoding")]
)
def test_a_text_that_cannot_be_learnt_is_refused_with_the_cause(content, words, tmp_path, capsys):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit):
        example("char_lstm", tmp_path / "text")
    assert words in capsys.readouterr().err
