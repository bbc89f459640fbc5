"""Model, GPU and parallelism to FLOPs, bytes and seconds. Knows nothing of traces."""
