"""One engine instance, in vLLM's terms: scheduler, KV cache manager, sequences and steps."""
