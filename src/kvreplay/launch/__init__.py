"""The commands that start a planned deployment, a module for each engine."""
