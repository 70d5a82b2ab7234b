import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from agla_vllm import make_view
from agla_vllm.config import ViewOptions
from agla_vllm.matching.relevance import Relevance
from agla_vllm.matching.views import create_view, crops
from benchmarks.tiny_models import make_test_image

MASK_VIEWS = ["pixel", "patch", "soft"]


def apply_view(image, relevance, view="pixel", seed=None, query="w1", **options):
    return create_view(ViewOptions(view=view, **options), query, seed)(image, relevance)


def get_black_mask(view):
    return ~np.asarray(view).any(axis=2)


def make_peak_relevance(row, column, mask_ratio=0.25):
    rows, columns = np.indices((12, 12))
    return Relevance(torch.tensor(-np.hypot(rows - row, 1.01 * (columns - column))), mask_ratio)


def test_heat_map_is_a_clipped_spline_followed_by_a_gaussian_blur():
    grid = np.random.default_rng(0).random((24, 24)) ** 8
    spline = ndimage.zoom(
        (grid - grid.min()) / np.ptp(grid), 16, mode="grid-constant", grid_mode=True
    )
    blurred = ndimage.gaussian_filter(spline.clip(0, 1), 7.68)
    expected = (blurred - blurred.min()) / np.ptp(blurred)
    np.testing.assert_allclose(Relevance(torch.tensor(grid), 0).heat(), expected, atol=1e-9)


@pytest.mark.parametrize("view_name", ["pixel", "patch"])
def test_least_relevant_pixels_are_black_and_the_rest_are_unchanged(view_name):
    image = make_test_image(0, (600, 480))
    view = apply_view(image, make_peak_relevance(1, 1), view_name)
    is_masked = get_black_mask(view)
    assert is_masked.mean() == pytest.approx(0.25, abs=0.002 if view_name == "pixel" else 1 / 143)
    assert is_masked[-1, -1] and not is_masked[:200, :200].any()
    assert (np.asarray(view)[~is_masked] == np.asarray(image)[~is_masked]).all()
    patches = is_masked.reshape(12, 40, 12, 50)
    assert (patches.all((1, 3)) == patches.any((1, 3))).all() == (view_name == "patch")


def test_soft_mask_multiplies_pixels_by_the_heat_map():
    image, relevance = make_test_image(0, (384, 384)), make_peak_relevance(3, 8)
    expected = np.asarray(image) * relevance.heat().numpy()[..., None]
    np.testing.assert_allclose(apply_view(image, relevance, "soft"), expected, atol=1)


def test_random_mask_is_uniform_seeded_and_uses_the_mask_ratio():
    image = make_test_image(0, (384, 384))
    first, same_seed, other_seed = (
        get_black_mask(apply_view(image, make_peak_relevance(1, 1), "random", seed))
        for seed in (1, 1, -1)
    )
    assert first.reshape(2, 192, 2, 192).mean((1, 3)) == pytest.approx(0.25, abs=0.01)
    assert (first == same_seed).all()
    assert (first & other_seed).mean() == pytest.approx(0.25**2, abs=0.01)
    assert get_black_mask(
        make_view(image, "w1", "no such matcher", "random", ratio=0.5)
    ).mean() == (pytest.approx(0.5, abs=0.001))


@pytest.mark.parametrize("view_name", ["random", "noise"])
def test_random_numbers_depend_on_the_seed_and_not_on_the_query(view_name):
    first, other_query, other_seed = (
        apply_view(make_test_image(0), make_peak_relevance(1, 1), view_name, seed, query)
        for seed, query in ((None, "w1"), (0, "w2"), (1, "w1"))
    )
    assert first == other_query != other_seed


def test_noise_matches_vcd_diffusion_step_500():
    image = Image.new("RGB", (300, 200), (160, 160, 160))
    pixels = np.asarray(make_view(image, "w1", "no such matcher", "noise")) / 127.5 - 1
    one_sigma_below, median = np.quantile(pixels, [0.1587, 0.5])  # Clipping affects neither.
    assert median == pytest.approx(0.863 * (160 / 127.5 - 1), abs=0.01)
    assert median - one_sigma_below == pytest.approx(0.505, abs=0.01)


def test_ratio_and_view_size_override_the_mask_ratio_and_image_size():
    view = apply_view(
        make_test_image(0, (640, 480)), make_peak_relevance(1, 1), ratio=0.6, view_size=384
    )
    assert view.size == (384, 384)
    assert get_black_mask(view).mean() == pytest.approx(0.6, abs=0.001)


@pytest.mark.parametrize("view_name", MASK_VIEWS)
def test_uniform_relevance_masks_nothing(view_name):
    assert apply_view(
        make_test_image(0), Relevance(torch.ones(6, 6), 0.3), view_name
    ) == make_test_image(0)


@pytest.mark.parametrize("view_name", ["pixel", "patch", "random"])
def test_zero_mask_ratio_masks_nothing(view_name):
    assert apply_view(
        make_test_image(0), make_peak_relevance(1, 1, mask_ratio=0), view_name
    ) == make_test_image(0)


@pytest.mark.parametrize("query", ["", "   ", "🐈", "?!."])
@pytest.mark.parametrize("view_name", MASK_VIEWS)
def test_query_without_words_masks_nothing(query, view_name, tiny_blip):
    assert make_view(make_test_image(0), query, tiny_blip, view_name, ratio=0.5) == make_test_image(
        0
    )


def get_crop_box(*peaks, query="w1", ratio=None):
    """Return the zoom's box for a 20x20 grid that is 1 at each (row, column) in `peaks`."""
    grid = torch.zeros(20, 20)
    for peak in peaks:
        grid[peak] = 1
    view = create_view(ViewOptions(view="zoom", ratio=ratio), query)
    box = view.compute_pixel_box(Image.new("RGB", (400, 200)), Relevance(grid, 0))
    return pytest.approx(box, abs=3)


def test_zoom_has_a_minimum_size_and_stays_inside_the_image():
    assert get_crop_box((10, 5)) == (60, 80, 160, 130)
    assert get_crop_box((19, 0)) == (0, 150, 100, 200)


def test_zoom_contains_every_peak():
    assert get_crop_box((4, 3), (12, 15)) == (37, 28, 343, 142)


def test_zoom_does_not_crop_an_axis_that_the_query_names():
    assert get_crop_box((10, 5), query="Is it on the LEFT?") == (0, 80, 400, 130)
    assert get_crop_box((10, 5), query="Is it at the top?") == (60, 0, 160, 200)
    assert get_crop_box((10, 5), query="Is a laptop on top of the bright box?") == (
        60,
        80,
        160,
        130,
    )


@pytest.mark.parametrize("size", [(400, 200), (1800, 32), (1, 1)])
@pytest.mark.parametrize("view_size", [None, 64])
def test_crop_is_resized_to_the_image_size_or_to_view_size(size, view_size):
    image, relevance = make_test_image(0, size), make_peak_relevance(1, 1)
    view = create_view(ViewOptions(view="zoom", view_size=view_size), "on the left")
    crop = image.crop(view.compute_pixel_box(image, relevance))
    assert crop.height < image.height or size == (1, 1)
    expected_size = (view_size, view_size) if view_size else size
    assert view(image, relevance) == crop.resize(expected_size, Image.Resampling.BICUBIC)


def test_crop_that_is_magnified_in_chunks_has_no_seams(monkeypatch):
    monkeypatch.setattr(crops, "CHUNK_PIXELS", 1000)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (101, 90, 3), np.uint8))
    box = 7, 20, 50, 57
    expected = np.asarray(image.crop(box).resize(image.size, Image.Resampling.BICUBIC), int)
    np.testing.assert_allclose(crops.magnify_box(image, box), expected, atol=1)


def test_zoom_with_a_fixed_ratio_is_centered_on_the_peak():
    assert get_crop_box((10, 5), ratio=0.75) == (10, 55, 210, 155)


def test_center_view_needs_no_matcher_and_equals_zoom_on_uniform_relevance():
    image = make_test_image(0, (90, 60))
    expected = image.crop((30, 20, 60, 40)).resize(image.size, Image.Resampling.BICUBIC)
    assert make_view(image, "w1", "no such matcher", "centre") == expected
    assert get_crop_box() == (133, 66, 266, 133)
