"""Automatic differentiation, as users call it."""
