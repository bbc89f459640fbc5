"""Settings in, results out. Never prints."""
