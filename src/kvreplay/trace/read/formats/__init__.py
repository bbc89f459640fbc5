"""The trace formats, a module for each family of them; table.py lists them."""
