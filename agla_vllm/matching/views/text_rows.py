"""Widens a crop of printed text, so that it keeps whole rows."""

import math
from collections.abc import Iterator

import numpy as np
from PIL import Image
from scipy import ndimage

Box = tuple[int, int, int, int]  # Left, top, right and bottom, in pixels.

ANALYSIS_SIZE = 768  # The longest side at which an image is analyzed.
# Differences from the background, in 8-bit gray levels.
MAX_BACKGROUND_DIFFERENCE = 30
MIN_GLYPH_DIFFERENCE = 70
# The crop may extend beyond the page. Most photographs fail this test, which is the cheapest.
MAX_PLAIN_DIFFERENCE = 8
MIN_PLAIN_FRACTION = 0.3
MIN_GLYPH_HEIGHT = 3
MAX_GLYPH_HEIGHT_RATIO = 0.2  # Of the image's longest side.
# A row of text is a horizontal band of glyphs that each span much of its height.
MIN_GLYPHS_PER_ROW = 3
MIN_GLYPH_TO_ROW_HEIGHT_RATIO = 0.4
# The rows that a crop intersects must have this many glyphs, and this fraction of its glyphs.
MIN_TEXT_GLYPHS = 8
MIN_TEXT_GLYPH_FRACTION = 0.7


def expand_to_text_rows(image: Image.Image, box: Box) -> Box:
    """Return `box`, or if it holds text, a box of the image's width that cuts no row of it."""
    scale = min(ANALYSIS_SIZE / max(image.size), 1)
    size = math.ceil(image.width * scale), math.ceil(image.height * scale)
    gray = np.asarray(image.resize(size, Image.Resampling.NEAREST).convert("L"), np.int16)
    left, top = (int(value * scale) for value in box[:2])
    right, bottom = (math.ceil(value * scale) for value in box[2:])
    for background in _iter_background_levels(gray[top:bottom:2, left:right:2]):
        glyph_spans = _find_glyph_spans(np.abs(gray - background))
        if text_span := _find_text_span(glyph_spans, top, bottom):
            top, bottom = int(text_span[0] / scale), math.ceil(text_span[1] / scale)
            return 0, min(top, box[1]), image.width, min(max(bottom, box[3]), image.height)
    return box


def _iter_background_levels(crop: np.ndarray) -> Iterator[int]:
    """Yield the crop's median gray level, and that of a bright page that fills less of it."""
    median, bright = map(int, np.percentile(crop, (50, 85)))
    for level in (median, bright) if bright - median > MAX_PLAIN_DIFFERENCE else (median,):
        if (np.abs(crop - level) <= MAX_PLAIN_DIFFERENCE).mean() >= MIN_PLAIN_FRACTION:
            yield level


def _find_glyph_spans(difference: np.ndarray) -> np.ndarray:
    """Return [num_glyphs, 2]: the top and bottom of each small, high-contrast connected component.

    A page's surroundings and its ruled lines are too tall or too thin to count.
    """
    labels, num_labels = ndimage.label(difference > MAX_BACKGROUND_DIFFERENCE, np.ones((3, 3)))
    has_contrast = np.bincount(labels[difference >= MIN_GLYPH_DIFFERENCE], None, num_labels + 1) > 0
    spans = np.array([(y.start, y.stop) for y, _ in ndimage.find_objects(labels)], int)
    spans = spans.reshape(-1, 2)[has_contrast[1:]]
    heights, max_height = spans[:, 1] - spans[:, 0], MAX_GLYPH_HEIGHT_RATIO * max(labels.shape)
    return spans[(heights >= MIN_GLYPH_HEIGHT) & (heights <= max_height)]


def _find_text_span(glyph_spans: np.ndarray, top: int, bottom: int) -> tuple[int, int] | None:
    """Return the top and bottom of the rows of text between `top` and `bottom`, if any."""
    spans = glyph_spans[glyph_spans[:, 0].argsort()]
    row_starts = np.flatnonzero(spans[1:, 0] >= np.maximum.accumulate(spans[:-1, 1])) + 1
    bands = [
        band
        for band in np.split(spans, row_starts)
        if len(band) and band.min() < bottom and band.max() > top
    ]
    rows = list(filter(_is_text_row, bands))
    min_glyphs = max(MIN_TEXT_GLYPHS, MIN_TEXT_GLYPH_FRACTION * sum(map(len, bands)))
    return (rows[0].min(), rows[-1].max()) if sum(map(len, rows)) >= min_glyphs else None


def _is_text_row(spans: np.ndarray) -> bool:
    min_height = MIN_GLYPH_TO_ROW_HEIGHT_RATIO * np.ptp(spans)
    return len(spans) >= MIN_GLYPHS_PER_ROW and bool(np.median(np.diff(spans)) >= min_height)
