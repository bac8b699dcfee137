"""From a graph to a plan, for any device. `plan.py` runs the stages in order."""
