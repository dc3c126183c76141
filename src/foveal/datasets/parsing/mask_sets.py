"""Several black and white masks to an image: one for each object, or one for each class."""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from foveal.base.grouping import grouped
from foveal.datasets.parsing import layout
from foveal.datasets.parsing.pairing import pair_by_name
from foveal.datasets.parsing.source import Source

Words = tuple[str, ...]
_HASH = re.compile(r"[0-9a-f-]{16,}")


class Member(NamedTuple):
    """One of the masks of an image."""

    path: Path
    label: str
    """The class that its path names, if any."""
    number: Words
    """What else tells it from the other masks of the image."""


class MaskSets(NamedTuple):
    members: dict[Path, list[Member]]
    """The masks of each image."""
    pair_singly: bool
    """Whether most images also have one mask of their own name, which could be read alone."""


def find_sets(source: Source, photos: Sequence[Path], masks: Sequence[Path]) -> MaskSets | None:
    """The masks of each image, if that accounts for more masks than giving each image one."""
    pairs = pair_by_name(dataclasses.replace(source), photos, masks)  # on a copy, whose remarks are not kept
    if len(pairs) == len(masks):
        return None
    by_key = grouped(photos, lambda photo: _key(source, photo))
    by_key.pop((), None)
    owners = max((_owners(source, masks, by_key, keys) for keys in (_folder_keys, _name_keys)), key=len)
    kept = sum(owners.get(mask) == photo for photo, mask in pairs.items())
    if len(owners) <= len(pairs) or (len(pairs) > len(photos) / 2 and kept < len(pairs) / 2):
        return None
    shared = set.intersection(*(set(source.folders(mask)) for mask in owners))
    by_photo = grouped(owners, owners.__getitem__)
    members = {photo: [_member(source, photo, mask, shared) for mask in own] for photo, own in by_photo.items()}
    labels = Counter(label for own in members.values() for label in {each.label for each in own})
    if len(members) > 2 and max(labels.values()) == 1:  # names that never recur are not those of classes
        members = {photo: [Member(each.path, "", (each.path.stem,)) for each in own] for photo, own in members.items()}
    elif "" in labels and len(labels) > 1:  # `7_edges.png` beside `7.png` is made from it
        return None
    has_twins = any(len({(each.label, each.number) for each in own}) < len(own) for own in members.values())
    return None if has_twins else MaskSets(members, pair_singly=len(pairs) > len(members) / 2)


def _key(source: Source, photo: Path) -> Words:
    """The words that name an image: those of its file, or for `case7/image.png` those of its folder."""
    return next(filter(None, map(layout.own_words, [photo.stem, *reversed(source.folders(photo))])), ())


def _folder_keys(source: Source, mask: Path) -> list[Words]:
    return list(map(layout.own_words, reversed(source.folders(mask))))


def _name_keys(source: Source, mask: Path) -> list[Words]:
    words = layout.own_words(mask.stem)
    return [words[:end] for end in range(len(words), 0, -1)]


def _owners(
    source: Source, masks: Sequence[Path], by_key: dict[Words, list[Path]], keys: Callable[[Source, Path], list[Words]]
) -> dict[Path, Path]:
    """The image of each mask that has just one, by the first of its `keys` that names any."""

    def place(path: Path) -> tuple[Words, ...]:
        return tuple(filter(None, map(layout.own_words, source.folders(path))))

    by_place = {key: grouped(namesakes, place) for key, namesakes in by_key.items()}
    owners = {}
    for mask in masks:
        key = next((each for each in keys(source, mask) if each in by_key), None)
        named = [] if key is None else by_place[key].get(place(mask)) or by_key[key]
        fitting = [photo for photo in named if len({source.split(photo), source.split(mask)} - {None}) < 2]
        kinship = [len({*source.folders(photo)} & {*source.folders(mask)}) for photo in fitting]
        if kinship.count(closest := max(kinship, default=0)) == 1:
            owners[mask] = fitting[kinship.index(closest)]
    return owners


def _member(source: Source, photo: Path, mask: Path, shared: set[str]) -> Member:
    """Read what a mask's path has beyond its image's name. A folder names its class, or else the file does."""
    key = _key(source, photo)
    words = layout.own_words(mask.stem)
    if words[: len(key)] != key and _HASH.fullmatch(mask.stem):
        return Member(mask, "", words)
    rest = words[len(key) :] if words[: len(key)] == key else words
    folders = [
        name
        for name in source.folders(mask)
        if name not in shared and name not in source.folders(photo) and layout.own_words(name) != key
        if name.isdigit() or not layout.is_plain(name)
    ]
    if folders:
        label = " ".join(layout.own_words(folders[-1])) if layout.role_in(folders[-1]) else folders[-1]
        return Member(mask, label, tuple(filter(str.isdigit, rest)))
    length = len(rest) if rest[:1] == ("class",) else len(list(itertools.takewhile(str.isalpha, rest)))
    return Member(mask, " ".join(rest[:length]), rest[length:])
