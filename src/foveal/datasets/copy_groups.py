"""Which images belong together: copies and the frames of a clip do, and distinct things before one camera do not."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial.distance import cdist

from foveal.base.folders import natural_key
from foveal.base.grouping import grouped
from foveal.datasets.history import ImageDescriptor
from foveal.datasets.near_copies import Link, agreement_with_next, as_array, find_links, realigned

_SAME_VIEW = 0.45
"""Neighbours by name whose detail agrees this well show one view, though much in it may have moved."""
_FEWEST_TO_JUDGE = 12
"""Fewer images of one view cannot be told from a clip, and are taken for one."""
_FIXED_CAMERA_SHARE = 1 / 3
"""A view that more of the data shares may be that of a fixed camera, as on a production line."""
_UNCHANGED = 5
"""Compression, noise and resampling change a thumbnail by fewer grey levels than this."""
_LEAST_DISTINCT_SHARE = 1 / 3
"""Where fewer of a view's images show something new, it is a clip in which little happens."""
_FAR = 8
"""Frames this many places apart differ clearly more than neighbours do."""
_NEIGHBOURS_BY_NAME = 0.85
"""In a clip, neighbours differ by less than this share of what far frames do: 0.2 to 0.75, and 1 in no order."""
_NEIGHBOURS_ON_A_PATH = 0.5
"""In a clip, the second nearest image is within this share of the eighth's distance. A plane gives a half."""
_PROBES = 64
"""This many images of a view are enough to judge it by."""


def find_groups(images: Sequence[ImageDescriptor], wanted: Iterable[int]) -> list[Link]:
    """The links that join each of the `wanted` images to the others of its group.

    Images of one view are a group, unless they are much of the data and no sequence. Then only copies are joined.
    """
    links = find_links([each.thumbnail for each in images], wanted) + _links_by_name(images)
    unchanged = [link for link in links if link.change <= _UNCHANGED]
    representatives = {members[0] for members in connected(len(images), unchanged)}
    before_fixed_camera: set[int] = set()
    for members in connected(len(images), links):
        is_large = len(members) > _FIXED_CAMERA_SHARE * len(images)
        distinct = len(representatives.intersection(members))
        if is_large and distinct >= max(_FEWEST_TO_JUDGE, _LEAST_DISTINCT_SHARE * len(members)):
            views = list({images[at].thumbnail: images[at] for at in members}.values())
            if not (_drift_by_name(views) or _lie_on_a_path(views)):
                before_fixed_camera.update(members)
                links += _shifted_copies(images, members)
    return [link for link in links if link.first not in before_fixed_camera or link.change <= _UNCHANGED]


def connected(
    count: int, links: Iterable[Link], may_join: Callable[[Link, int], bool] | None = None
) -> list[list[int]]:
    """The groups of `count` positions. `may_join` takes a link and the size of the group that it would make."""
    groups = DisjointSet(range(count))
    for link in links:
        if not may_join or may_join(link, groups.subset_size(link.first) + groups.subset_size(link.second)):
            groups.merge(link.first, link.second)
    return list(grouped(range(count), groups.__getitem__).values())


def _shifted_copies(images: Sequence[ImageDescriptor], members: list[int]) -> list[Link]:
    """Before a fixed camera, the original of a shifted copy stands out only once the shift is undone."""
    thumbnails = [images[at].thumbnail for at in members]
    moved = realigned(thumbnails)
    links = find_links([moved.get(place, each) for place, each in enumerate(thumbnails)], moved)
    return [
        Link(members[link.first], members[link.second], link.similarity, link.change / 2)  # it was resampled twice
        for link in links
        if link.first in moved or link.second in moved
    ]


def _links_by_name(images: Sequence[ImageDescriptor]) -> list[Link]:
    """Frames that were taken far apart are no near copies, but they follow each other in a folder and share a view."""
    order = _in_name_order(images)
    folders = [images[at].name.rpartition("/")[0] for at in order]
    links = [
        Link(order[place], order[place + 1], agreement, math.inf)
        for place, agreement in enumerate(agreement_with_next([images[at].thumbnail for at in order]))
        if agreement >= _SAME_VIEW and folders[place] == folders[place + 1]
    ]
    frames = {
        at
        for chain in connected(len(images), links)
        if len(chain) < _FEWEST_TO_JUDGE or _drift_by_name([images[at] for at in chain])
        for at in chain
    }
    return [link for link in links if link.first in frames]


def _in_name_order(images: Sequence[ImageDescriptor]) -> list[int]:
    return sorted(range(len(images)), key=lambda at: (natural_key(images[at].name), images[at]))


def _drift_by_name(images: Sequence[ImageDescriptor]) -> bool:
    """Whether images are more alike the closer their names are, as numbered frames are."""
    greys = as_array(images[at].thumbnail for at in _in_name_order(images))
    far = min(_FAR, len(greys) // 3)
    starts = _evenly_spaced(len(greys) - far, _FAR * _PROBES)
    near_gap, far_gap = (
        np.linalg.norm(greys[starts + step].astype(np.float32) - greys[starts], axis=(1, 2)).mean() for step in (1, far)
    )
    return bool(near_gap < _NEIGHBOURS_BY_NAME * far_gap)


def _lie_on_a_path(images: Collection[ImageDescriptor]) -> bool:
    """Whether each image has only two close neighbours, the frames before and after it, whatever they are named."""
    greys = as_array(sorted(each.thumbnail for each in images)).reshape(len(images), -1)
    probes = greys[_evenly_spaced(len(greys), _PROBES)]
    blocks = np.array_split(greys, math.ceil(len(greys) / _PROBES**2))
    distances = np.sort(np.hstack([cdist(probes, block) for block in blocks]))
    return bool(np.median(distances[:, 2] / distances[:, _FAR]) < _NEIGHBOURS_ON_A_PATH)


def _evenly_spaced(count: int, most: int) -> np.ndarray:
    return np.arange(0, count, math.ceil(count / most))
