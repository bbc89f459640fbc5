"""Replay LLM serving traces through prefix caches, a roofline and a cluster simulator.

The names in __init__.pyi are the library, and each loads on first use. Submodules are not public.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
