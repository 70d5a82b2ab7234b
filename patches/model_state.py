"""`DefaultModelState`: masks a `feature` sibling's embeddings after they are gathered."""

import functools
from typing import Any
from weakref import WeakKeyDictionary

from agla_vllm.protocol import get_metadata
from agla_vllm.worker.embedding_mask import EmbeddingMaskState

from .patching import Function, patch_function

_mask_states: WeakKeyDictionary[object, EmbeddingMaskState] = WeakKeyDictionary()


@functools.cache
def install() -> None:
    from vllm.v1.worker.gpu.model_states.default import DefaultModelState

    @patch_function(DefaultModelState, "add_request", "self", "req_index", "new_req_data")
    def add_request(original: Function, self: Any, req_index: int, new_req_data: Any) -> None:
        original(self, req_index, new_req_data)
        metadata = get_metadata(new_req_data.sampling_params)
        mask_state = _mask_states.setdefault(self, EmbeddingMaskState())
        mask_state.add_request(req_index, metadata.masked_positions if metadata else ())

    parameters = "self", "scheduled_encoder_inputs", "input_batch", "req_states"

    @patch_function(DefaultModelState, "prepare_inputs_embeds", *parameters)
    def prepare_inputs_embeds(
        original: Function, self: Any, encoder_inputs: Any, input_batch: Any, req_states: Any
    ) -> Any:
        embeddings = original(self, encoder_inputs, input_batch, req_states)
        if mask_state := _mask_states.get(self):
            mask_state.apply_mask(embeddings, input_batch)
        return embeddings
