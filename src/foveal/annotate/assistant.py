"""Proposing polygons, with SAM or with foveal's own model as that learns."""

import dataclasses
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from foveal.annotate import version_index
from foveal.annotate.config import AnnotateConfig
from foveal.annotate.image_folder import ImageFolder
from foveal.annotate.trainer_process import Message, TrainerProcess
from foveal.annotate.versions import Versions, origin_of
from foveal.base.errors import UsageError
from foveal.base.process import usable_cores
from foveal.datasets.store import Store
from foveal.engine.config import TrainConfig
from foveal.engine.hardware import Hardware
from foveal.labels import polygons
from foveal.nn import sam
from foveal.predict.crops import Frame
from foveal.report.reporter import Reporter
from foveal.tasks.outline.network import Network
from foveal.tasks.outline.online import twin_of
from foveal.tasks.outline.outliner import outliner
from foveal.tasks.outline.sam import ring_in

_IMAGES_AHEAD = 3
_PLOTTED_OBJECTS = 500
_CACHED_EMBEDDINGS = 8


class Assistant:
    def __init__(self, photos: ImageFolder, store: Store, config: AnnotateConfig, reporter: Reporter) -> None:
        self.photos = photos
        self.store = store
        self.reporter = reporter
        self.versions = Versions(store.path.parent / version_index.FOLDER)
        threads = max(1, usable_cores() // 2)  # the other half learns
        self._hardware = Hardware.set_up(TrainConfig(out="unused", device=config.device, threads=threads))
        # Every model is loaded and called on this one thread, since `mps` crashes when two threads use it.
        self._models = ThreadPoolExecutor(1, "models", torch.set_num_threads, (threads,))
        if config.run:
            self._start_from(Path(config.run))
        reporter.tell(photos.fit_contrast(config.band_options, self.versions.contrast if self.versions.exist else None))
        self._index = version_index.VersionIndex(current=None, origin=None, kept=[])
        self._network: Network | None = None
        self._models.submit(self._follow_versions).result()
        wants_sam = config.sam and not self._index.in_use.ready
        self._sam: Sam | None = None
        if wants_sam and sam.is_installed():
            self._sam = Sam(photos.pixels, self._hardware, self._models, reporter.warn)
        elif wants_sam:
            reporter.note(f"Draw the first objects by hand, or let SAM propose them: {sam.INSTALL_LINE}")

        device = str(self._hardware.device)
        self.trainer = TrainerProcess(
            store.path,
            self.versions.folder.path,
            device,
            threads,
            dataclasses.asdict(photos.contrast),
            self._on_message,
        )

    def _start_from(self, run: Path) -> None:
        """Begin anew from `run`, unless the model that has learned from these labels began as that run."""
        own = self.versions.folder.path
        if self.versions.exist and (run.resolve() == own.resolve() or self.versions.index().origin == origin_of(run)):
            return
        fresh = Versions(own.with_name(".model.partial"))
        fresh.begin_from(run)
        if own.exists():
            with self.versions.locked():  # wait for its trainer, if one is still saving
                pass
            aside = next(path for n in itertools.count(1) if not (path := own.with_name(f"model-{n}")).exists())
            own.rename(aside)
            self.reporter.note(f"Starting from {run}. The model so far is kept in {aside}.")
        fresh.folder.path.rename(own)

    def _on_message(self, message: Message) -> None:
        if complaint := message.get("warning") or message.get("error"):
            self.reporter.warn(complaint)
        try:
            self._models.submit(self._follow_versions).result()
        except UsageError as error:  # the trainer dropped that version meanwhile, and will tell of a newer one
            self.reporter.warn(str(error))

    def _follow_versions(self) -> None:
        if not self.versions.exist:
            return
        index = self.versions.index()
        if not self._network:
            self._network = self.versions.network(self._hardware.device)
        elif index.current != self._index.current:
            newer = twin_of(self._network)  # a prediction under way keeps the weights that it began with
            newer.load_state_dict(self.versions.weights(index.in_use.version), strict=False)
            self._network = newer
        self._index = index

    @property
    def proposer(self) -> str:
        if self._index.in_use.ready:
            return "model"
        return "sam" if self._sam and not self._sam.has_failed else "hand"

    def look_at(self, name: str) -> None:
        """Get ready for boxes on this image, and on those after it."""
        if self._sam and self.proposer == "sam":
            at = self.photos.names.index(name)
            self._sam.look_ahead(self.photos.names[at : at + _IMAGES_AHEAD])

    def outline(self, name: str, box_xywh: object, fixed: np.ndarray, detail: float) -> tuple[np.ndarray, str]:
        """Propose a polygon for a box, and say who proposed it. If nobody can, it is the box itself."""
        image = self.photos.pixels(name)
        frame = Frame.given(box_xywh, image.size)
        if self.proposer == "model" and self._network:
            predictor = outliner(self._network).with_options(detail=detail)
            return self._models.submit(predictor, image, [frame], fixed).result().objects[0].polygons[0], "model"
        if self._sam and (points := self._sam.outline(name, image.size, frame, fixed, detail)) is not None:
            return points, "sam"
        return polygons.rectangle(*frame.box), "hand"

    def status(self) -> Message:
        index = self._index
        accepted = self.store.accepted_objects(_PLOTTED_OBJECTS)
        return self.trainer.status | {
            "proposer": self.proposer,
            "paused": self.store.get("paused", False),
            "version": index.current,
            "versions": [dataclasses.asdict(each) for each in index.kept],
            "objects": index.in_use.objects,
            "history": [{"iou": each.first_iou, "edits": each.edits} for each in accepted if each.source != "import"],
        }

    def pause(self, is_paused: bool) -> None:
        self.store.set("paused", is_paused)
        self.trainer.wake()

    def go_back(self, version: int | None) -> None:
        """Return to an earlier version. Learning pauses too, or it would soon learn again what was taken back."""
        if version is None or version not in [each.version for each in self._index.kept]:
            raise UsageError(f"There is no version {version!r} to go back to.")
        self.store.set("paused", True)
        self.trainer.wake(version=version)

    def close(self) -> None:
        self.trainer.close()
        self._models.shutdown(wait=False)


class Sam:
    """SAM 2, which proposes polygons until foveal's own model does as well.

    A thread of its own fetches the weights and reads images. All that touches the device runs on `models`, which
    is given one image at a time, so a box waits for at most one image that is only being read ahead.
    """

    def __init__(
        self, read: Callable[[str], Image.Image], hardware: Hardware, models: Executor, warn: Callable[[str], None]
    ) -> None:
        self.has_failed = False
        self._read = read
        self._hardware = hardware
        self._models = models
        self._warn = warn
        self._model: Any = None
        self._embeddings: OrderedDict[str, Future[Any]] = OrderedDict()
        """The embedding of each image, with the most urgent last."""
        self._changed = threading.Condition()
        threading.Thread(target=self._work, name="sam", daemon=True).start()

    def look_ahead(self, names: list[str]) -> Future[Any]:
        """Embed these images before any others, in order. Returns the first one's embedding."""
        with self._changed:
            for name in reversed(names):
                future = self._embeddings.setdefault(name, Future())
                self._embeddings.move_to_end(name)
            while len(self._embeddings) > _CACHED_EMBEDDINGS:
                self._embeddings.popitem(last=False)[1].cancel()
            self._changed.notify()
            return future

    def _work(self) -> None:
        try:
            self._model = self._models.submit(sam.SamNetwork.pretrained().to, self._hardware.device).result()
        except (OSError, ImportError, RuntimeError, ValueError) as error:
            self.has_failed = True
            self._warn(f"SAM cannot be loaded, so draw the first objects by hand. {str(error).splitlines()[0]}")
        while True:
            with self._changed:
                waiting = self._changed.wait_for(lambda: [k for k, v in self._embeddings.items() if not v.done()])
                future = self._embeddings[name := waiting[-1]]
                future.set_running_or_notify_cancel()
            try:
                embedding = None if self.has_failed else self._models.submit(self._embed, self._read(name)).result()
                future.set_result(embedding)
            except Exception as error:  # it reaches whoever waits for this image
                future.set_exception(error)

    def _embed(self, image: Image.Image) -> Any:
        with self._hardware.autocast():
            return self._model.embed(image)

    def _logits(self, embedding: Any, box: np.ndarray) -> np.ndarray:
        with self._hardware.autocast():
            return self._model.logits(embedding, box)

    def outline(
        self, name: str, size: tuple[int, int], frame: Frame, fixed: np.ndarray, detail: float
    ) -> np.ndarray | None:
        """Wait for the embedding, and return the polygon in the image's pixels, or None if SAM could not be loaded."""
        if (embedding := self.look_ahead([name]).result()) is None:
            return None
        logits = self._models.submit(self._logits, embedding, frame.box / size).result()
        return ring_in(logits, frame, size, fixed, detail).in_image(frame, size, fixed)
