"""Running a program eagerly and under jit, and collecting jit's warnings."""

import warnings

import numpy as np

import rabbet as rb


def cases():
    """A dict of programs by name, and the decorator that adds to it."""
    found = {}
    return found, lambda function: found.setdefault(function.__name__, function)


def warnings_of(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = run()
    return result, [note for note in caught if issubclass(note.category, rb.RabbetWarning)]


def results(case, wrap, calls=3):
    """`case()` gives a function of one array, alone or with a change to make between calls."""
    made = case()
    function, change = made if isinstance(made, tuple) else (made, lambda: None)
    function, found = wrap(function), []
    for _ in range(2):
        found += [np.asarray(function(rb.ones(()))).tolist() for _ in range(calls)]
        change()
    return found, function


def assert_quietly_as_eager(case, most_traces):
    wanted, _ = results(case, lambda function: function)
    (got, jitted), caught = warnings_of(lambda: results(case, rb.jit))
    assert not caught, caught[0].message
    assert got == wanted, (got, wanted)
    assert jitted.cache_info().misses <= most_traces, jitted.cache_info()
    return wanted
