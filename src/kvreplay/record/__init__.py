"""Records live traffic as a trace: an ASGI middleware, and a reverse proxy to put it around."""
