"""The tree of a trace's prefixes: how it is built, walked and rewritten."""
