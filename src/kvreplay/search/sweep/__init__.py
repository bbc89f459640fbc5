"""A grid of runs, saved point by point."""
