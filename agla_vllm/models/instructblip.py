"""InstructBLIP: vLLM's BLIP-2, with a Q-Former that attends to the prompt as well as the image."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchFeature, InstructBlipConfig, InstructBlipQFormerModel
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.model_executor.models import blip2
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.inputs import MultiModalFieldConfig
from vllm.multimodal.parse import ImageEmbeddingItems

INSTRUCTION_KWARG = "instruction"
PADDING_ID = -1  # Not a token id, since a prompt can contain the tokenizer's pad token.


class InstructBlipProcessingInfo(blip2.Blip2ProcessingInfo):
    def get_hf_config(self) -> InstructBlipConfig:
        config = self.ctx.get_hf_config(InstructBlipConfig)
        if not config.use_decoder_only_language_model:
            raise ValueError(
                "InstructBLIP with Flan-T5 (use_decoder_only_language_model=False) is not "
                "supported. Use a Vicuna checkpoint."
            )
        return config


class InstructBlipMultiModalProcessor(blip2.Blip2MultiModalProcessor):
    def apply(self, inputs: Any, timing_ctx: Any) -> Any:
        """Pass the prompt as a processor kwarg, so that it is in every image cache key.

        vLLM hashes the processor kwargs with each image, even one that has a `uuid`.
        """
        if isinstance(inputs.mm_data_items.get("image"), ImageEmbeddingItems):
            raise VLLMValidationError("InstructBLIP does not support image_embeds. Send the image.")
        text = self.info.get_tokenizer().decode(inputs.prompt, skip_special_tokens=True)
        processor_kwargs = {**inputs.hf_processor_mm_kwargs, INSTRUCTION_KWARG: text}
        return super().apply(
            dataclasses.replace(inputs, hf_processor_mm_kwargs=processor_kwargs), timing_ctx
        )

    def _call_hf_processor(
        self, hf_data: Mapping[str, Any], hf_kwargs: Mapping[str, Any]
    ) -> BatchFeature:
        processor_kwargs = dict(hf_kwargs)
        texts = [processor_kwargs.pop(INSTRUCTION_KWARG)] * len(hf_data["images"])
        processed = super()._call_hf_processor(hf_data, processor_kwargs)
        max_length = self.info.get_hf_config().qformer_config.max_position_embeddings
        processed["qformer_input_ids"] = self.info.get_hf_processor().qformer_tokenizer(
            texts, truncation=True, max_length=max_length, return_tensors="pt"
        )["input_ids"]
        return processed

    def _get_mm_fields_config(self, *args: Any) -> Mapping[str, MultiModalFieldConfig]:
        field_config = MultiModalFieldConfig.batched("image")
        return {"pixel_values": field_config, "qformer_input_ids": field_config}


@MULTIMODAL_REGISTRY.register_processor(
    InstructBlipMultiModalProcessor,
    info=InstructBlipProcessingInfo,
    dummy_inputs=blip2.Blip2DummyInputsBuilder,
)
class InstructBlipForConditionalGeneration(blip2.Blip2ForConditionalGeneration):
    supports_tower_connector_lora = False

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        # vLLM's Q-Former has no word embeddings, and no mask for prompts of different lengths.
        with self._mark_tower_model(vllm_config, "image"):
            self.qformer = InstructBlipQFormerModel._from_config(
                self.config.qformer_config, dtype=vllm_config.model_config.dtype
            )

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        # Older checkpoints include the position_ids buffer, which is a constant arange.
        return super().load_weights(
            (name, weight) for name, weight in weights if not name.endswith(".position_ids")
        )

    def embed_multimodal(self, **inputs: Any) -> Any:
        if "pixel_values" not in inputs:
            return []
        image_features = self.vision_model(inputs["pixel_values"])
        input_ids = pad_sequence(
            list(inputs["qformer_input_ids"]), batch_first=True, padding_value=PADDING_ID
        )
        queries = self.query_tokens.expand(len(image_features), -1, -1)
        hidden_states = self.qformer(
            input_ids=input_ids.clamp(min=0),
            attention_mask=_build_attention_mask(input_ids, queries),
            query_embeds=queries,
            encoder_hidden_states=image_features,
        ).last_hidden_state
        return self.language_projection(hidden_states[:, : queries.shape[1]])


def _build_attention_mask(input_ids: Tensor, queries: Tensor) -> Tensor:
    """Return an additive 4D mask. With a 2D mask, transformers synchronizes with the device."""
    mask = torch.where(input_ids == PADDING_ID, -torch.inf, 0.0).to(queries.dtype)
    return pad(mask, (queries.shape[1], 0))[:, None, None]
