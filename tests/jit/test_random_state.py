"""Random programs with state, compiled, against eager code. `support/programs/` writes them."""

import pytest
from support.programs.machines import machine
from support.programs.shrinking import assert_compiles_rightly, shrunk
from support.programs.stateful import stateful_program

import rabbet as rb
from rabbet.arrays import stateful
from rabbet.arrays.handle import Handle, read, write
from rabbet.graph.builder import thread
from rabbet.primitives.shapes import identity

FULL = [pytest.param(range(n, n + 500), marks=pytest.mark.full) for n in range(100, 2100, 500)]


@pytest.mark.parametrize("seeds", [range(8), *FULL], ids=str)
def test_random_programs_with_state_give_eager_results(seeds):
    for seed in seeds:
        with machine(seed):
            assert_compiles_rightly(seed, generate=stateful_program)


@pytest.mark.parametrize("end", [24, pytest.param(100, marks=pytest.mark.full)])
def test_more_of_them_do_through_the_interpreter(end):
    with rb.config.override(backend="interpreter"):
        for seed in range(8, end):
            assert_compiles_rightly(seed, generate=stateful_program)


def caught(seeds):
    programs = map(stateful_program, seeds)
    return [program for program in programs if (program.fault() or "").endswith("differs")]


@pytest.mark.parametrize("shrink", [False, pytest.param(True, marks=pytest.mark.full)])
def test_they_find_an_assignment_that_writes_into_the_old_array(monkeypatch, shrink):
    rebind = stateful.rebind

    def write_into(owner, name, value):
        old = vars(owner).get(name)
        if thread.trace is not None and isinstance(old, Handle) and isinstance(value, Handle):
            write(getattr(owner, name), identity(read(value)))
        else:
            rebind(owner, name, value)

    monkeypatch.setattr(stateful, "rebind", write_into)
    with rb.config.override(backend="interpreter"):
        found = caught(range(10))
        assert len(found) >= 5
        small = min(found, key=lambda program: len(program.lines))
        if shrink:
            small = shrunk(small)
            assert small.fault()
            assert len(small.lines) <= 4
        monkeypatch.undo()
        assert small.fault() is None
