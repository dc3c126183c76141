"""Who proposes a polygon, SAM or foveal's own model, and the server's end of the line to the tutor."""

import itertools
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from foveal.annotate import sam, trained
from foveal.annotate.album import Album
from foveal.annotate.config import AnnotateConfig
from foveal.annotate.pipes import write_line
from foveal.annotate.versions import Versions, current_of, is_ready, origin_of
from foveal.base.errors import UsageError
from foveal.datasets.store import Store
from foveal.engine.config import TrainConfig
from foveal.engine.hardware import Hardware, usable_cores
from foveal.labels import polygons
from foveal.report.reporter import Reporter
from foveal.tasks.outline.crops import Frame
from foveal.tasks.outline.network import Network
from foveal.tasks.outline.online import twin_of
from foveal.tasks.outline.outliner import Outliner

_AHEAD = 3
_HISTORY = 500


class Assistant:
    def __init__(self, album: Album, store: Store, config: AnnotateConfig, reporter: Reporter) -> None:
        self.album, self.store, self.reporter = album, store, reporter
        self.versions = Versions(store.path.parent / trained.FOLDER)
        self._threads = max(1, usable_cores() // 2)  # the other half learns
        self._hardware = Hardware.set_up(TrainConfig(out="unused", device=config.device, threads=self._threads))
        # Every model is loaded and called on this one thread, since `mps` crashes when two threads use it.
        self._models = ThreadPoolExecutor(1, "models", torch.set_num_threads, (self._threads,))
        if config.run:
            self._start_from(Path(config.run))
        self._index: dict[str, Any] = {"current": None, "kept": []}
        self._network: Network | None = None
        self._models.submit(self._follow_versions).result()
        self._status: dict[str, Any] = {"busy": False}
        wants_sam = config.sam and not is_ready(self._index)
        self._sam: sam.Sam | None = None
        if wants_sam and sam.is_installed():
            self._sam = sam.Sam(album.pixels, self._hardware, self._models, reporter.warn)
        elif wants_sam:
            reporter.note('Draw the first objects by hand, or let SAM propose them: pip install ".[sam]"')

        arguments = [store.path, self.versions.folder.path, self._hardware.device, self._threads]
        command = [sys.executable, "-P", "-m", "foveal.annotate.tutor_main", *map(str, arguments)]
        self._tutor = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        if hasattr(os, "setpriority"):
            os.setpriority(os.PRIO_PROCESS, self._tutor.pid, 19)
        self._is_closing = False
        self._listener = threading.Thread(target=self._listen, name="tutor", daemon=True)
        self._listener.start()

    def _start_from(self, run: Path) -> None:
        """The model that learned from these labels goes on, unless `run` is not the one that it began as."""
        own = self.versions.folder.path
        if self.versions.exist and (
            run.resolve() == own.resolve() or self.versions.index()["origin"] == origin_of(run)
        ):
            return
        fresh = Versions(own.with_name(".model.partial"))
        fresh.begin_from(run)
        if own.exists():
            with self.versions.locked():  # wait for its tutor, if one is still saving
                pass
            aside = next(path for n in itertools.count(1) if not (path := own.with_name(f"model-{n}")).exists())
            own.rename(aside)
            self.reporter.note(f"Starting from {run}. The model so far is kept in {aside}.")
        fresh.folder.path.rename(own)

    def _listen(self) -> None:
        assert self._tutor.stdout
        for message in map(json.loads, self._tutor.stdout):
            if complaint := message.get("warning") or message.get("error"):
                self.reporter.warn(complaint)
            self._status |= message
            try:
                self._models.submit(self._follow_versions).result()
            except UsageError as error:  # the tutor dropped that version meanwhile, and will tell of a newer one
                self.reporter.warn(str(error))
        if not self._is_closing:
            self._status = {"busy": False, "error": self._status.get("error", "The terminal says why.")}

    def _follow_versions(self) -> None:
        if not self.versions.exist:
            return
        index = self.versions.index()
        if not self._network:
            self._network = self.versions.network(self._hardware.device)
        elif index["current"] != self._index["current"]:
            newer = twin_of(self._network)  # a prediction under way keeps the weights that it began with
            newer.load_state_dict(self.versions.weights(index["current"]), strict=False)
            self._network = newer
        self._index = index

    @property
    def proposer(self) -> str:
        return "model" if is_ready(self._index) else "sam" if self._sam and not self._sam.has_failed else "hand"

    def look_at(self, name: str) -> None:
        """Get ready for boxes on this image, and on those after it."""
        if self._sam and self.proposer == "sam":
            at = self.album.names.index(name)
            self._sam.look_ahead(self.album.names[at : at + _AHEAD])

    def outline(self, name: str, box_xywh: object, fixed: np.ndarray, detail: float) -> dict[str, Any]:
        image, source = self.album.pixels(name), self.proposer
        frame = Frame.given(box_xywh, image.size)
        points = None
        if source == "model" and self._network:
            network = self._network
            outlining = self._models.submit(lambda: next(Outliner(network, detail).in_image(image, [frame], fixed)))
            points, _ = outlining.result()
        elif source == "sam" and self._sam:
            points = self._sam.outline(name, image.size, frame, fixed, detail)
        if points is None:
            points, source = polygons.rectangle(*frame.box), "hand"
        return {"polygon": points.tolist(), "source": source}

    def status(self) -> dict[str, Any]:
        index, lessons = self._index, self.store.lessons(_HISTORY)
        return self._status | {
            "proposer": self.proposer,
            "paused": self.store.get("paused", False),
            "version": index["current"],
            "versions": index["kept"],
            "objects": current_of(index)["objects"],
            "history": [{"iou": each.first_iou, "edits": each.edits} for each in lessons if each.source != "import"],
        }

    def pause(self, is_paused: bool) -> None:
        self.store.set("paused", is_paused)
        self.nudge()

    def go_back(self, version: object) -> None:
        """Learning pauses too, or it would soon learn again what was taken back."""
        if type(version) is not int or version not in [each["version"] for each in self._index["kept"]]:
            raise UsageError(f"There is no version {version!r} to go back to.")
        self.store.set("paused", True)
        self.nudge({"version": version})

    def nudge(self, order: dict[str, Any] | None = None) -> None:
        """Have the tutor look at the store."""
        assert self._tutor.stdin
        write_line(self._tutor.stdin, order or {})  # `status` reports a tutor that has stopped, and labelling goes on

    def close(self) -> None:
        """Returns once the tutor has saved."""
        assert self._tutor.stdin
        self._is_closing = True
        self._tutor.stdin.close()
        if "trial" not in self._status:  # it is still starting, and has nothing to save
            self._tutor.kill()
        self._listener.join()
        self._tutor.wait()
        self._models.shutdown(wait=False)
