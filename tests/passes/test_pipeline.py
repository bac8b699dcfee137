"""The list of passes: its switches, and the verifier between them."""

import pytest
from support.graphs import graph_of

import rabbet as rb
from rabbet.base.settings import PASSES
from rabbet.graph.nodes import Graph
from rabbet.passes import pipeline


def looping(xs):
    return rb.scan(lambda h, x: (h * x, h), xs[0], xs)


def names_run(monkeypatch, function, disabled):
    names = []
    noting = [
        each._replace(run=lambda graph, name=each.name: names.append(name) or graph)
        for each in pipeline.PIPELINE
    ]
    with monkeypatch.context() as patch, rb.config.override(disabled_passes=disabled):
        patch.setattr(pipeline, "PIPELINE", noting)
        pipeline.optimize(graph_of(function, (3, 2)))
    return names


@pytest.mark.parametrize(
    "name", {each.name: 0 for each in pipeline.PIPELINE if each.name in each.switches}
)
def test_each_pass_has_a_switch_that_skips_it_alone(monkeypatch, name):
    everything = names_run(monkeypatch, looping, [])
    assert name in everything and name in PASSES
    assert names_run(monkeypatch, looping, [name]) == [each for each in everything if each != name]


def test_hoist_switches_off_what_a_graph_without_loops_never_gets(monkeypatch):
    assert names_run(monkeypatch, looping, ["hoist"]) == names_run(monkeypatch, rb.tanh, [])


def test_debug_mode_names_the_pass_that_breaks_a_graph(monkeypatch):
    def broken(graph):
        return Graph(graph.inputs, graph.nodes[1:], graph.outputs)

    graph = graph_of(lambda x: rb.exp(rb.tanh(x)), (3,))
    monkeypatch.setattr(pipeline, "always_verify", False)
    pipeline.optimize(graph, {"blocks": broken})
    with rb.config.override(debug=True), pytest.raises(AssertionError, match="after blocks"):
        pipeline.optimize(graph, {"blocks": broken})
