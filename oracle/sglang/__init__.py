"""SGLang 1.0.1."""

from oracle.sglang import stubs

stubs.install()
