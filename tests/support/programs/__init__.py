"""Random programs, whose compiled results must be those of eager code.

`writer` makes them from `statements` and `layers`, `program` runs and compares them, `shrinking`
makes a failure small, and `machines` varies what they are compiled for. `stateful` has a second
kind of program, which is about state and not arithmetic.
"""
