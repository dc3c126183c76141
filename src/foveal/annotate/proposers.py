"""Turning a box into a polygon: with foveal's own model once that is ready, and with SAM until then."""

import queue
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image

from foveal.annotate.config import AnnotateConfig
from foveal.annotate.version_index import NO_VERSIONS
from foveal.annotate.versions import Versions
from foveal.base.process import usable_cores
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

_CACHED_EMBEDDINGS = 8
SamState = Literal["loading", "ready", "failed"]


class Proposers:
    def __init__(
        self, model: Path, read: Callable[[str], Image.Image], config: AnnotateConfig, reporter: Reporter
    ) -> None:
        self.threads = max(1, usable_cores() // 2)  # the other half learns
        self.hardware = Hardware.set_up(TrainConfig(out="unused", device=config.device, threads=self.threads))
        self.index = NO_VERSIONS
        self._versions = Versions(model)
        self._read = read
        self._warn = reporter.warn
        # Every model is loaded and called on this one thread, since `mps` crashes when two threads use it.
        self._models = ThreadPoolExecutor(1, "models", torch.set_num_threads, (self.threads,))
        self._network: Network | None = None
        self._sam: Sam | None = None
        self._has_sam = config.sam and sam.is_installed()
        self.follow_versions()
        if config.sam and self.name == "hand" and not self._has_sam:
            reporter.note(f"Draw the first objects by hand, or let SAM propose them: {sam.INSTALL_LINE}")

    def follow_versions(self) -> None:
        """Take up the version in use if it is ready. SAM is held in memory only while it is not."""
        index = self._versions.index() if self._versions.exist else NO_VERSIONS
        if index.in_use.ready and index.in_use != self.index.in_use:
            self._network = self._models.submit(self._load, index.in_use.version).result()
        if self._has_sam and not (index.in_use.ready or self._sam):
            self._sam = Sam(self._read, self.hardware, self._models, self._warn)
        self.index = index
        if index.in_use.ready:
            self.close()

    def _load(self, version: int) -> Network:
        """A new network, so that a prediction under way keeps the weights that it began with."""
        network = twin_of(self._network) if self._network else self._versions.network(self.hardware.device)
        network.load_state_dict(self._versions.weights(version), strict=False)
        return network

    @property
    def sam_state(self) -> SamState | None:
        return own.state if (own := self._sam) else None

    @property
    def name(self) -> str:
        """Who proposes: "model", "sam", or "hand" if nobody does."""
        has_sam = self.sam_state in ("loading", "ready")  # read first, since it goes only once the model is ready
        return "model" if self.index.in_use.ready else "sam" if has_sam else "hand"

    def look_ahead(self, names: list[str]) -> None:
        if own := self._sam:
            own.look_ahead(names)

    def outline(self, name: str, box_xywh: object, fixed: np.ndarray, detail: float) -> tuple[np.ndarray, str]:
        image = self._read(name)
        frame = Frame.given(box_xywh, image.size)
        own = self._sam  # a handover during this request leaves it with that SAM
        if self.index.in_use.ready and self._network:
            predictor = outliner(self._network).with_options(detail=detail)
            return self._models.submit(predictor, image, [frame], fixed).result().objects[0].polygons[0], "model"
        if own and (logits := own.logits(name, frame.box / image.size)) is not None:
            return ring_in(logits, frame, image.size, fixed, detail).in_image(frame, image.size, fixed), "sam"
        return polygons.rectangle(*frame.box), "hand"

    def close(self) -> None:
        """Let go of SAM."""
        if self._sam:
            self._sam.close()
        self._sam = None


class Sam:
    """SAM 2, which reads the images that are to come before a box is drawn on them.

    A thread of its own fetches the weights. All that touches the device runs on `models`, which is given one image at
    a time, so a box waits for at most one image that is only being read ahead.
    """

    def __init__(
        self, read: Callable[[str], Image.Image], hardware: Hardware, models: Executor, warn: Callable[[str], None]
    ) -> None:
        self.state: SamState = "loading"
        self._read = read
        self._hardware = hardware
        self._models = models
        self._warn = warn
        self._embeddings: OrderedDict[str, Any] = OrderedDict()
        self._is_settled = threading.Event()
        """It is set once SAM is loaded, or has failed to."""
        self._ahead: queue.SimpleQueue[list[str] | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="sam", daemon=True).start()

    def look_ahead(self, names: list[str]) -> None:
        """Embed these images in order, in place of those that were named before."""
        self._ahead.put(names)

    def close(self) -> None:
        self._ahead.put(None)

    def _work(self) -> None:
        try:
            self._network = self._models.submit(sam.SamNetwork.pretrained().to, self._hardware.device).result()
            self.state = "ready"
        except Exception as error:  # transformers passes on the errors of the hub's client and of its file formats
            self.state = "failed"
            cause = str(error).partition("\n")[0] or repr(error)
            self._warn(f"SAM cannot be loaded, so draw the first objects by hand. {cause}")
        self._is_settled.set()
        while (names := self._ahead.get()) is not None:
            for name in names:
                if self.state == "ready" and self._ahead.empty():
                    wait([self._models.submit(self._embedding, name)])  # a failure recurs for a box on that image

    def _embedding(self, name: str) -> Any:
        if name not in self._embeddings:
            with self._hardware.autocast():
                self._embeddings[name] = self._network.embed(self._read(name))
        self._embeddings.move_to_end(name)
        if len(self._embeddings) > _CACHED_EMBEDDINGS:
            self._embeddings.popitem(last=False)
        return self._embeddings[name]

    def _logits(self, name: str, box: np.ndarray) -> np.ndarray:
        embedding = self._embedding(name)
        with self._hardware.autocast():
            return self._network.logits(embedding, box)

    def logits(self, name: str, box: np.ndarray) -> np.ndarray | None:
        """As `SamNetwork.logits`, or None if SAM could not be loaded."""
        self._is_settled.wait()
        return self._models.submit(self._logits, name, box).result() if self.state == "ready" else None
