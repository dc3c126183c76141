"""The folder that `align` writes into. It replaces only its own unchanged outputs, and keeps the pairs it tried."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from foveal.base.checksums import digest_of_file
from foveal.base.errors import UsageError, some
from foveal.base.files import as_json, locked, remove_partials, replacing, require_version, write_text
from foveal.base.folders import children
from foveal.clouds.las import LAS_SUFFIXES
from foveal.tasks.register.scenes import SCAN_LIST
from foveal.tasks.register.survey import Attempt

POSES, REPORT, MERGED, MODEL = "poses.json", "report.html", "merged", "model"
MERGED_NAMES = [MERGED + suffix for suffix in (".ply", *LAS_SUFFIXES)]
JOURNAL = ".foveal-align.jsonl"
"""A JSON object a line: the format, and then each command's scans, each pair's result and each output's digest."""
_FORMAT = 1


class SurveyFolder:
    def __init__(self, path: Path, learns: bool) -> None:
        """Refuse a folder in which something would be lost. A command that `learns` writes a run there too."""
        self.path = path
        self._journal = path / JOURNAL
        self.entries = self._read() if self._journal.exists() else []
        is_taken = children(path / MODEL) if (path / MODEL).is_dir() else os.path.lexists(path / MODEL)
        if learns and is_taken and not (path / MODEL / SCAN_LIST).is_file():
            raise self._refusal([MODEL])
        self._require_own([POSES, REPORT, *MERGED_NAMES])

    def _read(self) -> list[dict[str, Any]]:
        *lines, torn = self._journal.read_bytes().split(b"\n")
        try:
            entries = [dict(json.loads(line)) for line in lines]
        except (ValueError, TypeError, RecursionError) as error:
            raise UsageError(f"{self._journal} is damaged. Delete {self.path}, or pass another --out.") from error
        require_version(self._journal, entries[0].get("format") if entries else None, _FORMAT)
        if torn:  # a kill cut it short
            os.truncate(self._journal, self._journal.stat().st_size - len(torn))
        return entries

    def record(self, **entry: Any) -> None:
        if not self.entries:
            write_text(self._journal, as_json({"format": _FORMAT}) + "\n")
        with self._journal.open("a", encoding="ascii") as file:
            file.write(as_json(entry, ascii_only=True) + "\n")
        self.entries.append(entry)

    def take_for(self, digests: Sequence[str]) -> None:
        """Begin on the scans with these digests. Scans may come and go, but another survey would replace this one."""
        earlier = {digest for entry in self.entries for digest in entry.get("scans", ())}
        if earlier and earlier.isdisjoint(digests):
            raise UsageError(f"--out {self.path} holds a survey of other scans. Delete it, or pass another --out.")
        self.record(scans=digests)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[BinaryIO]:
        with replacing(self.path / name) as file:
            yield file
            self._require_own([name])  # people go on working while a long command runs
            self.record(output=name, sha256=digest_of_file(file))

    def remove(self, names: Sequence[str]) -> None:
        self._require_own(names)
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    def _require_own(self, names: Sequence[str]) -> None:
        if others := [name for name in names if os.path.lexists(self.path / name) and not self._is_as_written(name)]:
            raise self._refusal(others)

    def _is_as_written(self, name: str) -> bool:
        digests = {entry["sha256"] for entry in self.entries if entry.get("output") == name}
        if not (digests and (self.path / name).is_file()):
            return False
        with (self.path / name).open("rb") as file:
            return digest_of_file(file) in digests

    def _refusal(self, names: Sequence[str]) -> UsageError:
        return UsageError(
            f"--out {self.path} holds {some(names)}, which foveal align did not write, or which has changed since. "
            "Move that away, or pass another --out."
        )


@contextlib.contextmanager
def survey_folder(path: Path, learns: bool) -> Iterator[SurveyFolder]:
    """Hold the folder for one command."""
    with locked(path / ".foveal-align.lock"):
        folder = SurveyFolder(path, learns)
        remove_partials(path)
        yield folder


class StoredAttempts(MutableMapping[tuple[int, int], Attempt]):
    """The results of one model for pairs of scans. They are stored by the scans' digests, which outlast any order."""

    def __init__(self, folder: SurveyFolder, model: str, digests: Sequence[str], on_new: Callable[[], None]) -> None:
        self._folder = folder
        self._model = model
        self._digests = digests
        self._on_new = on_new
        at = {digest: at for at, digest in enumerate(digests)}
        self._attempts = {
            (at[each["source"]], at[each["target"]]): Attempt(np.array(each["transform"], float), each["confidence"])
            for each in folder.entries
            if each.get("model") == model and each["source"] in at and each["target"] in at
        }

    def __setitem__(self, pair: tuple[int, int], attempt: Attempt) -> None:
        source, target = (self._digests[at] for at in pair)
        result = {"transform": attempt.transform.tolist(), "confidence": float(attempt.confidence)}
        self._folder.record(model=self._model, source=source, target=target, **result)
        self._attempts[pair] = attempt
        self._on_new()

    def __getitem__(self, pair: tuple[int, int]) -> Attempt:
        return self._attempts[pair]

    def __delitem__(self, pair: tuple[int, int]) -> None:
        del self._attempts[pair]

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return iter(self._attempts)

    def __len__(self) -> int:
        return len(self._attempts)
