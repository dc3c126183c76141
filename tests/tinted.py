"""Distinct images of a few colours, which even a network with random weights tells apart."""

import numpy as np
from PIL import Image

COLOURS = {"red": (190, 60, 60), "green": (60, 190, 60), "blue": (60, 60, 190)}
TINY = {"model": "test_resnet", "pretrained": False, "size": 32, "device": "cpu"}


def tinted(colour, number, side=64):
    blotches = np.random.default_rng([number, *COLOURS[colour]]).normal(COLOURS[colour], 15, (16, 16, 3))
    return Image.fromarray(blotches.clip(0, 255).astype(np.uint8)).resize((side, side), Image.Resampling.BICUBIC)
