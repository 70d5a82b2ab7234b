"""Tests the GPU code paths on the CPU. The last test uses a GPU if there is one."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from agla_vllm import make_view
from agla_vllm.config import ViewOptions
from agla_vllm.matching import images
from agla_vllm.matching.loading import load_matcher
from agla_vllm.matching.matchers.base import Window
from agla_vllm.matching.relevance import Relevance
from agla_vllm.matching.resizing import resize_on_device, resize_to_tensor
from agla_vllm.matching.views import create_view

IMAGE = Image.open(Path(__file__).parents[2] / "docs/photo.jpg").convert("RGB")
CPU = torch.device("cpu")


@pytest.mark.parametrize("size", [(640, 480), (3000, 500), (100, 384), (1, 1)])
def test_device_resize_matches_pillow(size, monkeypatch):
    monkeypatch.setattr(images, "CHUNK_PIXELS", 100_000)
    image = IMAGE.resize(size)
    error = (
        resize_on_device(image, 384, CPU).int() - resize_to_tensor(image, 384, CPU).int()
    ).abs()
    assert error.max() <= 2
    assert error.float().mean() < 0.002


@pytest.mark.parametrize("fixture_name", ["tiny_siglip", "tiny_blip", "tiny_blip_vqa"])
@pytest.mark.parametrize("view", ["pixel", "patch", "soft"])
def test_tensors_stay_on_the_device_from_resize_to_mask(fixture_name, view, request):
    """On torch's meta device, reading a value raises, and so does mixing in a CPU tensor."""
    matcher = load_matcher(request.getfixturevalue(fixture_name), "meta")
    features = matcher.encode_images([matcher.preprocess_image(IMAGE)])
    windows = [Window(token_ids) for token_ids in matcher.tokenize_query("w1 w2")]
    scores = matcher.score_windows(torch.stack(features), windows)
    grid = matcher.merge_window_scores(scores.patch_scores.view(1, 6, 6))
    relevance = Relevance(grid, mask_ratio=0.2)
    assert create_view(ViewOptions(view=view)).compute_keep_mask(relevance, 0.2).is_meta


def test_half_precision_applies_to_the_image_encoder_only(tiny_blip_vqa):
    matcher = load_matcher(tiny_blip_vqa, "cpu")
    (float32_features,) = matcher.encode_images([matcher.preprocess_image(IMAGE)])
    matcher.use_half_precision = True
    (float16_features,) = matcher.encode_images([matcher.preprocess_image(IMAGE)])
    assert float16_features.dtype == torch.float32
    assert 1e-5 < (float16_features - float32_features).abs().max() < 0.05


@pytest.mark.parametrize("fixture_name", ["tiny_siglip", "tiny_blip", "tiny_blip_vqa"])
def test_default_device_gives_the_same_mask_as_the_cpu(fixture_name, request):
    """The default device is the GPU if there is one."""
    matcher = request.getfixturevalue(fixture_name)
    expected, actual = (
        np.asarray(make_view(IMAGE, "w1 w2", matcher, ratio=0.3, device=device))
        for device in ("cpu", None)
    )
    assert (expected != np.asarray(IMAGE)).any(2).mean() > 0.25
    assert (expected != actual).any(2).mean() < 0.01
