"""The names of splits, a validation split for data that has none, and the splits that a run has recorded.

By that record, its `History`, a run knows its images or scans again in other data.
"""

import hashlib
import itertools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from foveal.base.grouping import grouped

SPLITS = ("train", "val", "test")
UNUSED = "unused"
"""The split of a scan that is left out of training, since it is a copy of a held-out one."""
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
    keys: Sequence[str],
    strata: Sequence[Hashable] | None = None,
    settled: Mapping[str, str] | None = None,
    share: float = VAL_SHARE,
) -> set[int]:
    """The positions to validate on: about a `share` of each stratum, chosen by the hash of the keys.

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
        lack = max(1, round(share * sizes[stratum])) - taken[stratum]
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


ClassNames = tuple[str, ...] | None
"""The classes of a whole image, or None if its labels are of another kind."""


def class_members(classes: Sequence[ClassNames]) -> dict[str, list[int]]:
    """The positions that have each class, rarest class first. Those that have none are under the empty name."""
    members = defaultdict(list)
    for at, own in enumerate(classes):
        for name in own or ("",):
            members[name].append(at)
    return dict(sorted(members.items(), key=lambda each: (len(each[1]), each[0])))


def rarest_classes(classes: Sequence[ClassNames]) -> list[str]:
    """A stratum for each image: its class, or the rarest of several."""
    rarity = {name: rank for rank, name in enumerate(class_members(classes))}
    return [min(own or ("",), key=rarity.__getitem__) for own in classes]


def hold_out_by_class(
    keys: Sequence[str], classes: Sequence[ClassNames], settled: Mapping[str, str] | None = None
) -> set[int]:
    """`hold_out` with each class as a stratum, even where images have several.

    Then classes are divided one by one, rarest first, each around what those before it have settled: the iterative
    stratification of Sechidis, Tsoumakas and Vlahavas (2011).
    """
    if all(len(own or ()) <= 1 for own in classes):
        return hold_out(keys, classes, settled)
    sides = dict(settled or {})
    for positions in class_members(classes).values():
        own = [keys[at] for at in positions]
        held = hold_out(own, settled=sides)
        sides |= {key: "val" if at in held else "train" for at, key in enumerate(own)}
    return {at for at, key in enumerate(keys) if sides[key] == "val"}


def interleave(keys: Sequence[str], strata: Sequence[Hashable] | None = None) -> list[int]:
    """A stable order of positions in which every prefix is a stratified sample, led by one of each stratum."""
    shuffled = sorted(range(len(keys)), key=lambda at: stable_rank(keys[at]))
    members = grouped(shuffled, lambda at: strata[at] if strata else None)
    depth = {at: order / len(group) for group in members.values() for order, at in enumerate(group)}
    return sorted(depth, key=depth.__getitem__)


class FingerprintEntry(NamedTuple):
    """One item of `data.json`, where it is stored as its fields with spaces between them."""

    digest: str
    """The digest of the image's file or of the scan's points."""
    split: str | None
    """It is None in the entries of users' own tasks and of early `register` runs."""
    labels: str
    """The names of the image's classes, joined, or else a digest that changes with the labels."""

    @classmethod
    def parse(cls, text: str) -> Self:
        digest, _, rest = str(text).partition(" ")
        split, space, labels = rest.partition(" ")
        return cls(digest, split, labels) if space and split in (*SPLITS, UNUSED) else cls(digest, None, rest)

    def __str__(self) -> str:
        return " ".join(part for part in self if part is not None)


class ImageDescriptor(NamedTuple):
    """What it takes to recognise an image: its file by the digest, and its near copies by the thumbnail."""

    name: str
    digest: str
    thumbnail: bytes


@dataclass(frozen=True)
class History:
    """The data that a set of weights has seen. `History()` is that of new weights."""

    by_name: Mapping[str, FingerprintEntry] = field(default_factory=dict)
    by_digest: Mapping[str, str] = field(default_factory=dict)
    """The split of each file's content: train if any file with that content was trained on."""
    trained: Sequence[ImageDescriptor] = ()
    """There are none for an exported file and for a run of format 1, which therefore know only identical copies."""
    is_resumed: bool = False
    """Whether the run goes on, so that no image may change its split, not even one that was edited."""
    by_hashed_name: Mapping[str, str] = field(default_factory=dict)
    """The digests of a few images, by the hashes of their names. An exported file of format 1 holds nothing else."""

    @classmethod
    def of(
        cls, fingerprint: Mapping[str, str], trained: Sequence[ImageDescriptor] = (), is_resumed: bool = False
    ) -> Self:
        """The history of a run, from the items of its `data.json` and its thumbnails."""
        by_name = {name: FingerprintEntry.parse(text) for name, text in fingerprint.items()}
        by_digest: dict[str, str] = {}
        for split in (UNUSED, "val", "train"):  # where copies differ in their split, the last of these counts
            by_digest |= {entry.digest: split for entry in by_name.values() if entry.split == split}
        return cls(by_name, by_digest | {each.digest: "train" for each in trained}, trained, is_resumed)

    @classmethod
    def of_export(cls, trained_on: Iterable[str], held_out: Iterable[str] = ()) -> Self:
        """The history of an exported file, from the lists of digests in its metadata, or format 1's dict."""
        if isinstance(trained_on, Mapping):
            return cls(by_hashed_name=trained_on)
        return cls(by_digest=dict.fromkeys(held_out, "val") | dict.fromkeys(trained_on, "train"))

    @classmethod
    def joined(cls, histories: Sequence["History"]) -> Self:
        """The history of several models as one. What any of them trained on counts as trained on."""
        by_digest = {digest: split for each in histories for digest, split in each.by_digest.items()}
        by_digest |= {digest: "train" for each in histories for digest in each.digests("train")}
        entries = {name: entry for each in histories for name, entry in each.by_name.items()}
        return cls(
            {name: entry._replace(split=by_digest.get(entry.digest, entry.split)) for name, entry in entries.items()},
            by_digest,
            list({image.digest: image for each in histories for image in each.trained}.values()),
            by_hashed_name={name: digest for each in histories for name, digest in each.by_hashed_name.items()},
        )

    def digests(self, split: str) -> list[str]:
        """The sorted digests of one split, as an exported file stores them."""
        return sorted(digest for digest, own in self.by_digest.items() if own == split)

    def split_of(self, name: str, digest: str | None) -> str | None:
        """The split that a file had, or None if it is new."""
        entry = self.by_name.get(name)
        if entry and entry.digest == digest:
            return entry.split
        return self.by_digest.get(digest or "", entry.split if entry and self.is_resumed else None)


NO_HISTORY = History()
