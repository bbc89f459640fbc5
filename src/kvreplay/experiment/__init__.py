"""Options resolved into an `Experiment`, and its traffic and cluster for the simulator."""
