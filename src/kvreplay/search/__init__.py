"""Questions that take many runs: each makes experiments, and has them evaluated."""
