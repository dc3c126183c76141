"""Randomness as a function of position, so that a resumed run needs no replay and no saved generator."""

import functools
import random
from enum import IntEnum

import numpy as np
import torch

_MASK = 2**64 - 1


class Stream(IntEnum):
    """Keeps the draws of different purposes apart when their other coordinates are equal."""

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
    np.random.seed(seed >> 32)  # torch uses the low half, and the same generator
    random.seed(seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def next_draws() -> tuple[float, ...]:
    """A draw from each global generator. Equal draws mean that nothing else drew since they were seeded alike."""
    return torch.rand((), dtype=torch.float64).item(), np.random.random(), random.random()


@functools.lru_cache(maxsize=1)
def first_draws(seed: int) -> tuple[float, ...]:
    seed_all(seed)
    return next_draws()
