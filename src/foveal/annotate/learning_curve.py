"""What the rounds' scores, against their numbers of labels, say about labelling more."""

import math
from collections.abc import Sequence

from foveal.annotate.rounds import Round
from foveal.base.errors import counted

_LEAST_GROWTH = 1.5
"""Scores rise with the logarithm of the labels, so rounds that are closer than this factor say nothing."""
_LEAST_GAIN = 0.02
"""A smaller gain for half as many labels again is hardly worth the work."""
_NARROW = 0.05
"""A score that is known to within this is sure enough to stop on."""


def advice(rounds: Sequence[Round]) -> str:
    """Whether more labels still pay, going by the newest round and the last one that had clearly fewer."""
    # A classifier's metric changes once an image has several classes.
    alike = [each for each in rounds if each.is_fair and each.metric == rounds[-1].metric]
    points = [(each.labels, each.score, each.margin) for each in alike if each.score is not None]
    if not points:
        return ""
    labels, score, margin = points[-1]
    if not (earlier := [point for point in points if point[0] * _LEAST_GROWTH <= labels]):
        wanted = math.ceil(_LEAST_GROWTH * min(point[0] for point in points))
        return f"Train again at {wanted:,} labelled images or more, to see whether more labels pay."
    fewer, before, margin_before = earlier[-1]
    gain = score - before
    change = f"{gain:+.2f} from {fewer:,} to {counted(labels, 'image')}"
    if gain > math.hypot(margin, margin_before):
        return f"More labels still pay: {change}."
    if gain >= _LEAST_GAIN:
        return f"More labels seem to pay: {change}, though that may be chance."
    if margin <= _NARROW:
        return f"More labels seem to have stopped paying: {change}."
    return f"Too few validation images to tell whether more labels pay: {change}. Label more."
