"""Eviction policies, a file each. `table` names them."""
