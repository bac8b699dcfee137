import signal
from unittest import mock

import pytest
from support.children import in_child
from support.ranks import finished, on_ranks, start

import rabbet as rb
from rabbet import distributed
from rabbet.backends.cpu.target import thread_count
from rabbet.distributed.world import world

SCRIPT = """
import os, sys, time
import rabbet as rb
from rabbet import distributed
total = rb.jit(distributed.all_reduce)
if distributed.rank() == 1:
    {}
total(rb.ones(3))
{}
"""


@pytest.mark.parametrize(
    ("on_rank_1", "message"),
    [
        ("raise ValueError('a bad row')", "ValueError: a bad row"),
        ("sys.exit(0)", "rank 0 calls all_reduce with 3 values of float64, but rank 1 has ended"),
        ("total(rb.ones(4))", "but rank 1 calls all_reduce with 4 values"),
        pytest.param("os.kill(os.getpid(), 9)", "Killed", marks=pytest.mark.full),
    ],
)
def test_a_fault_on_one_rank_ends_all_with_its_message(on_rank_1, message):
    status, output, errors = finished(start(2, "-c", SCRIPT.format(on_rank_1, "print('went on')")))
    assert status != 0
    assert (output + errors).count(message) == 1
    assert "went on" not in output


def test_an_error_ends_a_rank_that_is_in_no_collective():
    script = SCRIPT.format("1 / 0", "").replace("total(rb.ones(3))", "time.sleep(9999)")
    status, _, errors = finished(start(2, "-c", script))
    assert status != 0
    assert "rank 1 of 2" in errors and "ZeroDivisionError" in errors


def test_an_error_before_a_rank_has_joined_ends_those_that_wait_for_it():
    script = "import os, rabbet.distributed as d; 1 / int(os.environ['PMI_RANK']); d.size()"
    status, _, errors = finished(start(2, "-c", script))
    assert status != 0
    assert errors.count("ZeroDivisionError") == 1


def interrupted():
    """Rank 1 gets Ctrl-C while it waits at an exchange. Rank 0 comes once that has happened."""
    comm, total, caught = world().mpi.COMM_WORLD, rb.jit(distributed.all_reduce), []

    def sleep(_):
        patch.stop()
        comm.send(None, 0)
        signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    for first in (total, lambda x: None):  # Rank 0 makes the exchange, and then it skips one.
        try:
            if distributed.rank() == 0:
                comm.recv()
                first(rb.ones(3))
            else:
                (patch := mock.patch("time.sleep", sleep)).start()
                total(rb.ones(3))
        except KeyboardInterrupt:
            caught.append("Ctrl-C")
        if first is total:
            caught.append(total(rb.full(3, 2)).tolist())
    return caught


def test_ctrl_c_at_an_exchange_leaves_the_ranks_able_to_go_on_and_to_end():
    assert on_ranks(2, interrupted) == [[[4] * 3], ["Ctrl-C", [4] * 3, "Ctrl-C"]]


def threads():
    distributed.size()
    return rb.config.threads


def test_ranks_on_one_host_share_its_cores():
    with rb.config.override(threads=0):
        half = max(1, thread_count() // 2)
    assert on_ranks(2, threads) == [half] * 2


def test_without_mpi_one_process_works_and_a_launch_of_several_says_what_to_install():
    def outcome():
        import sys

        sys.modules["mpi4py"] = None
        try:
            return rb.distributed.all_reduce(rb.asarray(3)).item()
        except rb.distributed.RankError as error:
            return str(error)

    assert in_child(outcome) == 3
    assert "pip install 'rabbet[mpi]'" in in_child(outcome, OMPI_COMM_WORLD_SIZE=2)


def test_the_launcher_of_another_mpi_is_noticed():
    def outcome():
        try:
            return rb.distributed.size()
        except rb.distributed.RankError as error:
            return str(error)

    assert "2 ranks were started, but MPI sees 1" in in_child(outcome, OMPI_COMM_WORLD_SIZE=2)
