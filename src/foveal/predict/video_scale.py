"""The scale at which a model finds a video's objects.

A camera often shows them from much further away than the training photos did. All its frames show one scene, so it
pays to try a few frames at several scales, which for a single image would cost more than it gives.
"""

import math
from collections.abc import Callable

GLIMPSES = 4
"""How many frames are tried."""
_STEP = math.sqrt(2)
"""Each step doubles the pixels, and so the time for every frame."""
_MOST_STEPS = 4
_LEAST_GAIN = 1.2
"""A step is worth its time if the scores of all objects add up to this many times as much."""
_LEAST_SCORES = 1.0
"""It must also add this much to them, as two objects would. A smaller gain may be a false alarm."""


def best_factor(scores_at: Callable[[float], float], usual: float) -> float:
    """Enlarge from the `usual` factor while that finds clearly more, but not past the video's own pixels."""
    best, most = usual, scores_at(usual)
    for factor in (usual * _STEP**steps for steps in range(1, _MOST_STEPS + 1)):
        if factor > 1:
            break
        if (scores := scores_at(factor)) >= max(_LEAST_GAIN * most, most + _LEAST_SCORES):
            best, most = factor, scores
        elif most >= _LEAST_SCORES:  # where next to nothing is found yet, the objects may be smaller still
            break
    return best
