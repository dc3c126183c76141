"""What became of each cloud that `align` was given, as its files and its messages put it."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from foveal.tasks.register.survey import Survey
from foveal.workflows.align_inputs import Given, Member


@dataclass(frozen=True)
class Outcome:
    given: Given
    survey: Survey

    @functools.cached_property
    def transforms(self) -> dict[Member, np.ndarray]:
        """The transform of each placed member into the frame, in the order given."""
        pairs = zip(self.given.members, self.survey.placements, strict=True)
        return {member: each.transform for member, each in pairs if each.transform is not None}

    @property
    def frame(self) -> Member | None:
        return next(iter(self.transforms), None)

    @functools.cached_property
    def poses(self) -> list[dict[str, Any]]:
        """The entries of `poses.json`."""
        entries = []
        for number, (path, at) in enumerate(zip(self.given.paths, self.given.outcomes, strict=True), 1):
            entry = {"path": str(path), "transform": None, "confidence": 0.0, "warning": str(at).rstrip(".")}
            if isinstance(at, int):
                member, placement = self.given.members[at], self.survey.placements[at]
                entry |= {"confidence": float(placement.confidence), "warning": placement.warning}
                if placement.transform is not None:
                    entry["transform"] = placement.transform.tolist()
                    if member.number != number:
                        entry["warning"] = f"it has the same points as {member.path}, so they are merged only once"
            entries.append(entry)
        return entries

    @property
    def placed(self) -> int:
        return sum(each["transform"] is not None for each in self.poses)

    @property
    def edges(self) -> list[dict[str, Any]]:
        """The graph's edges, whose `source` and `target` are indices into `poses`."""
        return [
            {
                "source": self.given.members[each.source].number - 1,
                "target": self.given.members[each.target].number - 1,
                "confidence": float(each.confidence),
                "overlap": float(each.overlap),
                "error": float(each.error) if np.isfinite(each.error) else None,
                "used": bool(each.is_used),
            }
            for each in self.survey.edges
        ]

    def warnings(self) -> list[str]:
        found = [
            f"{each['path']}{' is left out' * (each['transform'] is None)}: {each['warning']}."
            for each in self.poses
            if each["warning"]
        ]
        if self.survey.is_cut_short:
            found.append("The time ran out, so more scans may fit. The same command goes on from the pairs it tried.")
        if not (frame := self.frame):
            return [*found, "No two scans were joined, so there is no merged cloud."]
        if frame.number != 1:
            found.append(f"The first cloud is left out, so all poses lead into the frame of {frame.path}.")
        located = next((each for each in self.transforms if each.summary.coordinate_system), None)
        if located and located is not frame:
            found.append(
                f"The merged cloud has no coordinate system, since {frame.path} states none. "
                f"To have that of {located.path}, name that cloud first."
            )
        return found
