"""BLIP matchers: GradCAM on one cross-attention layer of the text encoder."""

import re
import threading
from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity
from torch.nn.utils.rnn import pad_sequence
from transformers import BlipConfig, BlipForImageTextRetrieval, BlipForQuestionAnswering

from agla_vllm.matching.matchers.base import Checkpoint, Matcher, Window, WindowScores
from agla_vllm.matching.matchers.blip_attention import (
    patch_attention_mask,
    replace_attention_layers,
)
from agla_vllm.matching.relevance import add_proximity_prior

BERT_BASE_HIDDEN_SIZE = 768


class Blip(Matcher):
    gradcam_layer_index: ClassVar[int]

    @classmethod
    def update_config(cls, config: BlipConfig) -> BlipConfig:
        # The original BLIP's values. Converted checkpoints load without error under wrong ones.
        config.vision_config.layer_norm_eps = 1e-6
        if config.text_config.hidden_size == BERT_BASE_HIDDEN_SIZE:
            config.text_config.num_attention_heads = 12
        return config

    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        super().__init__(checkpoint, device)
        replace_attention_layers(self.model)
        # [ENC] is the last embedding. The tokenizer has no entry for it.
        self.enc_token_id = self.model.config.text_config.vocab_size - 1

    def encode_pixels(self, pixel_values: Tensor) -> Tensor:
        return self.model.vision_model(pixel_values).last_hidden_state

    def tokenize_query(self, query: str) -> list[list[int]]:
        text = re.sub(r'[.!"()*#:;~]', " ", query.lower())
        context_length = self.model.config.text_config.max_position_embeddings
        return [
            [self.tokenizer.cls_token_id, *token_ids, self.tokenizer.sep_token_id]
            for token_ids in self.split_token_windows(text, context_length - 2)
        ]

    def score_windows(self, features: Tensor, windows: list[Window]) -> WindowScores:
        rows = [torch.tensor(window.token_ids) for window in windows]
        input_ids = pad_sequence(rows, batch_first=True).to(self.device)
        lengths = torch.tensor([len(row) for row in rows], device=self.device)[:, None]
        positions = torch.arange(input_ids.shape[1], device=self.device)
        # An additive 4D mask: given a 2D mask, transformers would synchronize with the device.
        attention_mask = torch.where(positions < lengths, 0.0, -torch.inf)[:, None, None]
        gradcam, cosines = self.compute_gradcam(features, input_ids, attention_mask)
        is_word = (positions > 0) & (positions < lengths - 1)
        scores = (gradcam * is_word[..., None]).sum(1) / is_word.sum(1, keepdim=True).clamp(min=1)
        return WindowScores(scores[:, 1:], cosines)  # Column 0 is the image's class token.

    def compute_gradcam(
        self, features: Tensor, input_ids: Tensor, attention_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return attention times its positive gradient [window, token, patch], and the cosines."""
        attention: list[Tensor] = []
        thread_id = threading.get_ident()

        def capture_attention(
            _module: torch.nn.Module, _args: object, probabilities: Tensor
        ) -> Tensor:
            # If this pass hangs, its hook also fires for the passes of the replacement thread.
            if threading.get_ident() != thread_id:
                return probabilities
            # The weights are frozen, so the backward pass stops here.
            attention.append(probabilities.detach().requires_grad_())
            return attention[0]

        layer = self.model.text_encoder.encoder.layer[self.gradcam_layer_index]
        dropout = layer.crossattention.dropout
        with torch.enable_grad(), dropout.register_forward_hook(capture_attention):
            logits, cosines = self.compute_match_scores(features, input_ids, attention_mask)
            # Windows are independent, so the gradient of the sum is the per-window gradient.
            (gradient,) = torch.autograd.grad(logits.sum(), attention)
        return (attention[0].detach() * gradient.clamp(min=0)).mean(1), cosines.detach()

    def encode_text(self, features: Tensor, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Return the text encoder's hidden states. Rows from len(features) on are text-only."""
        input_ids = input_ids.clone()
        input_ids[: len(features), 0] = self.enc_token_id  # Only multimodal rows start with [ENC].
        encoder = self.model.text_encoder
        return encoder(input_ids, attention_mask=attention_mask, encoder_hidden_states=features)[0]

    def merge_window_scores(self, grids: Tensor) -> Tensor:
        return grids.mean(0)

    @abstractmethod
    def compute_match_scores(
        self, features: Tensor, input_ids: Tensor, attention_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each window's GradCAM target logit and image-text cosine similarity."""


class BlipItm(Blip):
    """The paper's matcher: GradCAM of the image-text matching logit."""

    model_class = BlipForImageTextRetrieval
    gradcam_layer_index = 6
    supports_half_precision = False  # In float16, the mask differs from LAVIS's.

    def compute_match_scores(
        self, features: Tensor, input_ids: Tensor, attention_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        # One pass for the multimodal and text-only rows, since reading the weights dominates.
        hidden_states = self.encode_text(
            features, torch.cat([input_ids] * 2), torch.cat([attention_mask] * 2)
        )
        multimodal_states, text_only_states = hidden_states[:, 0].chunk(2)
        text_embeddings = self.model.text_proj(text_only_states)
        image_embeddings = self.model.vision_proj(features[:, 0])
        match_logits = self.model.itm_head(multimodal_states)[:, 1]
        return match_logits, cosine_similarity(text_embeddings, image_embeddings)

    def get_mask_ratio(self, cosine: float) -> float:
        return max(cosine / 2, 0.0)


class BlipVqa(Blip):
    """GradCAM of logit("yes") - logit("no"), which localizes better than the top-1 logit."""

    model_class = BlipForQuestionAnswering
    gradcam_layer_index = 7

    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        super().__init__(checkpoint, device)
        for layer in self.model.text_decoder.bert.encoder.layer:
            patch_attention_mask(layer.crossattention)

    def compute_match_scores(
        self, features: Tensor, input_ids: Tensor, attention_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        yes_token_id, no_token_id = self.tokenizer.convert_tokens_to_ids(["yes", "no"])
        num_windows, start_token_id = len(input_ids), self.model.decoder_start_token_id
        logits = self.model.text_decoder(
            input_ids=torch.full((num_windows, 1), start_token_id, device=self.device),
            encoder_hidden_states=self.encode_text(features, input_ids, attention_mask),
            encoder_attention_mask=attention_mask,
            use_cache=False,
        ).logits[:, 0]
        cosines = features.new_zeros(num_windows)  # This model has no contrastive head.
        return logits[:, yes_token_id] - logits[:, no_token_id], cosines

    def merge_window_scores(self, grids: Tensor) -> Tensor:
        return add_proximity_prior(super().merge_window_scores(grids))

    def get_mask_ratio(self, cosine: float) -> float:
        return 0.2  # BLIP-ITM's mask ratio at a cosine of 0.4.
