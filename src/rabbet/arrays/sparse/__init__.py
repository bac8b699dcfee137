"""Sparse arrays: a `Pattern` of places, and a dense vector of the values stored there."""
