"""`kvreplay run`: hits, bounds and latencies of one deployment."""
