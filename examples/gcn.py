"""A graph convolution network finds the communities of a generated graph from a few labels.

    python examples/gcn.py
    python examples/gcn.py --nodes 1000000

A node's own features say little about its community. Those of its neighbours, together, say more.
"""

import argparse

import numpy as np

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import nn, optim, sparse

COMMUNITIES, FEATURES, EDGES = 5, 32, 6  # edges that each node starts


def generated_graph(nodes, rng):
    """An adjacency matrix, features and labels. Four edges in five stay within a community."""
    labels = np.arange(nodes) % COMMUNITIES
    source = np.repeat(np.arange(nodes), EDGES)
    alike = rng.integers(nodes // COMMUNITIES, size=len(source)) * COMMUNITIES + labels[source]
    target = np.where(rng.random(len(source)) < 0.8, alike, rng.integers(nodes, size=len(source)))
    edges = sparse.coo_array((np.ones(len(source), np.float32), (source, target)), (nodes, nodes))
    centres = 0.2 * rng.standard_normal((COMMUNITIES, FEATURES), np.float32)
    features = centres[labels] + rng.standard_normal((nodes, FEATURES), np.float32)
    return edges + edges.T, rb.asarray(features), rb.asarray(labels)


def normalized(adjacency):
    """With a loop at each node, and divided by the roots of both ends' degrees."""
    looped = adjacency + sparse.eye_array(adjacency.shape[0], dtype=rb.float32)
    scale = looped.sum(axis=1) ** -0.5
    return looped * scale * scale[:, None]


class GCN(nn.Module):
    def __init__(self, hidden=32):
        super().__init__()
        self.first, self.second = nn.Linear(FEATURES, hidden), nn.Linear(hidden, COMMUNITIES)
        self.dropout = nn.Dropout(0.5)

    def forward(self, graph, x):
        hidden = F.relu(graph @ self.first(x))
        return graph @ self.second(self.dropout(hidden))


def accuracy_with(graph, features, labels, known, steps):
    """On the other nodes, after training on the first `known`."""
    model = GCN()
    optimizer = optim.Adam(model, lr=0.01, weight_decay=5e-4)

    def loss(model):
        return F.cross_entropy(model(graph, features)[:known], labels[:known])

    step = rb.jit(lambda: optimizer.step(rb.grad(loss)(model)))
    for _ in range(steps):
        step()
    right = model.eval()(graph, features).argmax(axis=1) == labels
    return float(right[known:].mean())


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, default=20_000)
    parser.add_argument("--labelled", type=int, default=200)
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args(argv)
    if not COMMUNITIES <= options.labelled < options.nodes:
        parser.error(f"--labelled must be at least {COMMUNITIES}, and less than --nodes")

    rb.random.seed(0)
    adjacency, *nodes = generated_graph(options.nodes, np.random.default_rng(0))
    graphs = normalized(adjacency), sparse.eye_array(options.nodes, dtype=rb.float32)
    linked, alone = (accuracy_with(g, *nodes, options.labelled, options.steps) for g in graphs)
    print(f"{linked:.1%} of the unlabelled nodes are right, and {alone:.1%} without the edges.")
    return linked, alone


if __name__ == "__main__":
    main()
