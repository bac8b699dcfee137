"""Dtypes, sizes, trees, errors and settings: what every other layer builds on."""
