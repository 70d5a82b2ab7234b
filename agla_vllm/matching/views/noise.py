"""VCD's view: the image at an intermediate step of a forward diffusion process."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from scipy.special import expit
from torch import Tensor

from agla_vllm.matching.images import iter_row_chunks
from agla_vllm.matching.relevance import Relevance
from agla_vllm.matching.views.base import View

DIFFUSION_STEP = 500
BETAS = 1e-5 + (5e-3 - 1e-5) * expit(np.linspace(-6, 6, 1000))
# The fraction of the noisy image's variance that comes from the image.
ALPHA_CUMPROD = float(np.prod(1 - BETAS[: DIFFUSION_STEP + 1]))


class Noise(View):
    """The front end adds the noise to the processor's output, since a resize would attenuate it."""

    target = "pixel_values"
    reads_query = False

    @property
    def reads_relevance(self) -> bool:
        return False

    def make(self, image: Image.Image, relevance: Relevance) -> Image.Image:
        """Return a preview: the input of a model that keeps the size and normalizes to [-1, 1]."""
        view, top = Image.new("RGB", image.size), 0
        for chunk in iter_row_chunks(image):
            noisy = self.add_to_uint8(torch.tensor(chunk), mean=[127.5], std=[127.5])
            view.paste(Image.fromarray(noisy.numpy()), (0, top))
            top += len(chunk)
        return view

    def add_to_normalized(self, pixels: Tensor) -> Tensor:
        """Add noise to normalized pixels."""
        noise = torch.from_numpy(self.rng.standard_normal(pixels.shape, np.float32))
        noise = noise.to(pixels.device)
        noisy = ALPHA_CUMPROD**0.5 * pixels.float() + (1 - ALPHA_CUMPROD) ** 0.5 * noise
        return noisy.to(pixels.dtype)

    def add_to_uint8(self, pixels: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
        """Add noise to uint8 pixels that the model normalizes itself, then round and clamp."""
        offset, scale = (_broadcast_channels(values, pixels) for values in (mean, std))
        noisy = self.add_to_normalized((pixels - offset) / scale) * scale + offset
        return noisy.round().clamp(0, 255).to(torch.uint8)


def _broadcast_channels(values: Sequence[float], pixels: Tensor) -> Tensor:
    """Shape per-channel `values` so that they broadcast against `pixels`."""
    channels = torch.tensor(values, device=pixels.device)
    is_channels_first = pixels.ndim >= 3 and pixels.shape[-3] == len(values)
    # In flattened patches the channel order depends on the model, so use the mean.
    return channels.view(-1, 1, 1) if is_channels_first else channels.mean()
