"""The thumbnails that a run keeps of the images it trains on, by which it knows their near copies later."""

from collections.abc import Callable, Iterable

import torch

from foveal.datasets.splits import History, ImageDescriptor
from foveal.engine.checkpoints import Damaged, read_sealed, write_sealed
from foveal.engine.folder import RunFolder

FILE = "trained.thumbnails"


def read_history(folder: RunFolder, warn: Callable[[str], None], is_resumed: bool = False) -> History:
    return History.of(folder.recorded_data(), _read(folder, warn), is_resumed)


def write_thumbnails(folder: RunFolder, images: Iterable[ImageDescriptor]) -> None:
    if distinct := {each.digest: each for each in images}:
        names, digests, thumbnails = map(list, zip(*distinct.values(), strict=True))
        pixels = torch.frombuffer(bytearray().join(thumbnails), dtype=torch.uint8).view(len(names), -1)
        write_sealed(folder.path / FILE, {"names": names, "digests": digests, "pixels": pixels})


def _read(folder: RunFolder, warn: Callable[[str], None]) -> list[ImageDescriptor]:
    if not (path := folder.path / FILE).exists():
        return []
    try:
        stored = read_sealed(path)
    except Damaged as damage:
        warn(f"{damage} Only identical copies of what the run trained on are recognised.")
        return []
    return list(
        map(ImageDescriptor, stored["names"], stored["digests"], (row.tobytes() for row in stored["pixels"].numpy()))
    )
