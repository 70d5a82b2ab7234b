"""Loads LAVIS's BLIP-ITM checkpoints, such as model_large_retrieval_coco.pth."""

import math
import pickle
import re
import zipfile

import torch
from torch import Tensor
from torch.nn.functional import interpolate
from transformers import AutoTokenizer, BlipConfig
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from agla_vllm.matching.matchers.base import Checkpoint
from agla_vllm.matching.matchers.blip import BlipItm

# A checkpoint holds only weights. These settings are LAVIS's.
TOKENIZER_NAME = "bert-base-uncased"  # The name under which LAVIS caches it.
IMAGE_SIZE = 384
HEAD_SIZE = 64

POSITION_EMBEDDING_KEY = "vision_model.embeddings.position_embedding"
REQUIRED_KEYS = {POSITION_EMBEDDING_KEY, "itm_head.weight", "text_proj.weight"}
LAVIS_TO_HF_PATTERNS = {
    r"^visual_encoder\.": "vision_model.",
    r"\.cls_token$": ".embeddings.class_embedding",
    r"\.pos_embed$": ".embeddings.position_embedding",
    r"\.patch_embed\.proj\.": ".embeddings.patch_embedding.",
    r"\.blocks\.": ".encoder.layers.",
    r"\.attn\.qkv\.": ".self_attn.qkv.",
    r"\.attn\.proj\.": ".self_attn.projection.",
    r"\.norm([12])\.": r".layer_norm\1.",
    r"\.norm\.": ".post_layernorm.",
}


class LavisCheckpointLoader:
    matcher_class = BlipItm

    def __init__(self, path: str) -> None:
        state_dict = _load_state_dict(path)
        self._weights = {_convert_key_to_hf(key): weight for key, weight in state_dict.items()}
        if missing_keys := REQUIRED_KEYS - self._weights.keys():
            raise ValueError(
                "the file is not a BLIP checkpoint for retrieval or image-text matching "
                f"(missing {', '.join(sorted(missing_keys))})"
            )
        self.config = self.matcher_class.update_config(_infer_config(self._weights))
        self._tokenizer = AutoTokenizer.from_pretrained(TOKENIZER_NAME)

    def load_checkpoint(self) -> tuple[Checkpoint, set[str]]:
        """Return the checkpoint, and the names of the weights that are missing from it."""
        model = self.matcher_class.model_class(self.config)
        grid_size = IMAGE_SIZE // self.config.vision_config.patch_size
        embedding = _resize_position_embedding(self._weights[POSITION_EMBEDDING_KEY], grid_size)
        weights = self._weights | {POSITION_EMBEDDING_KEY: embedding}
        # strict=False: the file also holds the momentum encoders and queues from training.
        missing_keys = model.load_state_dict(weights, strict=False).missing_keys
        checkpoint = Checkpoint(model, self._tokenizer, OPENAI_CLIP_MEAN, OPENAI_CLIP_STD)
        return checkpoint, set(missing_keys)


def _load_state_dict(path: str) -> dict[str, Tensor]:
    try:
        contents = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, EOFError, RuntimeError):
        # Hide torch's message, which suggests the unsafe weights_only=False.
        raise ValueError(
            "the file is not a complete PyTorch checkpoint, or contains objects other than weights"
        ) from None
    return contents.get("model", contents) if isinstance(contents, dict) else {}


def _convert_key_to_hf(key: str) -> str:
    for pattern, replacement in LAVIS_TO_HF_PATTERNS.items():
        key = re.sub(pattern, replacement, key)
    return key


def _infer_config(weights: dict[str, Tensor]) -> BlipConfig:
    """Derive the model's config from the shapes of its weights."""

    def infer_encoder_config(up_projection_pattern: str) -> dict[str, int]:
        up_projections = [
            weight for key, weight in weights.items() if re.fullmatch(up_projection_pattern, key)
        ]
        intermediate_size, hidden_size = up_projections[0].shape
        return {
            "num_hidden_layers": len(up_projections),
            "hidden_size": hidden_size,
            "intermediate_size": intermediate_size,
            "num_attention_heads": hidden_size // HEAD_SIZE,
        }

    vision_config = infer_encoder_config(r"vision_model\..*\.fc1\.weight")
    patch_embedding = weights["vision_model.embeddings.patch_embedding.weight"]
    vision_config["patch_size"] = patch_embedding.shape[-1]
    text_config = infer_encoder_config(r"text_encoder\..*\.intermediate\.dense\.weight")
    text_config["vocab_size"] = len(weights["text_encoder.embeddings.word_embeddings.weight"])
    position_embedding = weights["text_encoder.embeddings.position_embeddings.weight"]
    text_config["max_position_embeddings"] = len(position_embedding)
    return BlipConfig(
        text_config=text_config,
        vision_config=vision_config | {"image_size": IMAGE_SIZE},
        image_text_hidden_size=len(weights["text_proj.weight"]),
    )


def _resize_position_embedding(embedding: Tensor, grid_size: int) -> Tensor:
    """Interpolate to grid_size x grid_size patches. BLIP is pre-trained on a smaller grid."""
    class_token, patches = embedding[:, :1].float(), embedding[:, 1:].float()
    grid = patches.mT.unflatten(2, (math.isqrt(patches.shape[1]), -1))
    resized = interpolate(grid, grid_size, mode="bicubic")
    return torch.cat([class_token, resized.flatten(2).mT], dim=1)
