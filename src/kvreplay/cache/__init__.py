"""Prefix caches, counted in blocks. Knows nothing of bytes or GPU time."""
