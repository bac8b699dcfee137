"""The steps of the `hoist` pass."""
