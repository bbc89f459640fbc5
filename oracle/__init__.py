"""Runs traces through vLLM's own scheduler on a CPU. Nothing here imports kvreplay."""

import logging
import os

# vLLM and its dependencies read these when they are imported.
os.environ["VLLM_NO_USAGE_STATS"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"

# Importing vLLM logs an error for each GPU library that is missing.
logging.getLogger("vllm").setLevel(logging.CRITICAL)
