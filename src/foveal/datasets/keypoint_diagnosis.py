"""What the check says of keypoints: their counts, the pairs that a mirror swaps, and those that seem misplaced."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from foveal.base.errors import Findings
from foveal.datasets.box_diagnosis import Screenings
from foveal.datasets.conventions import overshoots
from foveal.datasets.dataset import LabelledSet
from foveal.datasets.splits import SPLITS
from foveal.labels import boxes
from foveal.labels.labels import HIDDEN, UNLABELLED, VISIBLE, Skeleton
from foveal.labels.polygons import cross
from foveal.labels.skeletons import mirror_order, one_sided

_FAULTS = {
    "outside": "Keypoints that lie outside their image cannot be learned",
    "far_from_box": "Keypoints that lie far outside their object's box may be another object's",
    "swapped": "Left and right may be swapped, unless these objects show their other side",
}
_FAR = 0.25
"""A visible point is far from its box if it misses that by this share of the box's longer side."""
_FEWEST_TO_SHOW_A_SIDE = 20
_ONE_SIDE = 0.95
"""Objects are all seen from one side, as from above, if a pair lies the same way round in this share of them."""
_CLEARLY = 0.5
"""A pair is clearly the other way round if it spans this share of its usual triangle with a third point."""


class _Poses(NamedTuple):
    """The N objects of one class that are no crowds."""

    label: str
    skeleton: Skeleton
    keypoints: np.ndarray
    xyxy: np.ndarray
    sizes: np.ndarray
    """[N, 2] of their images."""
    paths: np.ndarray
    splits: np.ndarray

    @property
    def is_labelled(self) -> np.ndarray:
        return self.keypoints[..., 2] > UNLABELLED

    @property
    def pairs(self) -> list[tuple[int, int]] | None:
        """The keypoints that a mirror swaps, or None if training cannot mirror this class."""
        order = mirror_order(self.skeleton)
        trained = self.keypoints[self.splits == "train"]
        if order is None or (self.skeleton.mirrored is None and len(trained) and one_sided(order, trained)):
            return None
        return [(one, other) for one, other in enumerate(order) if one < other]


def report(screenings: Screenings, data: LabelledSet, findings: Findings, is_for_training: bool) -> None:
    """Add the facts `keypoints` and `keypoint_faults`, with their warnings and errors."""
    poses = list(_poses(screenings, data))
    splits = [split for split in SPLITS if any(image.split == split for image in screenings)]
    findings.facts["keypoints"] = {each.label: _facts(each, splits) for each in poses}
    faults = findings.facts["keypoint_faults"] = _faults(poses)
    places = np.concatenate([np.zeros((0, 3)), *(each.keypoints[each.is_labelled] for each in poses)])
    misplaced = faults["outside"] + faults["far_from_box"]
    if len(places) and (len(misplaced) > len(places) / 2 or np.abs(places[:, :2]).max() <= 1):
        findings.errors.append(
            f"Most keypoints in {data.root} are outside their images, far from their boxes, or in the first pixel. "
            f"They should be x and then y, {next(iter(screenings.values())).convention.unit.value}. Mend them, or "
            "export the labels again."
        )
    for fault, found in faults.items():
        if found:
            named = (f"{each['point']} of {each['label']} in {each['path']}" for each in found)
            findings.warnings.append(f"{_FAULTS[fault]} ({len(found):,}): {findings.some(named)}.")
    if is_for_training:
        _report_lacking(poses, findings)
    if unscored := [each.label for each in poses if _has_none_to_score(each, is_for_training)]:
        where = " in val" if is_for_training else ""
        findings.warnings.append(
            f"Classes whose objects{where} have no labelled keypoint get no keypoint AP ({len(unscored):,}): "
            f"{findings.some(unscored)}. Label some, since with no such score at all it is given as 0."
        )
    if len(places) and (places[:, 2] == HIDDEN).all():
        findings.warnings.append("Every labelled keypoint is marked 1, which is hidden. Mark visible ones 2.")


def _has_none_to_score(poses: _Poses, is_for_training: bool) -> bool:
    is_labelled = poses.is_labelled[poses.splits == "val"] if is_for_training else poses.is_labelled
    return bool(len(is_labelled)) and not is_labelled.any()


def _poses(screenings: Screenings, data: LabelledSet) -> Iterator[_Poses]:
    images = sorted(screenings, key=lambda image: image.name)
    if not (found := [screenings[image] for image in images]):
        return
    owners = np.repeat(range(len(images)), [len(each.xyxy) for each in found])
    class_id = np.concatenate([np.where(each.usable & ~each.crowd, each.class_id, -1) for each in found])
    keypoints = np.concatenate([np.asarray(each.keypoints) for each in found])
    xyxy = np.concatenate([each.xyxy for each in found])
    by_image = [[each.size for each in found], [each.name for each in images], [each.split for each in images]]
    for at, skeleton in sorted(data.skeletons.items()):
        rows = class_id == at
        own = keypoints[rows, : len(skeleton.names)]
        yield _Poses(data.classes[at], skeleton, own, xyxy[rows], *(np.array(each)[owners[rows]] for each in by_image))


def _facts(poses: _Poses, splits: Sequence[str]) -> dict[str, Any]:
    names, pairs = poses.skeleton.names, poses.pairs

    def counts(visibility: np.ndarray) -> dict[str, int]:
        unlabelled, hidden, visible = (int((visibility == each).sum()) for each in (UNLABELLED, HIDDEN, VISIBLE))
        return {"labelled": hidden + visible, "hidden": hidden, "unlabelled": unlabelled}

    return {
        "names": list(names),
        "edges": [[names[at] for at in edge] for edge in poses.skeleton.edges],
        "mirrored_pairs": None if pairs is None else [[names[at] for at in pair] for pair in pairs],
        "per_point": {
            name: {split: counts(poses.keypoints[poses.splits == split, at, 2]) for split in splits}
            for at, name in enumerate(names)
        },
    }


def _faults(by_class: Sequence[_Poses]) -> dict[str, list[dict[str, Any]]]:
    listed: dict[str, list[dict[str, Any]]] = {fault: [] for fault in _FAULTS}
    for poses in by_class:
        places, count = poses.keypoints[..., :2], len(poses.skeleton.names)
        as_boxes = np.tile(places, 2).reshape(-1, 4)
        outside = overshoots(as_boxes, poses.sizes.repeat(count, axis=0)).any(axis=1).reshape(-1, count)
        misses = np.abs(places - places.clip(poses.xyxy[:, None, :2], poses.xyxy[:, None, 2:])).max(axis=2)
        # A box may be drawn around just what shows, so a hidden point says nothing.
        is_far = (misses > _FAR * boxes.sides(poses.xyxy).max(axis=1)[:, None]) & (poses.keypoints[..., 2] == VISIBLE)
        found = {"outside": outside, "far_from_box": is_far & ~outside, "swapped": _swapped(poses)}
        for fault, has_it in found.items():
            listed[fault] += [
                {
                    "path": str(poses.paths[row]),
                    "label": poses.label,
                    "point": poses.skeleton.names[at],
                    "xy": places[row, at].round(2).tolist(),
                }
                for row, at in np.argwhere(has_it & poses.is_labelled)
            ]
    return listed


def _swapped(poses: _Poses) -> np.ndarray:
    """Whether each keypoint [N, K] is the first of a pair that lies the other way round than in nearly all objects.

    A pair and a third point make a triangle, which no turn or shift can reverse. Only the third points count whose
    triangle runs one way in nearly all objects, so nothing is found where objects are seen from both sides.
    """
    places = np.where(poses.is_labelled[..., None], poses.keypoints[..., :2], np.nan)
    found = np.zeros(places.shape[:2], bool)
    for one, other in poses.pairs or ():
        spans = cross(places[:, [other]] - places[:, [one]], places - places[:, [one]])
        areas = np.ma.masked_invalid(spans / np.square(boxes.sides(poses.xyxy)).sum(axis=1, keepdims=True))
        usual = np.ma.median(areas, axis=0)
        shares = areas / np.ma.masked_equal(usual, 0)
        is_steady = ((shares > 0).mean(axis=0) >= _ONE_SIDE).filled(False) & (shares.count(0) >= _FEWEST_TO_SHOW_A_SIDE)
        if is_steady.any():
            telling = shares[:, is_steady]
            found[:, one] = ((telling.max(axis=1) < 0) & (telling.min(axis=1) < -_CLEARLY)).filled(False)
    return found


def _report_lacking(by_class: Sequence[_Poses], findings: Findings) -> None:
    """Name the keypoints and the objects that training learns nothing from."""
    counts = {poses.label: poses.is_labelled[poses.splits == "train"].sum(axis=0) for poses in by_class}
    if by_class and not any(each.any() for each in counts.values()):
        findings.errors.append(
            "No keypoint is labelled in any training image. Label some, or run `foveal train detect` for the boxes."
        )
        return
    never = [
        f"{name} of {poses.label}"
        for poses in by_class
        for name, count in zip(poses.skeleton.names, counts[poses.label], strict=True)
        if not count
    ]
    if never:
        findings.warnings.append(
            f"Keypoints that are never labelled in train cannot be learned ({len(never):,}): {findings.some(never)}."
        )
    if bare := [str(path) for poses in by_class for path in poses.paths[~poses.is_labelled.any(axis=1)]]:
        findings.notes.append(
            f"Objects with no labelled keypoint train only their boxes ({len(bare):,}): "
            f"{findings.some(sorted(set(bare)))}."
        )


def in_words(facts: Mapping[str, Any], classes: Sequence[str], findings: Findings) -> list[str]:
    """Sentences on the skeleton of each class and on mirroring, from the fact `keypoints`."""
    sentences = []
    for label, own in facts.items():
        edges = findings.some(" to ".join(edge) for edge in own["edges"])
        joined = f", with the edges {edges}" if edges else ", with no edges"
        sentences.append(f"The keypoints of {label} are {findings.some(own['names'])}{joined}.")
    if plain := [label for label in classes if label not in facts]:
        sentences.append(f"Classes with no keypoints are learned as boxes: {findings.some(plain)}.")
    if unpaired := [label for label, own in facts.items() if own["mirrored_pairs"] is None]:
        sentences.append(
            f"Training will not mirror the images, as the keypoints of {findings.some(unpaired)} do not all pair up as "
            "left and right. Name pairs like left_eye and right_eye, or give a `flip_idx`."
        )
    elif facts:
        pairs = dict.fromkeys(" with ".join(pair) for own in facts.values() for pair in own["mirrored_pairs"])
        sentences.append(f"Mirroring will swap {findings.some(pairs) or 'no keypoints'}.")
    return sentences
