"""The SigLIP and SigLIP 2 matcher: each patch's cosine similarity with the query.

This is not the paper's method. SigLIP has no cross-attention, and GradCAM on it localizes the
object less often than the per-patch cosine does.
"""

import math
import threading

import torch
from cachetools import LRUCache
from einops import rearrange
from torch import Tensor
from torch.nn.functional import linear, normalize
from transformers import SiglipModel

from agla_vllm.matching.matchers.base import Checkpoint, Matcher, Window, WindowScores
from agla_vllm.matching.matchers.phrases import extract_phrases
from agla_vllm.matching.relevance import add_proximity_prior

PROMPT_TEMPLATE = "a photo of a"
MAX_PHRASES = 6  # Each costs a text model pass, so adjacent phrases are joined beyond this.
EMBEDDING_CACHE_SIZE = 4096

EmbeddingCacheKey = tuple[str | int | None, ...]  # The cache salt, and then the token ids.


class Siglip(Matcher):
    model_class = SiglipModel
    high_resolution_scale = 2

    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        super().__init__(checkpoint, device)
        self.context_length = self.model.config.text_config.max_position_embeddings
        (self.template_ids,) = self.split_token_windows(PROMPT_TEMPLATE, self.context_length)
        self.template_embedding = self._embed_text([self._build_input_ids([])])
        self._embedding_cache: LRUCache[EmbeddingCacheKey, Tensor] = LRUCache(EMBEDDING_CACHE_SIZE)
        self._cache_lock = threading.Lock()

    def offload_weights(self) -> None:
        with self._cache_lock:
            self._embedding_cache.clear()
        super().offload_weights()

    def encode_pixels(self, pixel_values: Tensor) -> Tensor:
        # A high-resolution image is encoded in tiles, which finds small objects more often than
        # interpolating the position embeddings does.
        tiles_per_side = pixel_values.shape[-1] // self.image_size
        tile_axes = {"i": tiles_per_side, "j": tiles_per_side}
        tiles = rearrange(pixel_values, "b c (i y) (j x) -> (b i j) c y x", **tile_axes)
        output = self.model.vision_model(tiles)
        # Pool each patch separately: attention over one key is 1, which leaves the value path.
        head = self.model.vision_model.head
        value_weight = head.attention.in_proj_weight.chunk(3)[2]
        value_bias = head.attention.in_proj_bias.chunk(3)[2]
        patches = head.attention.out_proj(
            linear(output.last_hidden_state, value_weight, value_bias)
        )
        patches = patches + head.mlp(head.layernorm(patches))
        num_rows = math.isqrt(patches.shape[1])
        patches = rearrange(patches, "(b i j) (y x) d -> b (i y j x) d", **tile_axes, y=num_rows)
        pooled = output.pooler_output.unflatten(0, (len(pixel_values), -1)).mean(1, keepdim=True)
        return normalize(torch.cat([pooled, patches], dim=1), dim=-1)

    def tokenize_query(self, query: str) -> list[list[int]]:
        phrases = extract_phrases(query) or [query.lower()]
        group_size = math.ceil(len(phrases) / MAX_PHRASES)
        texts = [", ".join(phrases[i : i + group_size]) for i in range(0, len(phrases), group_size)]
        max_length = self.context_length - len(self.template_ids) - 1
        # SigLIP 2's tokenizer, unlike SigLIP's, adds no space before the first word.
        return [
            self._build_input_ids(token_ids)
            for text in texts
            for token_ids in self.split_token_windows(f" {text}", max_length)
        ]

    def _build_input_ids(self, token_ids: list[int]) -> list[int]:
        # SigLIP pools the last position, and was trained fully padded with no attention mask.
        input_ids = [*self.template_ids, *token_ids, self.tokenizer.eos_token_id]
        return input_ids + [self.tokenizer.pad_token_id] * (self.context_length - len(input_ids))

    def _embed_text(self, rows: list[list[int]]) -> Tensor:
        input_ids = torch.tensor(rows, device=self.device)
        return normalize(self.model.text_model(input_ids=input_ids).pooler_output, dim=-1)

    def _get_or_embed_windows(self, windows: list[Window]) -> Tensor:
        """Return the windows' text embeddings. They are cached, since queries repeat phrases."""
        keys = [(window.cache_salt, *window.token_ids) for window in windows]
        with self._cache_lock:
            cache = self._embedding_cache
            embeddings = {key: cache[key] for key in keys if key in cache}
        uncached = {
            key: window.token_ids
            for key, window in zip(keys, windows, strict=True)
            if key not in embeddings
        }
        if uncached:
            rows = map(torch.clone, self._embed_text(list(uncached.values())))
            embeddings.update(zip(uncached, rows, strict=True))
            with self._cache_lock:
                self._embedding_cache.update(embeddings)
        return torch.stack([embeddings[key] for key in keys])

    def score_windows(self, features: Tensor, windows: list[Window]) -> WindowScores:
        text_embeddings = self._get_or_embed_windows(windows)
        # Some patches are similar to every text, so subtract the similarity to the bare template.
        directions = text_embeddings - self.template_embedding
        patch_scores = torch.einsum("wpd,wd->wp", features[:, 1:], directions)
        return WindowScores(patch_scores, (features[:, 0] * text_embeddings).sum(1))

    def merge_window_scores(self, grids: Tensor) -> Tensor:
        return add_proximity_prior(grids).amax(0)  # Each phrase's peak keeps the maximum score.

    def get_mask_ratio(self, cosine: float) -> float:
        # A heuristic: SigLIP's cosines are near 0, so the paper's cosine / 2 would mask nothing.
        return min(max(0.15 + cosine, 0.05), 0.30)
