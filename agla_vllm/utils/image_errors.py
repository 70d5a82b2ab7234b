"""Converts Pillow's various image decoding errors to a single exception type."""

from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image


@contextmanager
def wrap_image_decode_errors(name: object) -> Iterator[None]:
    """Re-raise any image decoding error as an `OSError` that mentions `name`."""
    try:
        yield
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise OSError(f"{name} is not an image, or is corrupt or too large") from error
