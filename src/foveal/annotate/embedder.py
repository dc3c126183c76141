"""The embeddings of the images being labelled, as a background process delivers more and more of them."""

import dataclasses
from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np

from foveal.annotate.background import BackgroundProcess, Message
from foveal.annotate.image_folder import ImageFolder
from foveal.base.files import remove_partials, write_json
from foveal.datasets.splits import stable_rank
from foveal.workflows.config import MOST_IMAGES
from foveal.workflows.selection import Embeddings

CACHE = "embeddings.sqlite"
_FIRST_STAGE = 256
"""So many images take about ten seconds on a laptop, and are enough to choose a first screen from."""
_GROWTH = 3


def shuffled(names: Collection[str]) -> list[str]:
    """A fixed random order, which has nothing to do with the order that a validation split is drawn in."""
    return sorted(names, key=lambda name: stable_rank(f"queue {name}"))


class Embedder:
    """It embeds the `labelled` images first, and then ever larger random samples of the others."""

    def __init__(
        self,
        photos: ImageFolder,
        labelled: Collection[str],
        folder: Path,
        settings: Message,
        warn: Callable[[str], None],
    ) -> None:
        self.names = sorted(shuffled(photos.names), key=lambda name: name not in labelled)
        """The image of each row of `embeddings`."""
        self.embeddings: Embeddings | None = None
        self.progress = 0.0
        self.failure: str | None = None
        self._warn = warn
        self._total = min(len(self.names), MOST_IMAGES)
        self._delivery = folder / ".embeddings.npz"
        remove_partials(folder)
        # In a pipe, a long list would hold up the first request until the process had imported PyTorch.
        self._listing = folder / ".embedded-paths.json"
        write_json(self._listing, [str(photos.root / name) for name in self.names], indent=None)

        stages = [len(labelled) + _FIRST_STAGE]
        while stages[-1] < self._total:
            stages.append(_GROWTH * stages[-1])
        files = {"listing": str(self._listing), "cache": str(folder / CACHE), "out": str(self._delivery)}
        reading = {"settings": settings, "contrast": dataclasses.asdict(photos.contrast)}
        arguments = {**files, **reading, "stages": [*stages[:-1], self._total]}
        self._process = BackgroundProcess("foveal.annotate.loop_jobs:embed", arguments, self._take, terminate=True)

    def _take(self, message: Message) -> None:
        if "written" in message:
            with np.load(self._delivery) as arrays:
                self.embeddings = Embeddings(**arrays)
            if message["written"] == self._total:
                self.progress = 1.0
                self._delivery.unlink()
        elif "seen" in message:
            self.progress = message["seen"] / (self._total + 1)
        else:
            outcome = "Not all images can be compared" if self.embeddings else "The order is random"
            self.failure = f"{outcome}, since embedding them failed. {message['error']}"
            self._warn(self.failure)

    def pause(self, is_paused: bool) -> None:
        self._process.order(paused=is_paused)

    def close(self) -> None:
        self._process.kill()  # all that it has computed is in the cache
        self._delivery.unlink(missing_ok=True)
        self._listing.unlink(missing_ok=True)
