"""From a graph to a plan, for any device: materialisation, fusion, aliasing and memory."""
