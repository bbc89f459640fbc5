"""Options resolved into an `Experiment`, and that as the simulator takes it."""
