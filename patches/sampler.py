"""`Sampler`: a logits processor cannot see the sampled tokens, so this passes them to ours."""

import functools
from typing import Any

from vllm.config import VllmConfig

from agla_vllm.protocol import TOP1_CHANGED_SENTINEL
from agla_vllm.worker.logits_processor import FusionLogitsProcessor

from . import gpu_worker, model_state
from .patching import Function, patch_function


class PatchingLogitsProcessor(FusionLogitsProcessor):
    """The entry in `logits_processors`, which installs a worker's patches.

    Front ends import it too, but only workers construct it: on every pipeline stage.
    """

    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        install()
        model_state.install()
        gpu_worker.register_config(vllm_config)
        super().__init__(vllm_config, *args, **kwargs)


@functools.cache
def install() -> None:
    from vllm.v1.worker.gpu import async_utils
    from vllm.v1.worker.gpu.sample.sampler import Sampler

    @patch_function(Sampler, "__call__", "self", "logits", "input_batch")
    def sample(original: Function, self: Sampler, *args: Any, **kwargs: Any) -> Any:
        output = original(self, *args, **kwargs)
        if isinstance(processor := self.logits_processors[-1], FusionLogitsProcessor):
            processor.postprocess_sampler_output(output)
        return output

    @patch_function(async_utils, "raise_if_nan_logits", "num_nans_in_logits")
    def raise_if_nan_logits(original: Function, num_nans: dict[str, int]) -> None:
        original({key: count for key, count in num_nans.items() if count != TOP1_CHANGED_SENTINEL})
