import contextlib
import errno
import os
import warnings
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from support.modes import assert_matches, sample
from support.mutation import mutants

import rabbet as rb
from rabbet import nn
from rabbet.base import dtypes

FIXTURE = Path(__file__).parents[1] / "fixtures" / "state-v1.safetensors"
STATE = {
    "model": {"0.weight": np.float32([[1, -2], [0.5, -0.0]]), "count": np.int64(7)},
    "others": [np.array([1.5], rb.bfloat16), np.array([True, False]), np.complex128([1 + 2j])],
    "settings": {3: (0.1, None, "naïve", True, 2**64 - 1, float("inf"))},
}


def assert_is_the_state(loaded):
    assert rb.tree.flatten(loaded)[1] == rb.tree.flatten(STATE)[1]
    assert loaded["settings"] == STATE["settings"]
    assert_matches([loaded["model"], loaded["others"]], [STATE["model"], STATE["others"]])


def test_a_file_of_format_version_1_still_loads():
    assert_is_the_state(rb.load(FIXTURE))


def test_a_tree_comes_back_as_it_was_and_the_same_state_gives_the_same_bytes(tmp_path):
    rb.save(tmp_path / "a", STATE)
    assert_is_the_state(rb.load(tmp_path / "a"))
    rb.save(tmp_path / "b", rb.load(tmp_path / "a"))
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_every_dtype_and_layout_is_kept(tmp_path):
    state = [sample((3, 4), dtype).T[::-1] for dtype in dtypes.BY_NAME.values()]
    state += [np.zeros((0, 2)), np.arange(3, dtype=">i4")]
    rb.save(tmp_path / "a", state)
    assert_matches(rb.load(tmp_path / "a"), [*state[:-1], np.arange(3, dtype=np.int32)])


def test_names_that_collide_stay_apart(tmp_path):
    state = {"a.b": np.ones(1), "a": {"b": np.zeros(1)}, "__metadata__": np.ones(2)}
    rb.save(tmp_path / "a", state)
    assert_matches(rb.load(tmp_path / "a"), state)


def test_pytorch_reads_our_weights_and_we_read_its_own(tmp_path):
    ours, theirs = nn.Linear(3, 2), torch.nn.Linear(3, 2)
    rb.save(tmp_path / "a", ours)
    theirs.load_state_dict(safetensors.torch.load_file(tmp_path / "a"))
    assert theirs.weight.tolist() == ours.weight.tolist()
    kinds = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.int16, torch.bool
    state = {str(kind): (theirs.weight.detach() * 9).to(kind) for kind in kinds}
    safetensors.torch.save_file(state, tmp_path / "b", {"format": "pt"})
    loaded = {name: array.tolist() for name, array in rb.load(tmp_path / "b").items()}
    assert loaded == {name: data.double().tolist() for name, data in state.items()}


def test_a_save_that_fails_leaves_the_earlier_file_and_nothing_else(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    rb.save(tmp_path / "a", STATE)
    with pytest.raises(TypeError, match=r"cannot save the object at 'x\.0'"):
        rb.save(tmp_path / "a", {"x": [object()]})
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*/a'"):
        rb.save(tmp_path / "a", [1])
    assert os.listdir(tmp_path) == ["a"]
    assert_is_the_state(rb.load(tmp_path / "a"))


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: path.write_bytes(b""), "it is empty"),
        (lambda path: path.write_bytes(FIXTURE.read_bytes()[:-1]), "cut short"),
        (lambda path: path.write_text("version https://git-lfs"), "Git LFS pointer"),
        (lambda path: torch.save({}, path), "pickle"),
        (
            lambda path: safetensors.numpy.save_file({}, path, {"rabbet.format_version": "2"}),
            "format version 2",
        ),
    ],
)
def test_a_wrong_file_is_named_with_the_cause(tmp_path, write, cause):
    write(tmp_path / "weights.bin")
    with pytest.raises(rb.FormatError, match=rf"weights\.bin.*{cause}"):
        rb.load(tmp_path / "weights.bin")


def test_no_flipped_bit_changes_a_state_unnoticed(tmp_path):
    rb.save(path := tmp_path / "a", STATE)
    whole = path.read_bytes()
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        with contextlib.suppress(rb.FormatError):
            assert_is_the_state(rb.load(path))


def test_weights_that_another_program_edited_load_with_a_warning(tmp_path):
    odd = np.uint8([0, 2]).view(bool)
    rb.save(path := tmp_path / "a", {"w": np.ones(2), "b": np.arange(3, dtype=">i2"), "odd": odd})
    with safetensors.safe_open(path, "numpy") as file:
        metadata, weights = file.metadata(), safetensors.numpy.load_file(path)
    safetensors.numpy.save_file(weights, path, metadata)
    with warnings.catch_warnings(action="error"):
        assert_matches(rb.load(path)["w"], np.ones(2))
    for edited in (weights | {"w": np.zeros(2)}, {"w": np.zeros(2)}):
        safetensors.numpy.save_file(edited, path, metadata)
        with pytest.warns(rb.RabbetWarning, match="/a is damaged, or another program"):
            assert rb.load(path)["w"].tolist() == [0, 0]


@pytest.mark.parametrize("count", [400, pytest.param(20_000, marks=pytest.mark.full)])
def test_a_damaged_file_loads_or_is_refused_by_name(tmp_path, count):
    path, messages = tmp_path / "damaged", []
    for data in mutants(FIXTURE.read_bytes(), count):
        path.write_bytes(data)
        try:
            rb.load(path)
        except rb.FormatError as error:
            messages.append(str(error))
    assert len(messages) > count / 2
    assert all(str(path) in message for message in messages)
