"""Results to terminal tables, files, charts and HTML."""
