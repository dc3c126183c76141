"""The names that people give their splits, and a validation split for data that has none."""

import hashlib
import itertools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence

from foveal.base.grouping import grouped

SPLITS = ("train", "val", "test")
VAL_SHARE = 0.2
_ALIASES = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}


def split_named(name: str) -> str | None:
    """'train', 'val' or 'test' for a name such as `Valid` or `train2017`; None for any other name."""
    word = re.sub(r"20\d\d$", "", name.strip().lower())
    return word if word in SPLITS else _ALIASES.get(word)


def stable_rank(key: str) -> bytes:
    """A sort key that looks random and is the same on every machine."""
    return hashlib.sha256(unicodedata.normalize("NFC", key).encode("utf-8", "surrogateescape")).digest()


def hold_out(
    keys: Sequence[str], strata: Sequence[Hashable] | None = None, settled: Mapping[str, str] | None = None
) -> set[int]:
    """The positions to validate on: about a fifth of each stratum, chosen by the hash of the keys.

    Equal keys stay on one side, and every stratum keeps at least half to train on. `settled` gives some keys' splits.
    """
    settled = settled or {}
    strata = strata or [None] * len(keys)
    members: dict[str, Counter[Hashable]] = defaultdict(Counter)
    for key, stratum in zip(keys, strata, strict=True):
        members[key][stratum] += 1
    sizes = Counter(strata)
    taken: Counter[Hashable] = Counter()
    held: set[str] = set()

    def take(key: str) -> None:
        held.add(key)
        taken.update(members[key])

    def fits(key: str) -> bool:
        return all(2 * (taken[stratum] + count) <= sizes[stratum] for stratum, count in members[key].items())

    def gain(stratum: Hashable, count: int) -> int:
        """How much nearer to its share a stratum comes by holding out `count` more."""
        lack = max(1, round(VAL_SHARE * sizes[stratum])) - taken[stratum]
        return abs(lack) - abs(lack - count)

    for key in members:
        if settled.get(key) == "val":
            take(key)
    free = sorted(members.keys() - settled.keys(), key=stable_rank)
    for key in free:
        if fits(key) and sum(itertools.starmap(gain, members[key].items())) > 0:
            take(key)
    for key in sorted(free, key=lambda key: members[key].total()):  # too much to validate on is better than nothing
        if fits(key) and not all(taken[stratum] for stratum in members[key]):
            take(key)
    return {position for position, key in enumerate(keys) if key in held}


def interleave(keys: Sequence[str], strata: Sequence[Hashable] | None = None) -> list[int]:
    """A stable order of positions in which every prefix is a stratified sample, led by one of each stratum."""
    shuffled = sorted(range(len(keys)), key=lambda at: stable_rank(keys[at]))
    members = grouped(shuffled, lambda at: strata[at] if strata else None)
    depth = {at: order / len(group) for group in members.values() for order, at in enumerate(group)}
    return sorted(depth, key=depth.__getitem__)
