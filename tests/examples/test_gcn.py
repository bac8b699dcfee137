import pytest
from support.examples import example


@pytest.mark.parametrize(
    "options",
    [("--nodes", 600, "--labelled", 100, "--steps", 30), pytest.param((), marks=pytest.mark.full)],
)
def test_the_graph_network_learns_what_a_nodes_own_features_do_not_tell(options):
    linked, alone = example("gcn", *options)
    assert linked > 0.95 and alone < 0.5
