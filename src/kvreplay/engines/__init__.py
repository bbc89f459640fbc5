"""How serving engines differ: one data file an engine."""
