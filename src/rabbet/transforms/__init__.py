"""Gradients, batching and control flow: graph in, graph out."""

__all__: list[str] = []
