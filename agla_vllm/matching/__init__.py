"""Matchers, relevance and views. Nothing here imports vLLM."""
