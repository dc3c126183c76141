"""Help with polygons: who proposes them, and the process in which foveal's own model learns to.

Only a project of instances gets either. For any other task, this imports no PyTorch.
"""

import dataclasses
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from foveal.annotate import version_index
from foveal.annotate.background import BackgroundProcess, Message
from foveal.annotate.config import AnnotateConfig
from foveal.annotate.given_run import GivenRun
from foveal.annotate.image_folder import ImageFolder
from foveal.base.contrast import Contrast
from foveal.base.errors import UsageError
from foveal.datasets.store import Store
from foveal.engine.folder import RunFolder
from foveal.predict.outline import OutlinePredictor
from foveal.report.reporter import Reporter

if TYPE_CHECKING:
    from foveal.annotate.proposers import Proposers

_IMAGES_AHEAD = 3
_PLOTTED_OBJECTS = 500


class Assistant:
    def __init__(self, photos: ImageFolder, store: Store, config: AnnotateConfig, reporter: Reporter) -> None:
        self.photos = photos
        self.store = store
        self.config = config
        self.reporter = reporter
        self.model = RunFolder(store.path.parent / version_index.FOLDER)
        self._proposers: Proposers | None = None
        self._trainer: BackgroundProcess | None = None
        self._reported: Message = {}
        """What the trainer has said of itself. It is never ahead of the version in use."""
        self._going_back: int | None = None
        """The version that the trainer was told to go back to, until it has answered."""
        self._steering = threading.RLock()
        self._awaits_task = store.is_new
        """Nothing is started for a new project until its task is chosen, or it is used for polygons."""
        if config.run and GivenRun(config.run).outlines:
            from foveal.annotate.versions import Versions

            Versions(self.model.path).start_from(Path(config.run), reporter.note)
        if config.device != "auto":
            from foveal.engine.hardware import choose_device

            choose_device(config.device)  # to refuse a wrong one now, whatever the task
        reporter.tell(photos.fit_contrast(config.band_options, self._contrast_of_model()))
        if not self._awaits_task:
            self.follow_task()

    def _contrast_of_model(self) -> Contrast | None:
        if not (self.model.path / version_index.INDEX).exists():
            return None
        return OutlinePredictor.described(self.model.read_description(), self.model.description).contrast

    def follow_task(self) -> None:
        """Start proposing and learning if the project's task is instances, and stop both if it is not."""
        with self._steering:
            if self.store.task != "instances":
                self.close()
            elif not self._proposers:
                from foveal.annotate.proposers import Proposers

                self._proposers = Proposers(self.model.path, self.photos.pixels, self.config, self.reporter)
                self._keep_learning(self._proposers)
            self._awaits_task = False

    def _start_if_waiting(self) -> None:
        if self._awaits_task:
            self.follow_task()

    def _outlining(self) -> "Proposers":
        with self._steering:  # a change of task may be starting them
            self._start_if_waiting()
            if not self._proposers:
                raise UsageError(f"Polygons are proposed and learned only for instances, not for {self.store.task}.")
            return self._proposers

    def _keep_learning(self, proposers: "Proposers") -> None:
        """Start the trainer, unless it is at work."""
        if self._trainer and "error" not in self._trainer.status:
            return
        if self._trainer:
            self._trainer.close()
        self._reported, self._going_back = {}, None
        places = {"store": str(self.store.path), "model": str(self.model.path)}
        hardware = {"device": str(proposers.hardware.device), "threads": proposers.threads}
        arguments = places | hardware | {"contrast": dataclasses.asdict(self.photos.contrast)}
        self._trainer = BackgroundProcess("foveal.annotate.trainer:train", arguments, self._on_message)

    def _on_message(self, message: Message) -> None:
        if warning := message.get("warning"):
            self.reporter.warn(warning)
        if error := message.get("error"):
            self.reporter.warn(f"Learning has stopped, and labels are still saved. {error}")
        assert self._proposers  # they outlast the trainer
        try:
            self._proposers.follow_versions()
        except UsageError as dropped:  # the trainer dropped that version meanwhile, and will tell of a newer one
            self.reporter.warn(str(dropped))
        self._reported = self._reported | message
        if "went_back" in message and message["went_back"]["version"] == self._going_back:
            self._going_back = None

    def wake(self) -> None:
        """Have the trainer look at the store."""
        self._start_if_waiting()
        if trainer := self._trainer:
            trainer.order()

    def look_at(self, name: str, following: Sequence[str] | None = None) -> None:
        """Get ready for boxes on this image, and on those that follow it: by default, the next by name."""
        if (proposers := self._proposers) and proposers.name == "sam":
            if following is None:
                following = self.photos.names[self.photos.names.index(name) + 1 :]
            proposers.look_ahead([name, *following[: _IMAGES_AHEAD - 1]])

    def outline(self, name: str, box_xywh: object, fixed: np.ndarray, detail: float) -> tuple[np.ndarray, str]:
        """Propose a polygon for a box, and say who proposed it. If nobody can, it is the box itself."""
        return self._outlining().outline(name, box_xywh, fixed, detail)

    def status(self) -> Message:
        self._start_if_waiting()
        going_back = self._going_back  # these three are read in the reverse of the order in which they change
        reported = self._reported
        proposers = self._proposers
        index = proposers.index if proposers else version_index.NO_VERSIONS
        accepted = self.store.accepted_objects(_PLOTTED_OBJECTS)
        is_paused = self.store.get("paused", False)
        is_alive = bool(self._trainer) and "error" not in reported
        is_unread = not is_paused and bool(accepted) and accepted[-1].number > reported.get("read", 0)
        return reported | {
            "proposer": proposers.name if proposers else "hand",
            "sam": proposers.sam_state if proposers else None,
            "paused": is_paused,
            "starting": is_alive and "busy" not in reported,
            "busy": is_alive and (reported.get("busy", False) or is_unread),
            "going_back": going_back if is_alive else None,
            "version": index.current,
            "versions": [dataclasses.asdict(each) for each in index.kept],
            "objects": index.in_use.objects,
            "history": [{"iou": each.first_iou, "edits": each.edits} for each in accepted if each.source != "import"],
        }

    def pause(self, is_paused: bool) -> None:
        """Pause or resume learning. Resuming also starts a trainer that has stopped."""
        with self._steering:
            proposers = self._outlining()
            if not is_paused:
                self._keep_learning(proposers)
            self.store.set("paused", is_paused)
            self.wake()

    def go_back(self, version: int | None) -> None:
        """Have the trainer return to an earlier version; `status` tells when it has.

        Learning pauses too, or it would soon learn again what was taken back.
        """
        with self._steering:
            proposers = self._outlining()
            if version is None or version not in [each.version for each in proposers.index.kept]:
                raise UsageError(f"There is no version {version!r} to go back to.")
            self.store.set("paused", True)
            self._keep_learning(proposers)
            assert self._trainer
            self._going_back = version
            self._trainer.order(version=version)

    def close(self) -> None:
        """Stop proposing, and wait until the trainer has saved."""
        with self._steering:
            if self._trainer and "busy" in self._trainer.status:
                self._trainer.close()
            elif self._trainer:  # it is still starting, and has nothing to save
                self._trainer.kill()
            if self._proposers:
                self._proposers.close()
            self._proposers = self._trainer = None
            self._reported = {}
