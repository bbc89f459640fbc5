"""`kvreplay serve`: simulated replicas behind the engines' HTTP API."""
