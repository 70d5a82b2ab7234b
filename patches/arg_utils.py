"""`EngineArgs`: adds the flags, and installs the other patches when an engine is configured."""

import argparse
import functools
import sys
from typing import Any

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs

from agla_vllm import arg_utils
from agla_vllm.config import AglaConfig

from .patching import Function, patch_function


@functools.cache
def install() -> None:
    @patch_function(EngineArgs, "add_cli_args", "parser")
    def add_cli_args(
        original: Function, parser: argparse.ArgumentParser
    ) -> argparse.ArgumentParser:
        return arg_utils.add_cli_args(original(parser))

    @patch_function(EngineArgs, "create_engine_config", "self")
    def create_engine_config(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        config = AglaConfig.from_additional_config(self.additional_config)
        vllm_config = original(self, *args, **kwargs)
        if config is not None:
            enable_agla(config, vllm_config)
        _install_request_patches()
        return vllm_config


def _install_request_patches() -> None:
    """Install the patches that read AGLA's keys. An engine without AGLA rejects those keys."""
    from . import input_processor

    input_processor.install()
    if "vllm.entrypoints.launchers.app" in sys.modules:  # The process may serve HTTP.
        from . import api_server, http_request

        api_server.install()
        http_request.install()


def enable_agla(config: AglaConfig, vllm_config: VllmConfig) -> None:
    """Validate `vllm_config`, and add the scheduler and the logits processor to it."""
    from agla_vllm.startup import compatibility
    from agla_vllm.startup.matcher_placement import place_matcher

    compatibility.validate_vllm_version()
    compatibility.validate_vllm_config(vllm_config)
    compatibility.validate_view_config(config, vllm_config)
    compatibility.validate_matcher_config(config)
    place_matcher(config, vllm_config)

    from . import async_llm, engine_core, llm_engine, output_processor, renderer

    for module in (async_llm, llm_engine, renderer, output_processor, engine_core):
        module.install()
    # The engine core and the workers may be other processes. Loading these installs their patches.
    vllm_config.scheduler_config.scheduler_cls = f"{__package__}.engine_core.create_scheduler"
    model_config = vllm_config.model_config
    model_config.logits_processors = [
        *(model_config.logits_processors or ()),
        f"{__package__}.sampler:PatchingLogitsProcessor",
    ]
