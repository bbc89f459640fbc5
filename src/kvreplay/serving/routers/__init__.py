"""Routers, a file each. `table` names them."""
