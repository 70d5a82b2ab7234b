"""The oracle's independent implementations of the `noise` and `feature` views."""

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from agla_vllm import make_view
from tests.support.oracle import TransformedImages


def apply_noise(images, seed=0, quantize=True):
    """Add VCD's noise at step 500. By default, vLLM passes uint8 pixels to the tiny LLaVA."""
    betas = torch.linspace(-6, 6, 1000, dtype=torch.float64).sigmoid() * (5e-3 - 1e-5) + 1e-5
    alpha_bar = torch.cumprod(1 - betas, 0)[500].item()
    mean, std = (torch.tensor(v).view(3, 1, 1) for v in (OPENAI_CLIP_MEAN, OPENAI_CLIP_STD))

    def add_noise(pixels):
        rng = np.random.default_rng(seed)
        noise = torch.from_numpy(rng.standard_normal(pixels.shape, np.float32))
        noisy = alpha_bar**0.5 * pixels + (1 - alpha_bar) ** 0.5 * noise
        rounded = (255 * (noisy * std + mean)).round().clamp(0, 255)
        return (rounded / 255 - mean) / std if quantize else noisy

    return TransformedImages(images, transform_pixels=add_noise)


def apply_feature_mask(images, query, matcher, ratio, grid_size=(6, 6), crop=True):
    """Keep the tokens whose cell the `patch` view mostly keeps. No test image has black pixels."""
    keep_masks = []
    for image in images:
        view = np.asarray(make_view(image, query, matcher, "patch", ratio=ratio))
        mask = Image.fromarray(view.any(2)).convert("L")
        mask = ImageOps.fit(mask, (min(mask.size),) * 2) if crop else mask
        keep_masks.append(np.asarray(mask.resize(grid_size, Image.Resampling.BOX)).flatten() > 127)
    assert 0 < np.mean(keep_masks) < 1
    return TransformedImages(images, keep_mask=torch.tensor(np.concatenate(keep_masks)))
