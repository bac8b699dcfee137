"""Rules that make a graph do less, and the lowering that planning relies on."""
