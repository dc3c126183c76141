"""The sealed files of a run: its checkpoints, and the thumbnails by which it knows near copies of its images."""

import hashlib
import io
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from foveal.base.errors import RunFailed
from foveal.base.files import replacing, require_version
from foveal.datasets.splits import History, ImageDescriptor
from foveal.engine.folder import RunFolder

FORMAT = 1
CHECKPOINT_FORMAT = 2
"""A checkpoint may hold a step that is still to be validated, which a reader of version 1 would pass over."""
_KEPT = 2  # so that one is left if the newest is damaged
_SEAL_BYTES = hashlib.sha256().digest_size


class Damaged(Exception):
    """A file's content does not match its checksum."""


def write_sealed(path: Path, state: dict[str, Any], version: int = FORMAT) -> None:
    """Store `state` as a `torch.save` archive followed by its SHA-256."""
    archive = io.BytesIO()
    torch.save({"format": version, **state}, archive)
    with replacing(path) as file:
        file.write(archive.getbuffer())
        file.write(hashlib.sha256(archive.getbuffer()).digest())


def read_sealed(path: Path, version: int = FORMAT) -> dict[str, Any]:
    content = memoryview(path.read_bytes())
    archive, seal = content[:-_SEAL_BYTES], content[-_SEAL_BYTES:]
    if hashlib.sha256(archive).digest() != seal:
        raise Damaged(f"{path} is damaged: it does not match its checksum.")
    state = torch.load(io.BytesIO(archive), map_location="cpu", weights_only=True)
    require_version(path, state.get("format"), version)
    return state


def require_storable(state: Any, owner: str) -> None:
    """Fail now, and not at a resume, if `state` holds something that only running code could rebuild."""
    if isinstance(state, dict):
        state = [*state.keys(), *state.values()]
    if isinstance(state, list | tuple):
        for value in state:
            require_storable(value, owner)
    elif not (isinstance(state, torch.Tensor) or type(state) in (bool, int, float, str, bytes, type(None))):
        raise TypeError(f"{owner} holds a {type(state).__name__}. Use tensors, numbers, text, lists and dicts.")


class Checkpoints:
    """The newest complete states of a run. Files are numbered, since one step may be saved more than once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._damaged: list[Path] = []

    def _numbered(self) -> dict[int, Path]:
        numbers = {path: path.name.partition("-")[0] for path in self.folder.glob("*.ckpt")}
        return dict(sorted((int(number), path) for path, number in numbers.items() if number.isdecimal()))

    def save(self, state: dict[str, Any], step: int) -> None:
        older = self._numbered()
        write_sealed(self.folder / f"{max(older, default=0) + 1:06d}-step-{step}.ckpt", state, CHECKPOINT_FORMAT)
        whole = [path for path in older.values() if path not in self._damaged]
        for path in self._damaged + whole[: 1 - _KEPT]:
            path.unlink(missing_ok=True)
        self._damaged = []

    def load_newest(self, warn: Callable[[str], None]) -> dict[str, Any] | None:
        """The newest state that is whole, or None if none was ever written."""
        for path in reversed(self._numbered().values()):
            try:
                return read_sealed(path, CHECKPOINT_FORMAT)
            except Damaged as damage:
                warn(f"{damage} Trying the checkpoint before it.")
                self._damaged.append(path)
        if self._damaged:
            raise RunFailed(
                f"Every checkpoint in {self.folder} is damaged. To train on from the best weights, "
                f"pass --init {self.folder.parent} and a new --out."
            )
        return None


_THUMBNAILS = "trained.thumbnails"


def read_history(folder: RunFolder, warn: Callable[[str], None], is_resumed: bool = False) -> History:
    return History.of(folder.recorded_data(), _read_thumbnails(folder, warn), is_resumed)


def write_thumbnails(folder: RunFolder, images: Iterable[ImageDescriptor]) -> None:
    if distinct := {each.digest: each for each in images}:
        names, digests, thumbnails = map(list, zip(*distinct.values(), strict=True))
        pixels = torch.frombuffer(bytearray().join(thumbnails), dtype=torch.uint8).view(len(names), -1)
        write_sealed(folder.path / _THUMBNAILS, {"names": names, "digests": digests, "pixels": pixels})


def _read_thumbnails(folder: RunFolder, warn: Callable[[str], None]) -> list[ImageDescriptor]:
    if not (path := folder.path / _THUMBNAILS).exists():
        return []
    try:
        stored = read_sealed(path)
    except Damaged as damage:
        warn(f"{damage} Only identical copies of what the run trained on are recognised.")
        return []
    return list(
        map(ImageDescriptor, stored["names"], stored["digests"], (row.tobytes() for row in stored["pixels"].numpy()))
    )
