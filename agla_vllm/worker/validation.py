"""Start-up checks that need the loaded model: its sampler, and the memory that it leaves."""

from vllm.config import ModelConfig
from vllm.utils.mem_constants import GiB_bytes
from vllm.v1.worker.gpu.sample.sampler import Sampler

from agla_vllm.errors import IncompatibleConfigError, MatcherError
from agla_vllm.protocol import GpuReservation
from agla_vllm.utils.logging import logger


def validate_sampler(sampler: object, model_config: ModelConfig) -> None:
    """Reject a model that has replaced vLLM's sampler, which only the loaded model decides.

    `sampler` is None on every pipeline stage but the last.
    """
    if sampler is not None and type(sampler) is not Sampler:
        raise IncompatibleConfigError(
            f"{model_config.architecture}, which has its own sampler ({type(sampler).__name__})"
        )


def subtract_reservation(available_bytes: int, reservation: GpuReservation) -> int:
    """Return the bytes that remain for the KV cache. Raises MatcherError if there are none."""
    if available_bytes <= reservation.num_bytes:
        raise MatcherError(
            f"Only {available_bytes / GiB_bytes:.2f} GiB is free after loading the model. "
            f"{reservation.description}"
        )
    logger.info("%s", reservation.description)
    return available_bytes - reservation.num_bytes
