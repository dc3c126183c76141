"""What the names of folders and files say about what they hold."""

import enum
import functools
import re
from collections.abc import Sequence

from foveal.datasets.splits import split_named


class Role(enum.Enum):
    """What a folder of images holds, with the words that say so. The first wins: `mask_images` holds masks."""

    PREVIEW = "overlay overlays preview previews vis viz visualisation visualization visualizations"
    INSTANCES = "inst instance instances"
    MASKS = (
        "ann anno annot annotation annotations anns groundtruth gt gts label labels mask masks seg "
        "segmentation segmentations segs semantic target targets trimap trimaps truth"
    )
    PHOTOS = "image images img imgs input inputs jpeg jpg photo photos png rgb sat"


_ROLE_OF_WORD = {word: role for role in Role for word in role.value.split()}
_FILLERS = frozenset({"class", "data", "dir", "ground", "map", "maps", "set"})
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+?(?=annot)|[A-Z]?[a-z]+|\d+|[^\W\d_A-Za-z]+")


def words(name: str) -> list[str]:
    """The words of a name, in lower case: `JPEGImages` is jpeg, images, and `val2017_masks` is val, 2017, masks."""
    return [word.casefold() for word in _WORD.findall(name)]


@functools.lru_cache(1 << 16)  # pairing asks for each name many times
def own_words(name: str) -> tuple[str, ...]:
    """The words that are the same in the name of an image or its folder, and in that of its mask."""
    return tuple(split_named(word) or word for word in words(name) if word not in _ROLE_OF_WORD)


def role_in(name: str) -> Role | None:
    found = {_ROLE_OF_WORD.get(word) for word in words(name)}
    return next((role for role in Role if role in found), None)


def role_of(folders: Sequence[str]) -> Role:
    """What the images below these nested folders are. `images` outweighs a subject such as `with_mask`."""
    telling = [*filter(is_plain, reversed(folders)), *reversed(folders)]
    return next(filter(None, map(role_in, telling)), Role.PHOTOS)


def split_in(name: str) -> str | None:
    """The split in a name such as `instances_val2017`, if there is just one."""
    splits = set(filter(None, map(split_named, words(name))))
    return splits.pop() if len(splits) == 1 else None


def split_of(folders: Sequence[str]) -> str | None:
    """The split that nested folders name: `val` or `val_images`, but not `train_station`."""
    exact = map(split_named, folders)
    worded = (split_in(name) for name in reversed(folders) if is_plain(name))
    return next(filter(None, exact), None) or next(filter(None, worded), None)


def is_plain(name: str) -> bool:
    """Whether a name speaks only of the layout, and not of a subject."""
    return all(word in _FILLERS or word.isdigit() or split_named(word) for word in own_words(name))
