"""Pillow's bicubic resize, which the matchers were trained with, for any device."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from agla_vllm.matching.images import iter_row_chunks

MAX_DEVICE_DOWNSCALE = 40  # CUDA's kernel holds the whole filter in shared memory.


def resize_to_square(image: Image.Image, size: int) -> Image.Image:
    return image.resize((size, size), Image.Resampling.BICUBIC)


def resize_to_tensor(image: Image.Image, size: int, device: torch.device) -> Tensor:
    """Resize an RGB image to a uint8 tensor [3, size, size] on `device`."""
    if device.type != "cpu" and max(image.size) <= MAX_DEVICE_DOWNSCALE * size:
        return resize_on_device(image, size, device)
    pixels = np.array(resize_to_square(image, size))
    return torch.from_numpy(pixels).permute(2, 0, 1).contiguous().to(device)


def resize_on_device(image: Image.Image, size: int, device: torch.device) -> Tensor:
    """Resize horizontally and then vertically, rounding to uint8 in between, as Pillow does."""
    resized_chunks = [
        _resample_pixels(torch.tensor(chunk, device=device).permute(2, 0, 1), len(chunk), size)
        for chunk in iter_row_chunks(image)
    ]
    return _resample_pixels(torch.cat(resized_chunks, dim=1), size, size)


def _resample_pixels(pixels: Tensor, height: int, width: int) -> Tensor:
    resized = interpolate(pixels[None].float(), (height, width), mode="bicubic", antialias=True)
    return (resized[0] + 0.5).clamp(0, 255).to(torch.uint8)
