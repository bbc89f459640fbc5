"""Runs traces through vLLM's and SGLang's own schedulers on a CPU, without kvreplay."""

import logging
import os
import warnings

# The engines and their dependencies read these when they are imported.
os.environ["VLLM_NO_USAGE_STATS"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["SGLANG_HOST_IP"] = "127.0.0.1"

# Importing an engine logs an error for each GPU library that is missing.
logging.getLogger("vllm").setLevel(logging.CRITICAL)
logging.getLogger("sglang").setLevel(logging.CRITICAL)
warnings.filterwarnings("ignore", module="sglang")
