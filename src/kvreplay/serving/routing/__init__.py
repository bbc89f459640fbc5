"""Which replica gets each request: what a router sees, the built-in routers, and plug-ins."""
