"""Every run-time patch to vLLM, with one module per patched class.

Only `arg_utils` is installed in every process. It installs the others when an engine is configured.
"""


def register() -> None:
    """The `vllm.general_plugins` entry point, which vLLM calls once in each of its processes."""
    from agla_vllm import models

    from . import arg_utils

    arg_utils.install()
    models.register()
