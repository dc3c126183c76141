"""The annotator's model: an ordinary run folder, with the earlier weights that it can go back to."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from foveal.annotate.version_index import INDEX, Version, VersionIndex, origin_of, require_trained
from foveal.base.contrast import Contrast
from foveal.base.errors import UsageError
from foveal.base.files import write_bytes
from foveal.engine.folder import RunFolder
from foveal.engine.weights import read_weights, write_tensors, write_weights
from foveal.nn.backbones import backbone_named
from foveal.predict.outline import OutlinePredictor
from foveal.tasks.outline import replay
from foveal.tasks.outline.network import Network, build_network
from foveal.tasks.outline.online import learned_weights
from foveal.tasks.outline.outliner import describe
from foveal.tasks.outline.recipe import FROM_SCRATCH, PRETRAINED
from foveal.workflows.model import predictor_of_run

_MOST_KEPT = 12
_NEWEST_KEPT = 4
_SECONDS_TO_WAIT = 30


class Versions:
    """One process writes the versions, and any reads them. The index is written last, so what it lists is whole."""

    def __init__(self, path: Path) -> None:
        self.folder = RunFolder(path)

    @property
    def exist(self) -> bool:
        return (self.folder.path / INDEX).exists()

    def index(self) -> VersionIndex:
        return VersionIndex.read(self.folder.path)

    @property
    def current(self) -> int:
        return self.index().in_use.version

    @property
    def is_ready(self) -> bool:
        return self.index().in_use.ready

    @property
    def contrast(self) -> Contrast:
        return OutlinePredictor.described(self.folder.read_description(), self.folder.description).contrast

    def use_contrast(self, contrast: dict[str, Any]) -> None:
        """Have the model read images as the annotator shows them. `contrast` is a `Contrast` as JSON."""
        if contrast["bands"] or self.contrast.bands:
            self.folder.describe_model(self.folder.read_description() | {"contrast": contrast})

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder's lock. This waits for the trainer of a killed server, which may still be saving."""
        deadline = time.monotonic() + _SECONDS_TO_WAIT
        with contextlib.ExitStack() as stack:
            while True:
                try:
                    stack.enter_context(self.folder.locked())
                    break
                except UsageError:
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(0.2)
            yield

    def start_from(self, run: Path, note: Callable[[str], None]) -> None:
        """Begin anew from `run`, unless the model that is here began as that run."""
        own = self.folder.path
        if self.exist and (run.resolve() == own.resolve() or self.index().origin == origin_of(run)):
            return
        fresh = Versions(own.with_name(".model.partial"))
        fresh._begin_from(run)
        if own.exists():
            with self.locked():  # wait for its trainer, if one is still saving
                pass
            aside = next(path for n in itertools.count(1) if not (path := own.with_name(f"model-{n}")).exists())
            own.rename(aside)
            note(f"Starting from {run}. The model so far is kept in {aside}.")
        fresh.folder.path.rename(own)

    def _begin_from(self, run: Path) -> None:
        require_trained(run)
        network = predictor_of_run(run, "cpu", "outline").network.module
        replay.read_replay(run)  # to refuse a damaged one now
        if (run / replay.FILE).exists():
            write_bytes(self.folder.path / replay.FILE, (run / replay.FILE).read_bytes())
        self._begin(network, RunFolder(run).read_description(), origin_of(run))

    def begin_untrained(self, warn: Callable[[str], None]) -> None:
        """Start from an untrained network, unless there is a model already."""
        if self.exist:
            return
        try:
            network = build_network(PRETRAINED, backbone_named(PRETRAINED.backbone).weights(None))
        except UsageError:
            warn(f"{PRETRAINED.backbone} cannot be fetched, so the model starts from nothing and needs more objects.")
            network = build_network(FROM_SCRATCH)
        self._begin(network, describe(network.architecture).as_json(), origin=None)

    def _begin(self, network: Network, description: dict[str, Any], origin: str | None) -> None:
        self.folder.describe_model(description)
        self.publish(network)
        write_tensors(self._path(0), learned_weights(network))
        VersionIndex(0, origin, [Version(0, objects=0, ready=origin is not None)]).write(self.folder.path)

    def network(self, device: torch.device) -> Network:
        network = predictor_of_run(self.folder.path, str(device)).network.module
        network.load_state_dict(self.weights(self.current), strict=False)
        return network

    def publish(self, network: Network) -> None:
        """Make the run's own weights file current. It is large, so this is done less often than `add`."""
        write_weights(self.folder.best, network)

    def weights(self, version: int) -> dict[str, Tensor]:
        return read_weights(self._path(version))

    def add(self, weights: dict[str, Tensor], objects: int) -> None:
        index = self.index()
        version = index.kept[-1].version + 1
        write_tensors(self._path(version), weights)
        kept = [*index.kept, Version(version, objects, index.in_use.ready)]
        # The start and the last few stay. Of the rest, the one closest to its neighbours goes.
        gaps = {at: kept[at + 1].version - kept[at - 1].version for at in range(1, len(kept) - _NEWEST_KEPT)}
        dropped = kept.pop(min(gaps, key=gaps.__getitem__)) if len(kept) > _MOST_KEPT else None
        VersionIndex(version, index.origin, kept).write(self.folder.path)
        if dropped:
            self._path(dropped.version).unlink(missing_ok=True)

    def go_back(self, version: int) -> dict[str, Tensor]:
        """Make `version` the current one, and return its weights. Later versions stay, so this can be undone."""
        weights = self.weights(version)
        dataclasses.replace(self.index(), current=version).write(self.folder.path)
        return weights

    def mark_ready(self) -> None:
        index = self.index()
        index.in_use.ready = True
        index.write(self.folder.path)

    def _path(self, version: int) -> Path:
        return self.folder.snapshots / f"version-{version:06d}.safetensors"
