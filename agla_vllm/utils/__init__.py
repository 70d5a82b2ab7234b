"""Helpers that import nothing of vLLM or of the other subpackages."""
