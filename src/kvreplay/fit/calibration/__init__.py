"""Measured latencies: how far the simulator is from them, and fitting it to them."""
