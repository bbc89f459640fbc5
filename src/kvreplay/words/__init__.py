"""Numbers, names and notices as text."""
