"""The plugin's logger."""

import logging

logger = logging.getLogger("vllm.agla")  # vLLM configures only the loggers under "vllm".
