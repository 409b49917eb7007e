"""attnc inside vLLM, beside vLLM's own attention."""
