"""Loading machine code and running it: the way in from Python, the workspace and the threads."""
