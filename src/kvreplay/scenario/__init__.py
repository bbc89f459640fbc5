"""Settings to what is simulated: the one builder for run, plan, sweep and validate."""
