"""What every system's file must do, tried on the system at hand."""

import signal
import threading

import numpy as np
import pytest
from support.children import start

from rabbet.base import files, system
from rabbet.base.interrupts import Interrupts


def test_a_folders_lock_keeps_others_out_until_its_holder_is_killed(tmp_path):
    def child(folder):
        import pathlib
        import time

        from rabbet.base import system

        with system.locked(pathlib.Path(folder)) as ours:
            print(ours, flush=True)
            time.sleep(600)

    with start(child, str(tmp_path)) as holder:
        try:
            assert holder.stdout.readline() == "True\n"
            with system.locked(tmp_path) as ours:
                assert not ours
        finally:
            holder.kill()
    for _ in range(2):
        with system.locked(tmp_path) as ours:
            assert ours
    assert list(tmp_path.iterdir()) == []


def test_a_file_is_replaced_although_a_reader_has_it_open_for_a_moment(tmp_path):
    (path := tmp_path / "weights").write_bytes(b"old")
    with open(path, "rb") as reader:
        threading.Timer(0.1, reader.close).start()
        with files.atomic_write(path) as file:
            file.write(b"new")
    assert path.read_bytes() == b"new"


@pytest.mark.windows
def test_a_file_that_stays_open_is_named_and_stays_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_PATIENCE", 0.05)
    (path := tmp_path / "weights").write_bytes(b"old")
    refused = pytest.raises(PermissionError, match=r"open in another program.*weights")
    with open(path, "rb"), refused, files.atomic_write(path) as file:
        file.write(b"new")
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]


def test_a_read_past_a_guarded_array_stops_the_process():
    def child():
        from rabbet.backends.cpu.runtime.guarded import guarded

        x = np.lib.stride_tricks.as_strided(guarded((3,), np.dtype("int8")), (4,))
        print(x[2], flush=True)
        print(x[3], flush=True)

    with start(child) as process:
        assert process.communicate()[0] == "-1\n" and process.returncode != 0


@pytest.mark.parametrize("number", system.STOP_SIGNALS)
def test_each_signal_to_stop_is_held_until_the_work_is_done(number):
    events = []
    before = signal.signal(number, lambda *_: events.append("signal"))
    try:
        with Interrupts():
            signal.raise_signal(number)
            events.append("work")
    finally:
        signal.signal(number, before)
    assert events == ["work", "signal"]
