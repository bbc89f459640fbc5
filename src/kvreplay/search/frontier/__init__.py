"""Throughput for each GPU against speed for each user."""
