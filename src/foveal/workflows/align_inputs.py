"""The clouds that `align` is given: finding them, and reading each once."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from foveal.base.errors import UsageError, counted, some
from foveal.base.files import require_outside
from foveal.base.folders import walk
from foveal.clouds.files import UnreadableCloud, read_cloud
from foveal.clouds.merge import Summary
from foveal.report.reporter import Reporter
from foveal.tasks.register.scenes import Scan, ScanReader, clouds_among, unread_files
from foveal.workflows.align_folder import JOURNAL


@dataclass(frozen=True, eq=False)
class Member:
    """A cloud that was read, and that is no copy of an earlier one."""

    number: int
    """Its place among all that were given, from 1."""
    path: Path
    digest: str
    scan: Scan
    summary: Summary


@dataclass
class Given:
    paths: Sequence[Path]
    members: list[Member] = field(default_factory=list)
    outcomes: list[int | str] = field(default_factory=list)
    """For each path, the index of the member that has its points, or else why it cannot be read."""
    reading_seconds: float = 0.0
    """What reading the members took, which writing them will take again."""


def find_clouds(names: Sequence[Path], out: Path, reporter: Reporter) -> list[Path]:
    """The files that are named, and in the place of a folder its clouds."""
    paths = []
    for name in names:
        if not name.exists():
            raise UsageError(f"{name} does not exist. Name point clouds, or folders of them.")
        if name.is_dir():
            require_outside(out, name)
            # A survey that was written below the folder is none of its scans.
            files = (path for path in walk(name) if path.parent == name or not path.with_name(JOURNAL).exists())
            paths += clouds_among(files, name)
            if unread := unread_files(name):
                reporter.warn(unread)
        else:
            paths.append(name)
    if inside := [path for path in paths if out.resolve() in (path.parent.resolve(), path.resolve().parent)]:
        raise UsageError(f"--out {out} holds {some(inside)}, and scans are only ever read. Name another folder.")
    if len(paths) < 2:
        raise UsageError(
            f"Aligning takes at least two clouds, and {f'{paths[0]} is the only one' if paths else 'none is named'}."
        )
    return paths


def read_clouds(paths: Sequence[Path], reader: ScanReader, reporter: Reporter) -> Given:
    given = Given(paths)
    by_digest: dict[str, int] = {}
    with reporter.activity("reading", len(paths)) as advance:
        for number, path in enumerate(paths, 1):
            try:
                member, seconds = _read(number, path, reader)
            except UnreadableCloud as error:
                given.outcomes.append(str(error))
            else:
                if member.digest not in by_digest:
                    by_digest[member.digest] = len(given.members)
                    given.members.append(member)
                    given.reading_seconds += seconds
                given.outcomes.append(by_digest[member.digest])
            advance(1)
    if len(given.members) < 2:
        causes = [each for each in given.outcomes if isinstance(each, str)] or ["They all have the same points."]
        found = "only one" if given.members else "none"
        raise UsageError(f"Aligning takes two clouds that differ and can be read, and there is {found}. {causes[0]}")
    if dropped := {path: facts.dropped for path, facts in reader.facts.items() if facts.dropped}:
        reporter.note(f"Dropped {counted(sum(dropped.values()), 'point')} with NaN or infinity, in {some(dropped)}.")
    return given


def _read(number: int, path: Path, reader: ScanReader) -> tuple[Member, float]:
    """The member, and the seconds that its file took. Its points are let go of before the next file is read."""
    start = time.monotonic()
    cloud = read_cloud(path, reader.fields, with_attributes=True)
    summary = Summary.of(cloud)
    seconds = time.monotonic() - start
    scan = reader.add(path.absolute(), cloud)
    return Member(number, path, reader.facts[path.absolute()].digest, scan, summary), seconds
