from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont

from agla_vllm.config import ViewOptions
from agla_vllm.matching.batching import BatchedMatcher
from agla_vllm.matching.loading import load_matcher
from agla_vllm.matching.relevance import Relevance
from agla_vllm.matching.views import compute_relevances, create_view
from agla_vllm.matching.views.text_rows import expand_to_text_rows

PHOTO_PATH = Path(__file__).parents[2] / "docs/photo.jpg"
ITEMS = ["Espresso", "Croissant", "Orange juice", "Sandwich", "Tea", "Muffin", "Water", "Salad"]
ROWS = [(item, f"{2.35 * (index + 1):.2f}") for index, item in enumerate(ITEMS)]
ROWS += [("Tax", "6.77"), ("TOTAL", "91.37"), ("Cash", "100.00"), ("Change", "8.63")]
TOTAL_INDEX = 9
STYLES = ["light", "dark", "table", "tilted"]


def render_receipt(font_size, style):
    """Return a receipt, and the bounding box of each row's ink."""
    page_size = 20 * font_size, 22 * font_size
    margin = 6 * font_size if style in ("table", "tilted") else 0
    size = page_size[0] + 2 * margin, page_size[1] + 2 * margin
    font = ImageFont.load_default(font_size)
    # 0 is the table, 1 the page, and 2 + index a row's ink.
    labels = Image.new("L", size)
    labels.paste(1, (margin, margin, margin + page_size[0], margin + page_size[1]))
    ink = Image.new("L", size)
    for index, (item, price) in enumerate(ROWS):
        top = margin + round((2 + 1.5 * index) * font_size)
        for layer, fill, mode in ((ink, 255, "L"), (labels, 2 + index, "1")):
            draw = ImageDraw.Draw(layer)
            draw.fontmode = mode
            draw.text((margin + font_size, top), item, fill, font)
            draw.text((size[0] - margin - font_size, top), price, fill, font, "ra")
    angle = 1 if style == "tilted" else 0
    labels, ink = labels.rotate(angle), ink.rotate(angle, Image.Resampling.BILINEAR)

    page_color, ink_color = ("#1e1e1e", "#d4d4d4") if style == "dark" else ("#f4f1ea", "#222222")
    image = Image.open(PHOTO_PATH).crop((480, 0, 600, 400)).resize(size)  # Wood grain.
    image.paste(page_color, mask=Image.fromarray(np.asarray(labels) > 0))
    image.paste(ink_color, mask=ink)
    if margin:  # A camera's uneven lighting and sensor noise.
        lighting = np.linspace(0.88, 1, size[0])[:, None]
        noise = np.random.default_rng(0).normal(0, 3, (size[1], size[0], 1))
        image = Image.fromarray((image * lighting + noise).clip(0, 255).astype(np.uint8))
    row_masks = (np.asarray(labels) == 2 + index for index in range(len(ROWS)))
    return image, [Image.fromarray(mask).getbbox() for mask in row_masks]


def get_whole_row_indices(box, row_boxes):
    """Return the rows that `box` contains, and assert that it cuts no other."""
    left, top, right, bottom = box
    indices = [i for i, row in enumerate(row_boxes) if top < row[3] - 1 and row[1] + 1 < bottom]
    for row in (row_boxes[index] for index in indices):
        assert left <= row[0] and row[2] <= right, (box, row)
        assert top <= row[1] + 1 and row[3] - 1 <= bottom, (box, row)
    return indices


def make_relevance(x_ratio, y_ratio):
    grid = torch.zeros(28, 28)
    grid[int(28 * y_ratio), int(28 * x_ratio)] = 1
    return Relevance(grid, 0)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("font_size", [11, 18, 32, 72])
def test_zoom_on_any_part_of_a_row_keeps_whole_rows(font_size, style):
    image, row_boxes = render_receipt(font_size, style)
    view = create_view(ViewOptions(view="zoom"), "What is the total?")
    for index in (0, 4, TOTAL_INDEX, len(ROWS) - 1):
        left, top, right, bottom = row_boxes[index]
        for x in (left + font_size, (left + right) / 2, right - font_size):
            relevance = make_relevance(x / image.width, (top + bottom) / 2 / image.height)
            indices = get_whole_row_indices(view.compute_pixel_box(image, relevance), row_boxes)
            assert index in indices and len(indices) <= 8


def test_zoom_with_a_fixed_ratio_is_not_expanded():
    image, _ = render_receipt(18, "light")
    view = create_view(ViewOptions(view="zoom", ratio=0.75), "What is the total?")
    assert view.compute_pixel_box(image, make_relevance(0, 0)) == (0, 0, 180, 198)


def test_crop_of_a_photo_or_a_blank_image_is_unchanged():
    boxes = [(x, y, x + 150, y + 100) for x in range(0, 451, 75) for y in range(0, 301, 50)]
    for image in (Image.open(PHOTO_PATH), Image.new("RGB", (600, 400), "white")):
        assert [expand_to_text_rows(image, box) for box in boxes] == boxes


@pytest.mark.parametrize("size", [(1, 1), (1, 3000), (3000, 1)])
def test_one_pixel_crop_at_the_image_edge_is_unchanged(size):
    box = (size[0] - 1, size[1] - 1, *size)
    assert expand_to_text_rows(Image.new("RGB", size), box) == box


@pytest.mark.ci
def test_siglip_zoom_on_a_receipt_keeps_the_total_with_its_amount():
    matcher = BatchedMatcher(load_matcher("siglip", "cpu"), use_worker_thread=False)
    view = create_view(ViewOptions(view="zoom"), "What is the total?")
    for style in ("light", "dark", "table"):
        image, row_boxes = render_receipt(24, style)
        box = view.compute_pixel_box(image, *compute_relevances([image], view, matcher))
        assert TOTAL_INDEX in get_whole_row_indices(box, row_boxes), (style, box)
