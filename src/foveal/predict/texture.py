"""Statistics of an image's edges that change with its zoom."""

import math

import cv2
import numpy as np
from PIL import Image

from foveal.labels.masks import Size

_OCTAVES = 3
_LARGEST_VIEW = 1024
_SQUARE = np.ones((7, 7), np.uint8)
_MOST_FLAT = 0.9
_MOST_NOISE = 4
"""In grey levels. More would drown the faint texture of a road or a wall."""
_BLANK_LEVELS = 2


def view_of(image: Image.Image, factor: float) -> np.ndarray:
    """Bytes [H, W, 3] of the resized image, or of its middle if that is huge."""
    width, height = (min(side, _LARGEST_VIEW / factor) for side in image.size)
    left, top = (image.width - width) / 2, (image.height - height) / 2
    size = max(1, round(width * factor)), max(1, round(height * factor))
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR, (left, top, left + width, top + height)))


def noisy(view: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """With a sensor's noise, which stays in the pixels at any zoom, and so must not count."""
    noise = generator.normal(0, _MOST_NOISE * generator.random() ** 2, (*view.shape[:2], generator.choice([1, 3])))
    return (view + noise).clip(0, 255).round().astype(np.uint8)


def contrast(view: np.ndarray) -> np.ndarray:
    """[H, W]: the range of levels around each pixel."""
    return cv2.morphologyEx(view, cv2.MORPH_GRADIENT, _SQUARE).max(2)


def is_blank(view: np.ndarray) -> np.ndarray:
    """[H, W]: whether each pixel is black or white, as a map is where it has no data."""
    return (view.max(2) <= _BLANK_LEVELS) | (view.min(2) >= 255 - _BLANK_LEVELS)


def textures_of(view: np.ndarray, flat: float, skips_blank: bool, window: float = math.inf) -> np.ndarray:
    """[windows, D]: the logarithms of how strong, sparse and straight the edges are, in each octave.

    Areas with a contrast under `flat` are left out, and blank ones if asked, unless that is nearly all.
    """
    planes: np.ndarray = cv2.cvtColor(view, cv2.COLOR_RGB2YCrCb).astype(np.float32)
    grid = max(1, round(view.shape[1] / window)), max(1, round(view.shape[0] / window))
    counted: np.ndarray = np.ones(view.shape[:2], np.float32)
    is_left_out = cv2.dilate((contrast(view) < flat).astype(np.uint8), _SQUARE) | (is_blank(view) & skips_blank)
    if is_left_out.mean() < _MOST_FLAT:
        counted -= is_left_out
    statistics, shares = [], []
    for _ in range(_OCTAVES):
        counted = cv2.erode(counted, _SQUARE)  # a flat area's own edge is no texture
        blurred = cv2.GaussianBlur(planes, (5, 5), 0)
        shares.append(_means(counted, grid))
        statistics += [
            (_means(each**power * counted, grid) / np.maximum(shares[-1], 1e-6)) ** (1 / power)
            for each, power in _edge_maps(planes, blurred)
        ]
        planes, counted = blurred[::2, ::2], counted[::2, ::2]
    is_kept = shares[-1] >= shares[-1].max() / 2
    return np.log(np.stack(statistics, axis=1, dtype=float)[is_kept] + 0.02)  # a flat image has none of these


def _edge_maps(planes: np.ndarray, blurred: np.ndarray) -> list[tuple[np.ndarray, float]]:
    """Maps [H, W] of one octave, each with the power of the mean to take of it."""
    detail = np.abs(planes - blurred)
    dx, dy = (cv2.Sobel(planes[..., 0], -1, *order, scale=1 / 8) for order in ((1, 0), (0, 1)))
    xx, yy, xy = (cv2.GaussianBlur(each, (7, 7), 1.5) for each in (dx * dx, dy * dy, dx * dy))
    energy, directed = xx + yy, np.hypot(xx - yy, 2 * xy)  # from the structure tensor's eigenvalues
    slope = np.sqrt(energy)
    return [
        *((detail[..., 0], power) for power in (0.5, 1, 2)),
        ((detail[..., 1] + detail[..., 2]) / 2, 1),
        *((slope, power) for power in (1, 2)),
        (np.sqrt(directed), 1),
        (np.sqrt(np.maximum(energy - directed, 0)), 1),
        (np.abs(slope - cv2.GaussianBlur(slope, (13, 13), 3)), 1),
    ]


def _means(values: np.ndarray, grid: Size) -> np.ndarray:
    """Of each window of a map."""
    return cv2.resize(values, grid, interpolation=cv2.INTER_AREA).ravel()
