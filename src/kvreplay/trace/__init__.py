"""Files to a validated `Trace`. Knows nothing of caches or GPUs."""
