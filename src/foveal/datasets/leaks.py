"""Keeping near copies on one side of a split, and naming those that lie across one."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from enum import Enum, auto

from foveal.base.errors import Findings, counted
from foveal.base.grouping import grouped
from foveal.base.images import page_named
from foveal.datasets.dataset import LabelledImage
from foveal.datasets.near_copies import Link, connected, find_groups
from foveal.datasets.splits import (
    NO_HISTORY,
    VAL_SHARE,
    ClassNames,
    History,
    ImageDescriptor,
    class_members,
    hold_out_by_class,
)

_LEAST_VAL_SHARE = VAL_SHARE / 4
"""A val split with less of the data is a few odd images, and says little of the rest."""
_PIECES = 10
"""A group that must be cut is cut into about this many, so that two of them make a val split."""

_Pool = dict[int, ClassNames]
"""The position of each image that may be held out, with its classes."""


class SplitPolicy(Enum):
    """How images are divided between train and val, once they are read."""

    GIVEN = auto()
    """Each image stays in its split."""
    HOLD_OUT = auto()
    """About a fifth of those that are not test are val, and the others train."""
    UNSEEN = auto()
    """Each image stays in its split, but new near copies of what the run trained on count as train."""


def assign_splits(
    descriptors: Mapping[LabelledImage, ImageDescriptor], policy: SplitPolicy, history: History, findings: Findings
) -> list[LabelledImage]:
    """The images in the same order, each with its final split and marked if it is leaked."""
    images = list(descriptors)
    splits = [image.split for image in images]
    present = {each.digest for each in descriptors.values()}
    known = [*descriptors.values(), *(each for each in history.trained if each.digest not in present)]
    wanted = [at for at, split in enumerate(splits) if split != "train" or policy is SplitPolicy.HOLD_OUT]
    links = find_groups(known, wanted) if wanted else []
    if policy is SplitPolicy.HOLD_OUT:
        pool = {at: image.class_names for at, image in enumerate(images) if image.split != "test"}
        held = _held_out(known, links + _within_stacks(images), pool, history)
        splits = ["val" if at in held else "train" if at in pool else "test" for at in range(len(splits))]
        _report_hold_out(len(held), len(pool), findings)
    originals = _originals(known, links, splits, history)
    if policy is SplitPolicy.UNSEEN:
        new = {at for at in originals if not history.split_of(known[at].name, known[at].digest)}
        if 0 < len(new) < len(images):
            findings.notes.append(f"Left out {counted(len(new), 'near copy', 'near copies')} of what it trained on.")
            splits = ["train" if at in new else split for at, split in enumerate(splits)]
            originals = {at: original for at, original in originals.items() if at not in new}
    _report_leaks({known[at].name: name for at, name in originals.items()}, splits, policy, history, findings)
    return [dataclasses.replace(image, split=splits[at], is_leaked=at in originals) for at, image in enumerate(images)]


def _within_stacks(images: list[LabelledImage]) -> list[Link]:
    """Weak links from each page of a stack to the next. They show one specimen, however unlike they are."""
    pages = {at: page for at, image in enumerate(images) if (page := page_named(image.files[0]))}
    stacks = grouped(sorted(pages, key=pages.__getitem__), lambda at: pages[at][0]).values()
    return [Link(one, other, 0, math.inf) for stack in stacks for one, other in itertools.pairwise(stack)]


def _held_out(known: list[ImageDescriptor], links: list[Link], pool: _Pool, history: History) -> set[int]:
    """The val split that leaks least among those that are usable."""
    positions = list(pool)
    strata = [{positions[at] for at in members} for members in class_members(list(pool.values())).values()]
    divisible = sum(len({known[at].digest for at in members}) > 1 for members in strata)
    # The splits that came with `--init` are given up before a group is cut.
    histories = [history, NO_HISTORY] if history.by_digest and not history.is_resumed else [history]
    tried = []
    for groups in _groupings(known, links):
        for earlier in histories:
            held = _hold_out_groups(known, groups, pool, earlier)
            scored = sum(not held.isdisjoint(members) for members in strata)
            if len(held) >= _LEAST_VAL_SHARE * len(pool) and 2 * scored > divisible:
                return held
            tried.append(held)
    return max(tried, key=len)


def _groupings(known: list[ImageDescriptor], links: list[Link]) -> Iterator[list[list[int]]]:
    """The groupings to try: whole groups, and then groups that are cut at their weak links."""
    groups = connected(len(known), links)
    yield groups
    copies = grouped(range(len(known)), lambda at: known[at].digest).values()
    identical = [Link(members[0], at, math.inf, 0) for members in copies for at in members[1:]]
    strongest_first = sorted(identical + links, key=lambda link: -link.similarity)
    largest = max(2, max(map(len, groups), default=0) // _PIECES)
    yield connected(len(known), strongest_first, lambda link, size: size <= largest or link.similarity == math.inf)


def _hold_out_groups(known: list[ImageDescriptor], groups: list[list[int]], pool: _Pool, history: History) -> set[int]:
    """A group keeps the split that it had: train, if it was in both. In a resumed run, each image keeps its own."""
    keys: dict[int, str] = {}
    settled: dict[str, str] = {}
    for members in groups:
        sides = {at: history.split_of(known[at].name, known[at].digest) for at in members}
        common = next((side for side in ("train", "val") if side in sides.values()), None)
        own = [at for at in members if at in pool]
        first = min((known[at].name for at in own), default="")
        for at in own:
            side = sides[at] if history.is_resumed and sides[at] else common
            keys[at] = f"{side}\0{first}" if side else first
            if side:
                settled[keys[at]] = side
    positions = list(pool)
    return {positions[at] for at in hold_out_by_class([keys[at] for at in pool], list(pool.values()), settled)}


def _originals(
    known: list[ImageDescriptor], links: list[Link], splits: list[str | None], history: History
) -> dict[int, str]:
    """For each image to score that is leaked, the name of a training image of its group."""
    trained = {at for at, each in enumerate(known) if history.by_digest.get(each.digest) == "train"}
    trained |= {at for at, split in enumerate(splits) if split == "train"}
    earlier_names = {each.digest: each.name for each in history.trained}
    earlier_names |= {each.digest: name for name, each in history.by_name.items() if each.split == "train"}
    originals: dict[int, int] = {}
    for members in connected(len(known), links):
        if (original := next((at for at in members if at in trained), None)) is not None:
            originals |= dict.fromkeys(members, original)
    for link in links:  # an image's own neighbour says more than the far end of a chain
        originals |= {a: b for a, b in ((link.first, link.second), (link.second, link.first)) if b in trained}
    return {
        at: earlier_names.get(known[at].digest, known[original].name)
        for at, original in sorted(originals.items())
        if at < len(splits) and splits[at] != "train"
    }


def _report_hold_out(held: int, total: int, findings: Findings) -> None:
    if held:
        findings.notes.append(
            f"There is no validation split, so {held:,} of {counted(total, 'image')} are held out, the same each time. "
            "Near copies and the frames of a clip count as one."
        )
    elif total:
        findings.warnings.append(
            "There are too few images that differ to hold some out, so there is nothing to validate on. Add more."
        )


def _report_leaks(
    originals: dict[str, str], splits: list[str | None], policy: SplitPolicy, history: History, findings: Findings
) -> None:
    pairs = findings.facts["near_copies"] = [[originals[name], name] for name in sorted(originals)]
    if not pairs:
        return
    scored = sum(split != "train" for split in splits)
    if policy is not SplitPolicy.HOLD_OUT or "test" in splits:
        advice = "Keep each clip, and all copies of an image, in one split."
    elif history.is_resumed:
        advice = "A resumed run keeps each image on the side that it had."
    elif history.by_digest:
        advice = "The weights have seen too much of this data for a clean val split. Add new images."
    else:
        advice = "There are too few other scenes to hold whole ones out. Add some, or give a val split of your own."
    if len(pairs) < scored:
        advice += " The score of the others ends in _without_copies."
    listed = findings.some(name if name == original else f"{name} ≈ {original}" for original, name in pairs)
    findings.warnings.append(
        f"{len(pairs):,} of the {counted(scored, 'image')} to score are copies or near copies of images that are "
        f"trained on, which flatters the scores: {listed}. {advice}"
    )
