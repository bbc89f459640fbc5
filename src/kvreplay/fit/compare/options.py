"""The options of `run` that mean nothing for a log, which has its own traffic and no target."""

OTHER_TRAFFIC = ("speedup", "growth", "resample", "sessions", "duration", "max_think")
TARGETS = ("slo_ttft", "slo_tpot", "attainment", "window", "price")
