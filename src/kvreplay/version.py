"""Which release and which build is running."""

from importlib.util import find_spec

VERSION = "0.3.0"
__version__ = VERSION


def is_compiled() -> bool:
    return find_spec("kvreplay.native__mypyc") is not None
