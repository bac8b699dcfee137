"""Collectives on a GPU's arrays: through the host, or by address where MPI takes that."""

from itertools import pairwise

import numpy as np
import pytest
from support.devices import require, require_cuda_extra
from support.ranks import on_ranks

import rabbet as rb
from rabbet import distributed
from rabbet.distributed.world import world

EXPECTED = [[2, 1], [5, 3], [[3, 0], [3, 3]], [2, 2]]


def exchanges(x):
    return [
        distributed.all_reduce(x),
        distributed.all_reduce(x * 2) + 1,
        distributed.all_gather((x * 3).astype(rb.bfloat16)),
        distributed.broadcast(x + 1, 1),
    ]


def own(device):
    return rb.asarray(np.float32([1, distributed.rank()]), device=device)


def on_opencl():
    results = exchanges(own("opencl")) + rb.jit(exchanges)(own("opencl"))
    return [(result.device, result.tolist()) for result in results]


@pytest.mark.full
def test_device_arrays_go_through_the_host_and_come_back():
    device = rb.zeros((), device=require("opencl")).device
    assert on_ranks(2, on_opencl) == [[(device, values) for values in EXPECTED * 2]] * 2


def on_cuda():
    """The stand-in's memory is the host's, so any MPI can play one that takes CUDA addresses."""
    from support.cuda_stand_in import standing_in

    found, exchange, step = {"asked": world().takes_cuda}, world().exchange, rb.jit(exchanges)
    with standing_in() as driver:

        def noted(purpose):
            driver.calls.append("exchange" if driver.contexts else "exchange with no context")
            return exchange(purpose)

        x, world().exchange = own("cuda"), noted
        for world().takes_cuda in (False, True):
            driver.calls.clear()
            results = exchanges(x) + step(x) + step(x)
            calls = [name for name in driver.calls if not name.startswith("cuCtx")]
            found[world().takes_cuda] = calls, [result.tolist() for result in results]
    return found


def test_cuda_arrays_stay_on_the_device_if_mpi_takes_them():
    require("opencl")
    require_cuda_extra()
    for found in on_ranks(2, on_cuda):
        (staged, before), (direct, after) = found[False], found[True]
        assert found["asked"] is False  # by the MPICH of the test extra
        assert before == after == EXPECTED * 3
        assert staged.count("cuMemcpyDtoHAsync") == 12
        assert "cuMemcpyDtoHAsync" not in direct
        preceding = [name for name, following in pairwise(direct) if following == "exchange"]
        assert preceding == ["cuStreamSynchronize"] * 12
