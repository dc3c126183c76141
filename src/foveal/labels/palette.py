"""The colour of each class, in overlays and in predicted masks."""

import colorsys

import numpy as np
from PIL import Image

MASK_COLOURS = 255
"""A PNG's palette has one entry more. That is white, since 255 in a mask usually means "unlabelled"."""


def palette(count: int) -> np.ndarray:
    """Colours [count, 3]. Steps of the golden angle keep neighbours apart. Stored masks are read by these colours."""
    colours = [
        colorsys.hsv_to_rgb((0.55 + 0.382 * at) % 1, (0.9, 0.6)[at % 2], (1, 0.95, 0.65)[at % 3]) for at in range(count)
    ]
    return (np.array(colours).reshape(count, 3) * 255).astype(np.uint8)


def with_palette(classes: np.ndarray, has_background: bool) -> Image.Image:
    """An image whose values are the class indices [H, W], and which shows them in colour if they are 8-bit.

    If class 0 is the background, it is black.
    """
    image = Image.fromarray(classes)
    if classes.dtype == np.uint8:
        colours = np.vstack([palette(MASK_COLOURS), np.full((1, 3), 255, np.uint8)])
        if has_background:
            colours[0] = 0
        image.putpalette(colours.tobytes())
    return image
