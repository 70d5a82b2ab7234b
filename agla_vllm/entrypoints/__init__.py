"""Additions to vLLM's HTTP server and to `vllm run-batch`."""
