"""Replay LLM serving traces through prefix caches, a roofline and a cluster simulator."""
