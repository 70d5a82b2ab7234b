"""Compares the BLIP-ITM matcher with LAVIS's GradCAM, on the same weights: `make test-lavis`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from agla_vllm import make_view
from agla_vllm.matching.loading import load_matcher
from agla_vllm.matching.matchers.base import Query
from benchmarks.against_lavis.fixtures import run_lavis_worker, write_weights
from benchmarks.tiny_models import make_test_image

IMAGE_PATH = Path(__file__).parents[2] / "docs/photo.jpg"
QUERIES = [
    "Is there a spoon in the image?",
    "cup",
    # No sentence is an instruction, which `make_view` would remove before the matcher.
    'WHAT is on the (white) saucer: "sugar", or a café\'s biscuit?! Metal; shiny.',
]
# A different summation order changes rounding, which can flip pixels at the mask threshold.
MAX_DIFFERING_PIXELS = 14  # Of 147,456.


@pytest.fixture(scope="module", params=["base", "large"])
def weights(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    print(f"\nblip-{request.param}: {write_weights(request.param, directory)}")
    yield request.param, directory
    shutil.rmtree(directory)


def assert_equal_to_lavis(size, checkpoint, matchers, cases):
    with run_lavis_worker(size, checkpoint) as compute_reference:
        references = [compute_reference(path, query) for path, query in cases]
    assert any(0.05 < expected["cosine"] / 2 < 0.5 for expected in references)

    for name in matchers:
        matcher = load_matcher(str(name), "cpu")
        features = matcher.encode_images(
            [matcher.preprocess_image(Image.open(path)) for path, _ in cases]
        )
        relevances = matcher.compute_relevance(features, [Query(query) for _, query in cases])
        for (path, query), actual, expected in zip(cases, relevances, references, strict=True):
            expected_grid = expected["grid"]
            np.testing.assert_allclose(
                actual.grid, expected_grid, rtol=0, atol=5e-4 * expected_grid.max()
            )
            assert actual.mask_ratio == pytest.approx(max(expected["cosine"] / 2, 0), abs=1e-6)
            np.testing.assert_allclose(actual.heat(), expected["heat"], rtol=0, atol=5e-4)
            view = np.asarray(make_view(path, query, name, view_size=384, device="cpu"))
            num_differing_pixels = (view != expected["view"]).any(2).sum()
            print(
                f"{Path(name).name}: {actual.mask_ratio:.1%} masked, "
                f"{num_differing_pixels} pixels differ"
            )
            assert num_differing_pixels <= MAX_DIFFERING_PIXELS


def test_relevance_mask_ratio_and_view_match_lavis_in_both_checkpoint_formats(weights, tmp_path):
    size, directory = weights
    make_test_image(0, (300, 700)).save(tall_image_path := tmp_path / "tall.png")
    cases = [*((IMAGE_PATH, query) for query in QUERIES), (tall_image_path, QUERIES[0])]
    assert_equal_to_lavis(
        size, directory / "lavis.pth", [directory, directory / "lavis.pth"], cases
    )


def test_position_embeddings_are_resized_as_in_lavis(weights):
    size, directory = weights
    checkpoint = torch.load(directory / "lavis.pth")
    position_embedding = checkpoint["model"]["visual_encoder.pos_embed"]
    checkpoint["model"]["visual_encoder.pos_embed"] = position_embedding[:, : 1 + 14**2].clone()
    torch.save(checkpoint, checkpoint_path := directory / "pre-trained.pth")
    assert_equal_to_lavis(size, checkpoint_path, [checkpoint_path], [(IMAGE_PATH, QUERIES[0])])
