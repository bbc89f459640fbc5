"""The discrete-event simulation: replicas, schedulers, routers and KV transfer."""
