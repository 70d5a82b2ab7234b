"""Changes to the attention layers of transformers' BLIP: two optimizations and one bug fix."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from agla_vllm.utils.onednn import batched_linear


def replace_attention_layers(model: Any) -> None:
    """Replace image self-attention and text cross-attention with faster equivalents."""
    for layer in model.vision_model.encoder.layers:
        layer.self_attn = FusedImageAttention(layer.self_attn)
    for layer in model.text_encoder.encoder.layer:
        layer.crossattention = CrossAttention(layer.crossattention)


def patch_attention_mask(cross_attention: Any) -> None:
    """Make a cross-attention layer ignore padding.

    transformers passes the mask as `attention_mask`, but reads `encoder_attention_mask`.
    """

    def forward_mask(_module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, {"encoder_attention_mask": kwargs.get("attention_mask"), **kwargs}

    cross_attention.self.register_forward_pre_hook(forward_mask, with_kwargs=True)


class FusedImageAttention(nn.Module):
    """Self-attention through SDPA. The original materializes attention matrices that are unused."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.original = original

    def forward(self, hidden_states: Tensor, **_: Any) -> tuple[Tensor, None]:
        qkv = self.original.qkv(hidden_states).unflatten(2, (3, self.original.num_heads, -1))
        context = scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
        return self.original.projection(context.transpose(1, 2).flatten(2)), None


class CrossAttention(nn.Module):
    """Cross-attention for the rows that have an image. Later rows are returned unchanged."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.original = original
        self.dropout = original.self.dropout  # Its input is the attention probabilities.

    def forward(
        self, hidden_states: Tensor, encoder_hidden_states: Tensor, **_: Any
    ) -> tuple[Tensor, None]:
        num_images, num_tokens = len(encoder_hidden_states), hidden_states.shape[1]
        multimodal_states, text_only_states = hidden_states[:num_images], hidden_states[num_images:]
        if num_tokens > self.original.self.attention_head_size:  # Folding would cost more.
            output = self.original(multimodal_states, encoder_hidden_states=encoder_hidden_states)[
                0
            ]
        else:
            context = self._compute_folded_attention(multimodal_states, encoder_hidden_states)
            output = self.original.output(context, multimodal_states)
        return torch.cat([output, text_only_states]), None

    def _compute_folded_attention(self, hidden_states: Tensor, image_features: Tensor) -> Tensor:
        """Apply the key and value weights to the few text tokens, not to the 577 image tokens."""
        attention = self.original.self
        head_shape = attention.num_attention_heads, attention.attention_head_size
        key_weight = attention.key.weight.unflatten(0, head_shape)
        value_weight = attention.value.weight.unflatten(0, head_shape)
        # b: batch, t: token, h: head, d: head size, w: image hidden size.
        queries = attention.query(hidden_states).unflatten(2, head_shape) * head_shape[1] ** -0.5
        folded_queries = torch.einsum("bthd,hdw->bhtw", queries, key_weight)
        # The key bias adds a constant to every patch's score, which softmax cancels.
        probabilities = self.dropout(batched_linear(folded_queries, image_features).softmax(-1))
        pooled_features = batched_linear(probabilities, image_features.mT)
        values = torch.einsum("bhtw,hdw->bthd", pooled_features, value_weight)
        # GradCAM clamps the gradient of the probabilities, so the bias must contribute to it.
        bias = probabilities.sum(-1).mT[..., None] * attention.value.bias.view(head_shape)
        return (values + bias).flatten(2)
