"""Compares plain vLLM, AGLA and a transformers loop on the same requests."""
