"""The limits in docs/settings.md: up to each all is well, and past it the refusal is clear."""

import pytest
from support.children import in_child
from support.modes import MODES

import rabbet as rb
from rabbet.graph import builder


@pytest.mark.parametrize("mode", MODES)
def test_an_array_has_up_to_64_axes(mode):
    x = rb.ones((2, *[1] * 62, 3))
    assert mode(lambda x: (x + x.sum(axis=0)).sum(), x) == 18
    for grow in (lambda x: x[None], lambda x: rb.stack([x]), lambda x: x.reshape(1, *x.shape)):
        with pytest.raises(rb.RabbetError, match=r"65 axes.* 64"):
            mode(grow, x)


def test_arguments_nest_to_the_documented_depth():
    tree = 1.0
    for _ in range(198):
        tree = {"a": tree}
    f = rb.jit(rb.grad(lambda tree: rb.tree.leaves(tree)[0] * 3))
    assert rb.tree.leaves((f(tree), f(tree))) == [3, 3]
    with pytest.raises(rb.ShapeError, match="deeper than 200"):
        f([tree])


def test_an_endless_python_loop_under_jit_is_refused_with_the_remedy(monkeypatch):
    def endless(x):
        while True:
            x = -x

    monkeypatch.setattr(builder, "MOST_NODES", 1000)
    with pytest.raises(rb.TraceError, match=r"1,000 operations.*rb\.scan"):
        rb.jit(endless)(1.0)


@pytest.mark.parametrize("graph", [False, pytest.param(True, marks=pytest.mark.full)])
def test_each_refusal_needs_less_than_a_gigabyte(graph, tmp_path):
    def refusals(graph, folder):
        import resource

        with open("/proc/self/statm") as file:
            cap = int(file.read().split()[0]) * resource.getpagesize() + 2**30
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))

        def load(header, length=None):
            with open(f"{folder}/file", "wb") as file:
                file.write((length or len(header)).to_bytes(8, "little") + header)
            rb.load(file.name)

        def endless(x):
            while True:
                x = x * 1.5

        loop = []
        loop += [loop, loop]
        tensor = b'{"a":{"dtype":"U8","shape":[9000000000],"data_offsets":[0,9000000000]}}'
        attempts = [
            lambda: rb.zeros((2,) * 10**6),
            lambda: rb.jit(len)(loop),
            lambda: load(b"{}", 2**40),
            lambda: load(tensor),
            lambda: rb.jit(lambda x: rb.broadcast_to(x, (2**20, 2**20)) + 1)(1.0),
            lambda: rb.jit(lambda x: rb.sort(rb.arange(2**40) * x)[0])(1.0),
            *[lambda: rb.jit(endless)(rb.ones(3))] * graph,
        ]
        names = []
        for attempt in attempts:
            try:
                attempt()
            except rb.RabbetError as error:
                names.append(type(error).__name__)
        return names

    expected = ["ShapeError"] * 2 + ["FormatError"] * 2 + ["AllocationError"] * 2
    assert in_child(refusals, graph, str(tmp_path)) == expected + ["TraceError"] * graph
