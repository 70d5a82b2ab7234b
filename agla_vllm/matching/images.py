"""Converts each image format that vLLM accepts to the RGB pixels that the model receives."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps

from agla_vllm.config import OptionError
from agla_vllm.utils.image_errors import wrap_image_decode_errors

ImageLike = Image.Image | np.ndarray | torch.Tensor

CHUNK_PIXELS = 1 << 21


def to_rgb(image: ImageLike | str | os.PathLike[str]) -> Image.Image:
    """Convert to RGB, applying EXIF orientation and a white background. Copies only if needed."""
    if isinstance(image, str | os.PathLike):
        with open(image, "rb") as file, wrap_image_decode_errors(image):
            return to_rgb(Image.open(file))
    if not isinstance(image, Image.Image):
        image = _convert_array_to_image(image)
    image.load()
    oriented = image
    with suppress(Exception):  # Like vLLM, ignore the orientation if the EXIF data is invalid.
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            oriented = ImageOps.exif_transpose(image)
    if not oriented.has_transparency_data:
        return oriented if oriented.mode == "RGB" else oriented.convert("RGB")
    rgba = oriented.convert("RGBA")
    composited = Image.new("RGB", rgba.size, "white")
    composited.paste(rgba, mask=rgba)
    return composited


def iter_row_chunks(image: Image.Image) -> Iterator[np.ndarray]:
    """Yield an image's rows in chunks, so that a large image is never copied whole."""
    num_rows = max(CHUNK_PIXELS // image.width, 1)
    for top in range(0, image.height, num_rows):
        yield np.asarray(image.crop((0, top, image.width, min(top + num_rows, image.height))))


def compute_digest(image: Image.Image) -> bytes:
    """Return the SHA-256 digest of an image's size and pixels."""
    hasher = hashlib.sha256(str(image.size).encode())
    for chunk in iter_row_chunks(image):
        hasher.update(chunk.data)
    return hasher.digest()


def validate_array(image: np.ndarray | torch.Tensor) -> None:
    if image.dtype not in (np.uint8, torch.uint8):
        raise OptionError(
            f"AGLA needs 8-bit pixels, got dtype {image.dtype}. Convert the image to uint8."
        )


def _convert_array_to_image(image: np.ndarray | torch.Tensor) -> Image.Image:
    validate_array(image)
    array = image.cpu().numpy() if isinstance(image, torch.Tensor) else image
    # torchcodec's output is channels-first, even where the width is a valid channel count.
    is_channels_first = isinstance(image, torch.Tensor) and array.shape[0] == 3
    if array.ndim == 3 and (is_channels_first or array.shape[2] > 4):
        array = array.transpose(1, 2, 0)
    return Image.fromarray(array[..., 0] if array.ndim == 3 and array.shape[2] == 1 else array)
