"""A module for each trace format; table.py lists them."""
