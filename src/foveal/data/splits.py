"""The names that people give their splits, and a validation split for data that has none."""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Sequence

SPLITS = ("train", "val", "test")
VAL_SHARE = 0.2
_ALIASES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


def split_named(name: str) -> str | None:
    """'train', 'val' or 'test' for a name such as `Valid` or `train2017`; None for any other name."""
    return _ALIASES.get(re.sub(r"20\d\d$", "", name.strip().lower()))


def stable_rank(key: str) -> bytes:
    """A sort key that looks random and is the same on every machine."""
    return hashlib.sha256(unicodedata.normalize("NFC", key).encode("utf-8", "surrogateescape")).digest()


def hold_out(keys: Sequence[str], strata: Sequence[Hashable] | None = None) -> set[int]:
    """The positions to validate on: a fifth of each stratum, chosen by the hash of the keys.

    Equal keys stay on one side, and every stratum keeps at least one key to train on.
    """
    distinct: dict[Hashable, set[str]] = defaultdict(set)
    for key, stratum in zip(keys, strata or [None] * len(keys), strict=True):
        distinct[stratum].add(key)
    held: set[str] = set()
    for members in distinct.values():
        count = min(len(members) - 1, max(1, round(VAL_SHARE * len(members))))
        held.update(sorted(members, key=stable_rank)[:count])
    return {position for position, key in enumerate(keys) if key in held}


def interleave(keys: Sequence[str], strata: Sequence[Hashable] | None = None) -> list[int]:
    """A stable order of positions in which every prefix is a stratified sample, led by one of each stratum."""
    members: dict[Hashable, list[int]] = defaultdict(list)
    for position in sorted(range(len(keys)), key=lambda at: stable_rank(keys[at])):
        members[strata[position] if strata else None].append(position)
    depth = {at: order / len(group) for group in members.values() for order, at in enumerate(group)}
    return sorted(depth, key=depth.__getitem__)
