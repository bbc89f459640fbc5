"""Runs traces through vLLM's own scheduler on a CPU. Nothing here imports kvreplay."""

import os

# vLLM and its dependencies read these when they are imported.
os.environ["VLLM_NO_USAGE_STATS"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL")  # it logs missing GPU kernels as errors
