"""A matcher's output for one image, and the heat map that views are computed from."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

HEATMAP_SIZE = 384  # BLIP's input size, at which relevance is smoothed and masks are computed.
BLUR_BLOCK_ROWS = 48


@dataclass(frozen=True)
class Relevance:
    """The relevance of each patch to a query, and the fraction of the image to mask."""

    grid: Tensor  # Square. On the matcher's device, or on the CPU if it came from Ray.
    mask_ratio: float

    def heat(self) -> Tensor:
        """Return `grid` upsampled to HEATMAP_SIZE, smoothed as in LAVIS and scaled to [0, 1].

        The result is all 0 for a uniform grid.
        """
        grid = min_max_normalize(self.grid.double())
        upsampling = _get_upsampling_matrix(len(grid), grid.device)
        upsampled = (upsampling @ grid @ upsampling.T).clamp_(0, 1)
        return min_max_normalize(apply_gaussian_blur(upsampled, 0.02, "reflect"))


UNIFORM_RELEVANCE = Relevance(torch.zeros(1, 1), mask_ratio=0.0)


def min_max_normalize(grids: Tensor) -> Tensor:
    """Scale each grid to [0, 1]. A uniform grid becomes all 0."""
    minimum, maximum = (bound[..., None, None] for bound in grids.flatten(-2).aminmax(dim=-1))
    return (grids - minimum).div_(torch.where(maximum > minimum, maximum - minimum, 1.0))


def add_proximity_prior(grids: Tensor) -> Tensor:
    """Keep each grid's peaks, and rank the other patches by their proximity to the peaks.

    A matcher scores only part of an object highly, and its low scores are noise.
    """
    peaks = min_max_normalize(grids.double()) ** 4
    proximity = min_max_normalize(apply_gaussian_blur(peaks, 0.2, "nearest"))
    return min_max_normalize(peaks + 0.25 * proximity)


def apply_gaussian_blur(grids: Tensor, sigma_ratio: float, mode: str) -> Tensor:
    """Blur square float64 grids, with sigma = sigma_ratio * size and SciPy's boundary `mode`."""
    blocks = _get_gaussian_blocks(grids.shape[-1], sigma_ratio, mode, grids.device)
    grids = torch.cat([block @ grids[..., band, :] for block, band in blocks], dim=-2)
    return torch.cat([grids[..., band] @ block.T for block, band in blocks], dim=-1)


# SciPy's filters are linear and separable, so as matrices they run on any device.


@functools.cache
def _get_gaussian_blocks(
    size: int, sigma_ratio: float, mode: str, device: torch.device
) -> list[tuple[Tensor, slice]]:
    """Return the filter's banded matrix as blocks of rows, each with its nonzero columns."""
    matrix = ndimage.gaussian_filter1d(np.eye(size), sigma_ratio * size, axis=0, mode=mode)
    blocks = []
    for rows in np.array_split(matrix, math.ceil(size / BLUR_BLOCK_ROWS)):
        columns = np.flatnonzero(rows.any(axis=0))
        band = slice(columns[0], columns[-1] + 1)
        blocks.append((torch.tensor(rows[:, band], device=device), band))
    return blocks


@functools.cache
def _get_upsampling_matrix(size: int, device: torch.device) -> Tensor:
    """Return the matrix of a cubic spline resize. Plain bicubic would change 2-5% of the mask."""
    columns = [
        ndimage.zoom(impulse, HEATMAP_SIZE / size, mode="grid-constant", grid_mode=True)
        for impulse in np.eye(size)
    ]
    return torch.from_numpy(np.stack(columns, axis=1)).to(device)
