"""Following objects from frame to frame with ByteTrack (Zhang et al., 2022), so that each keeps an id."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from foveal.base.errors import import_extra
from foveal.labels.labels import Labels

_LEAST_SHARE = 0.5
"""An object that scores this share of the threshold may continue a track, as one does that is half hidden."""
_LOST_SECONDS = 1.0
"""How long a track waits for its object, as in the paper."""
_NANOSECONDS = 1_000_000_000


class Tracker:
    """Follows the objects of one video, each class on its own. Only one that reaches `min_score` starts a track."""

    def __init__(self, min_score: float) -> None:
        self._library = import_extra("edgefirst.tracker", "video", "Tracking")
        self._min_score = min_score
        self.least_score = _LEAST_SHARE * min_score
        """It wants the objects down to this score."""
        self._by_class: dict[int, Any] = {}
        self._ids: dict[str, int] = {}
        self._new_ids = itertools.count(1)
        self._has_begun = False

    def __call__(self, labels: Labels, seconds: float) -> Labels:
        """Those of the next frame's objects that belong to a track, with its id. Ids count from 1."""
        objects = labels.objects
        scores = np.zeros(0) if objects.score is None else objects.score
        for new in set(objects.class_id.tolist()) - self._by_class.keys():
            lifespan = round(_LOST_SECONDS * _NANOSECONDS)
            self._by_class[new] = self._library.ByteTrack(high_conf=self._min_score, lifespan_ns=lifespan)
        track_id = np.full(len(objects), -1)
        for class_id, tracker in sorted(self._by_class.items()):
            rows = np.flatnonzero(objects.class_id == class_id)
            columns = objects.xyxy[rows].astype(np.float32), scores[rows].astype(np.float32), rows.astype(np.uintp)
            for row, track in zip(rows, tracker.update(*columns, round(seconds * _NANOSECONDS)), strict=True):
                track_id[row] = self._id_of(track.uuid, not self._has_begun) if track else -1
        alive = {each.info.uuid for tracker in self._by_class.values() for each in tracker.get_active_tracks()}
        self._ids = {uuid: own for uuid, own in self._ids.items() if uuid in alive}
        self._has_begun = True
        return Labels(labels.size, objects=dataclasses.replace(objects, track_id=track_id).taken(track_id > 0))

    def _id_of(self, uuid: str, is_first_frame: bool) -> int:
        """A track gets its id when it is seen a second time, so that a false alarm in one frame is not counted."""
        if self._ids.get(uuid, -1) < 0:
            self._ids[uuid] = next(self._new_ids) if uuid in self._ids or is_first_frame else -1
        return self._ids[uuid]
