"""Replicas that start, drain, change roles and fail."""
