"""Randomness as a function of position, so that a resumed run needs no replay and no saved generator."""

import functools
import random
from enum import IntEnum

import numpy as np
import torch

_MASK = 2**64 - 1


class Stream(IntEnum):
    """The purpose of a draw, which keeps draws apart when their other coordinates are equal."""

    SETUP = 0
    ORDER = 1
    SAMPLE = 2
    MODEL = 3
    VALIDATION = 4


def derive(seed: int, *coordinates: int) -> int:
    """A 64-bit seed for a position, by SplitMix64's mixing."""
    for coordinate in coordinates:
        seed = (seed + (coordinate + 1) * 0x9E3779B97F4A7C15) & _MASK
        seed = ((seed ^ (seed >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
        seed = ((seed ^ (seed >> 27)) * 0x94D049BB133111EB) & _MASK
        seed ^= seed >> 31
    return seed


def seed_all(seed: int, device: torch.device | None = None) -> None:
    """Seed the global generators. `torch.manual_seed` visits every backend, which is too slow for each sample."""
    torch.default_generator.manual_seed(seed)
    seed_python(seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def seed_python(seed: int) -> None:
    """Seed NumPy's and Python's global generators."""
    np.random.seed(seed >> 32)  # torch uses the low half, and the same algorithm
    random.seed(seed)


def python_has_drawn(seed: int) -> bool:
    """Whether NumPy's or Python's generator has moved since `seed_python(seed)`. It moves them itself."""
    return (np.random.random(), random.random()) != _first_draws(seed)


@functools.lru_cache(maxsize=1)
def _first_draws(seed: int) -> tuple[float, float]:
    seed_python(seed)
    return np.random.random(), random.random()
