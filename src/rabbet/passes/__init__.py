"""From graph to graph. `pipeline` lists the passes in the order in which they run."""
