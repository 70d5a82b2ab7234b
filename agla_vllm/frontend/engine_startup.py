"""Starts one of vLLM's engines together with its AGLA front end."""

from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig

from agla_vllm.config import AglaConfig
from agla_vllm.frontend.accessor import attach_frontend
from agla_vllm.frontend.frontend import AglaFrontend
from agla_vllm.frontend.sibling_dispatcher import SiblingDispatcher
from agla_vllm.protocol import get_reservation


def start_engine(
    engine: Any,
    initialize: Callable[[], None],
    vllm_config: VllmConfig,
    dispatcher_class: type[SiblingDispatcher],
) -> None:
    """Run the engine's constructor, `initialize`, then attach a front end if AGLA is on."""
    try:
        initialize()
    except Exception as error:
        # vLLM's errors about a KV cache that is too small do not mention the reservation.
        if reservation := get_reservation(vllm_config.additional_config):
            error.add_note(f"If the cause is a lack of GPU memory: {reservation.description}")
        raise
    if config := AglaConfig.from_additional_config(vllm_config.additional_config):
        try:
            attach_frontend(engine, AglaFrontend(engine, config, dispatcher_class))
        except BaseException:
            engine.engine_core.shutdown()
            raise
