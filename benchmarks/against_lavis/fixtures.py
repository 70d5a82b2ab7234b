"""Writes the same weights for both implementations, and runs LAVIS in its own virtualenv."""

import json
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf

from agla_vllm.registry import MATCHERS

LAVIS_PYTHON = Path(__file__).parents[2] / ".venv-lavis/bin/python"
VQA_HUB_NAME = MATCHERS["blip-vqa"][1]
LARGE_VISION_CONFIG = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
}
HF_TO_LAVIS_NAMES = {
    "vision_model.embeddings.class_embedding": "visual_encoder.cls_token",
    "vision_model.embeddings.position_embedding": "visual_encoder.pos_embed",
    "vision_model.embeddings.patch_embedding": "visual_encoder.patch_embed.proj",
    "vision_model.post_layernorm": "visual_encoder.norm",
    "vision_model.encoder.layers": "visual_encoder.blocks",
    "self_attn.projection": "attn.proj",
    "self_attn": "attn",
    "layer_norm": "norm",
}


def write_weights(size: str, directory: Path) -> str:
    """Save BLIP-ITM in `directory`, in both formats, and return a description of the weights."""
    hub_name = MATCHERS[f"blip-{size}"][1]
    try:
        model, description = hf.BlipForImageTextRetrieval.from_pretrained(hub_name), hub_name
    except OSError:
        model, description = _create_fallback_model(size)
        description += f", since {hub_name} could not be downloaded"
        hub_name = VQA_HUB_NAME
    model.save_pretrained(directory)
    hf.AutoProcessor.from_pretrained(hub_name).save_pretrained(directory)
    torch.save({"model": convert_keys_to_lavis(model.state_dict())}, directory / "lavis.pth")
    return description


def convert_keys_to_lavis(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    for hf_name, lavis_name in HF_TO_LAVIS_NAMES.items():
        weights = {key.replace(hf_name, lavis_name): weight for key, weight in weights.items()}
    return weights


def _create_fallback_model(size: str) -> tuple[Any, str]:
    """Return a seeded BLIP-ITM model for when the trained weights are unavailable."""
    torch.manual_seed(0)
    if size == "base":
        model = hf.BlipForImageTextRetrieval.from_pretrained(VQA_HUB_NAME)
        description = "blip-vqa-base's encoders with seeded heads"
    else:
        config = hf.BlipConfig(
            text_config={"num_attention_heads": 12},
            vision_config=LARGE_VISION_CONFIG | {"initializer_range": 0.02},
        )
        model, description = hf.BlipForImageTextRetrieval(config), "seeded random weights"
    # Random projections have a cosine near 0, and would mask nothing. A shared bias raises it.
    model.text_proj.bias.data.fill_(0.5)
    model.vision_proj.bias.data.fill_(0.5)
    return model, description


@contextmanager
def run_lavis_worker(
    size: str, checkpoint: Path
) -> Iterator[Callable[[Path, str], dict[str, Any]]]:
    """Start `worker.py`, and yield a function that returns its outputs for an image and a query."""
    if not LAVIS_PYTHON.exists():
        raise SystemExit(f"{LAVIS_PYTHON} does not exist. Run `make test-lavis` to create it.")
    worker_path = Path(__file__).with_name("worker.py")
    command: list[str | Path] = [LAVIS_PYTHON, "-W", "ignore", worker_path, size, checkpoint]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:

        def compute_reference(image_path: Path, query: str) -> dict[str, Any]:
            assert process.stdin and process.stdout
            output_path = checkpoint.with_name("view.npz")
            request = json.dumps([str(image_path), query, str(output_path)])
            print(request, file=process.stdin, flush=True)
            if "done\n" not in process.stdout:  # Skips any lines that its imports print.
                raise RuntimeError("The LAVIS worker exited. See its traceback above.")
            with np.load(output_path) as arrays:
                return dict(arrays)

        yield compute_reference
