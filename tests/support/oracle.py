"""AGLA as a plain transformers loop with two KV caches, sharing no code with the product."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import transformers as hf


@dataclass
class OracleResult:
    tokens: list
    num_changed_tokens: int  # The number of steps at which fusion changed the top-1 token.
    first_ambiguous_step: int | None  # The first step with several candidate tokens.
    raw_logprobs: list = field(default_factory=list)  # The primary's, at each step.
    fused_logprobs: list = field(default_factory=list)


@dataclass
class TransformedImages:
    """Images with a transform of their processed pixels, or a mask over their tokens."""

    images: list
    transform_pixels: Callable | None = None
    keep_mask: torch.Tensor | None = None


class Oracle:
    def __init__(self, name, **processor_options):
        self.model = hf.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
        self.processor = hf.AutoProcessor.from_pretrained(name, **processor_options)

    @torch.no_grad()
    def iter_logits(self, text, images):
        """Yield each step's logits. The caller sends the sampled token."""
        transformed = images if isinstance(images, TransformedImages) else TransformedImages(images)
        inputs = self.processor(text=text, images=transformed.images, return_tensors="pt")
        if transformed.transform_pixels:
            inputs["pixel_values"] = transformed.transform_pixels(inputs["pixel_values"])

        def mask_image_tokens(_module, _args, kwargs):
            if transformed.keep_mask is not None:
                is_image = inputs["input_ids"] == self.model.config.image_token_id
                kwargs["inputs_embeds"][is_image] *= transformed.keep_mask[:, None]

        with self.model.get_decoder().register_forward_pre_hook(
            mask_image_tokens, with_kwargs=True
        ):
            output = self.model(**inputs)
        # Qwen-VL keeps a prompt's position offset on the model, which both sequences share.
        offset = getattr(self.model.model, "rope_deltas", None)
        while True:
            token = yield output.logits[0, -1].double()
            self.model.model.rope_deltas = offset
            output = self.model(torch.tensor([[token]]), cache=output.cache)

    @staticmethod
    def fuse_logits(primary_logits, sibling_logits, alpha, beta, method="agla"):
        """Return the fused logits. As in the paper, the plausibility mask uses probabilities."""
        probabilities = primary_logits.softmax(0)
        is_candidate = (probabilities >= beta * probabilities.max()) & primary_logits.isfinite()
        vcd = (1 + alpha) * primary_logits - alpha * sibling_logits
        agla = primary_logits + alpha * sibling_logits
        fused = {"agla": agla, "vcd": vcd, "view-only": sibling_logits}[method]
        return torch.where(is_candidate, fused, -torch.inf)

    def compute_first_distribution(self, text, images, views, alpha, beta, temperature):
        primary_logits = next(self.iter_logits(text, images))
        sibling_logits = next(self.iter_logits(text, views))
        fused_logits = self.fuse_logits(primary_logits, sibling_logits, alpha, beta)
        return (fused_logits / temperature).softmax(0)

    def decode_greedy(
        self,
        text,
        images,
        views,
        max_tokens,
        alpha=2.0,
        beta=0.5,
        stop_token_ids=(),
        allowed_token_ids=None,
        method="agla",
        adjust=None,
    ):
        """Decode greedily. `adjust(logits, tokens)` edits the primary's logits before the mask."""
        generators = self.iter_logits(text, images), self.iter_logits(text, views)
        result, token = OracleResult([], 0, None), None
        while len(result.tokens) < max_tokens and token not in stop_token_ids:
            primary_logits, sibling_logits = (generator.send(token) for generator in generators)
            if allowed_token_ids is not None:
                masked_ids = [i for i in range(len(primary_logits)) if i not in allowed_token_ids]
                primary_logits[masked_ids] = -torch.inf
            result.raw_logprobs.append(primary_logits.log_softmax(0))
            if adjust:
                adjust(primary_logits, result.tokens)
            fused_logits = self.fuse_logits(primary_logits, sibling_logits, alpha, beta, method)
            result.fused_logprobs.append(fused_logits.log_softmax(0))
            if result.first_ambiguous_step is None and fused_logits.isfinite().sum() > 1:
                result.first_ambiguous_step = len(result.tokens)
            token = int(fused_logits.argmax())
            result.num_changed_tokens += token != int(primary_logits.argmax())
            result.tokens.append(token)
        return result
