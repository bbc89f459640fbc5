"""Roofline questions that need no trace. Each function returns a `Sheet`."""
