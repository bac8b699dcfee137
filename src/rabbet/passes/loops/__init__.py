"""The passes that leave in each loop only the work that has to wait for the step before."""
