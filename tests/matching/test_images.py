"""An image gives the same view in every file format and input type."""

import io
import struct
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from vllm.multimodal.media import ImageMediaIO

from agla_vllm import make_view
from agla_vllm.registry import VIEWS
from benchmarks.tiny_models import make_test_image


def encode_image(image, image_format, **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def make_image_files():
    image, exif = make_test_image(0, (60, 40)), Image.Exif()
    exif[Image.ExifTags.Base.Orientation] = 6
    transparent = image.convert("RGBA")
    transparent.putalpha(make_test_image(1, image.size).convert("L"))
    # Orientation 6, and a resolution stored as text, which Pillow cannot write back.
    tags = struct.pack("<HHIHH", 274, 3, 1, 6, 0) + struct.pack("<HHI4s", 282, 2, 2, b"x")
    invalid_exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    return {
        "invalid exif": encode_image(image, "JPEG", exif=invalid_exif),
        "rotated": encode_image(image, "JPEG", exif=exif),
        "transparent": encode_image(transparent, "PNG"),
        "palette": encode_image(image.convert("P"), "PNG", transparency=0),
        "grayscale": encode_image(image.convert("L"), "PNG"),
        "16-bit": encode_image(image.convert("L").convert("I;16"), "PNG"),
        "cmyk": encode_image(image.convert("CMYK"), "JPEG"),
        "animated": encode_image(
            image, "GIF", save_all=True, append_images=[make_test_image(1, image.size)]
        ),
    }


@pytest.mark.parametrize("variant", make_image_files())
def test_file_gives_the_same_view_as_the_image_that_vllm_decodes(variant, tmp_path, tiny_siglip):
    path = tmp_path / "image"
    path.write_bytes(make_image_files()[variant])
    decoded = np.asarray(ImageMediaIO().load_file(path).media)
    view, expected = make_view(path, "w1", tiny_siglip), make_view(decoded, "w1", tiny_siglip)
    assert (view.size, view.tobytes()) == (expected.size, expected.tobytes())


def test_channels_first_and_channels_last_tensors_give_the_same_view(tiny_siglip):
    image = make_test_image(0, (60, 40))
    tensor = torch.tensor(np.asarray(image))
    inputs = image, tensor, tensor.permute(2, 0, 1)
    views = [make_view(item, "w1", tiny_siglip) for item in inputs]
    assert len({view.tobytes() for view in views}) == 1


@pytest.mark.parametrize("view", VIEWS)
def test_view_has_no_exif_for_vllm_to_hash(view, tiny_siglip):
    exif = Image.Exif()
    exif[Image.ExifTags.Base.ImageID] = "same"
    image = Image.open(io.BytesIO(encode_image(make_test_image(0), "JPEG", exif=exif)))
    assert not make_view(image, "w1", tiny_siglip, view).getexif()


def test_exif_orientation_is_applied_before_the_view(tmp_path, tiny_siglip):
    upright, exif = make_test_image(0, (60, 40)), Image.Exif()
    exif[Image.ExifTags.Base.Orientation] = 6
    upright.rotate(90, expand=True).save(path := tmp_path / "rotated.png", exif=exif)
    assert make_view(path, "w1", tiny_siglip) == make_view(upright, "w1", tiny_siglip)


@pytest.mark.parametrize("size", [(1, 1), (3, 2000)])
@pytest.mark.parametrize("view", VIEWS)
def test_view_accepts_any_size_and_does_not_modify_the_image(size, view, tiny_siglip):
    image = make_test_image(0, size)
    image.info["comment"] = "kept"
    view_image = make_view(image, "w1", tiny_siglip, view)
    assert all(1 <= length <= limit for length, limit in zip(view_image.size, size, strict=True))
    assert view_image.size == size or view in ("zoom", "centre")
    assert (image.tobytes(), image.info) == (
        make_test_image(0, size).tobytes(),
        {"comment": "kept"},
    )


PEAK_MEMORY_SCRIPT = """
import re, sys
from PIL import Image
from agla_vllm import make_view

def read_status_bytes(name):
    return 1024 * int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

image = Image.effect_mandelbrot((400, 300), (-2, -1, 1, 1), 20).convert("RGB")
large_image = image.resize((8000, 6000), Image.Resampling.NEAREST)
for view in sys.argv[2:]:
    make_view(image, "w1", sys.argv[1], view)
    open("/proc/self/clear_refs", "w").write("5")  # Resets the peak.
    baseline_bytes = read_status_bytes("VmRSS")
    make_view(large_image, "w1", sys.argv[1], view)
    print((read_status_bytes("VmHWM") - baseline_bytes) / (8000 * 6000))
"""


def test_peak_memory_at_48_megapixels_is_close_to_the_size_of_the_view(tiny_siglip):
    views = ["pixel", "soft", "zoom"]
    output = subprocess.check_output(
        [sys.executable, "-c", PEAK_MEMORY_SCRIPT, tiny_siglip, *views], text=True
    )
    bytes_per_pixel = [float(line) for line in output.splitlines()]
    assert len(bytes_per_pixel) == len(views)
    assert 4 <= max(bytes_per_pixel) < 6  # Pillow stores an RGB pixel in 4 bytes.
