"""The models that score relevance. `agla_vllm.registry` lists them."""
