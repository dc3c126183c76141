"""A trained registration model."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from foveal.data.clouds import CloudSource, read_cloud, write_ply
from foveal.data.findings import Findings
from foveal.errors import UsageError, counted
from foveal.files import write_bytes, write_json
from foveal.geometry.rigid import moved
from foveal.report.panels import jpeg
from foveal.report.reporter import Reporter
from foveal.tasks.outputs import Inputs, claim
from foveal.tasks.register import pictures
from foveal.tasks.register.aligner import Aligner
from foveal.tasks.register.check import check_scenes
from foveal.tasks.register.config import ESTIMATORS, SAMPLINGS
from foveal.tasks.register.data import Cases
from foveal.tasks.register.network import Architecture, OverlapNetwork
from foveal.tasks.register.pair_list import read_pair_list
from foveal.tasks.register.scans import Scan
from foveal.tasks.register.scenes import Library, find_scenes
from foveal.tasks.register.task import RegisterTask
from foveal.tasks.saved import Model

_PICTURE = 640


@dataclass(frozen=True)
class Registration:
    transform: tuple[tuple[float, ...], ...]
    """4×4 rows. It maps the source into the target's frame, in their own units."""
    confidence: float
    """From 0 to 1. Do not trust a transform at 0.5 or below."""
    warning: str | None
    """Why the confidence is low, if it is."""


class RegisterModel(Model[Registration]):
    module: OverlapNetwork
    voxel_size: float | None = None
    """A cell's side in the clouds' units. None: it follows from each pair."""
    poses = True
    """Whether `evaluate` uses the data's poses. Without, it scores pairs that are cut from single scans."""
    estimator, sampling = ESTIMATORS[0], SAMPLINGS[0]
    _architecture, _batch_size, _input, _rotates = Architecture, 1, "pair", False
    _flags = ("pairs", "voxel_size", "estimator", "sampling", "rotate", "poses")

    def register(self, source: CloudSource, target: CloudSource) -> Registration:
        """Each cloud is a path, or an array [N, 3]."""
        return self._registered(source, target, lambda _: None)

    def predict(self, pairs: Iterable[tuple[CloudSource, CloudSource]]) -> list[Registration]:
        """One result for each pair of a source and a target."""
        pairs = list(pairs)
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            raise UsageError("predict takes a list of pairs, as in [(source, target)]. For one pair there is register.")
        return [self.register(*pair) for pair in pairs]

    def evaluate(
        self, data: str | Path, split: str | None = None, batch_size: int | None = None, rotate: bool = False
    ) -> dict[str, Any]:
        """With `rotate`, each source is first turned by a uniformly random rotation."""
        self._rotates = rotate
        return self._measured(data, split, batch_size, estimator=self.estimator, sampling=self.sampling)

    def write_predictions(
        self, inputs: Inputs, out: str | Path, draw: bool = False, pairs: str | Path | None = None
    ) -> int:
        """Align the two `inputs`, or each line of the file `pairs`, into the folder `out`. Returns how many pairs."""
        out, given = Path(out), [inputs] if isinstance(inputs, str | Path) else list(inputs)
        if len(given) != (0 if pairs else 2):
            raise UsageError("A register model takes two clouds, SOURCE and TARGET, or else --pairs FILE.")
        work, results = read_pair_list(Path(pairs)) if pairs else [(Path(given[0]), Path(given[1]))], []
        self._checked_voxel_size()  # now, or each pair would be blamed
        name = "transforms.json" if pairs else "transform.json"
        claim(out, [name, "aligned.ply", "before-after.jpg", "aligned"] if draw else [name])
        with Reporter() as reporter, reporter.activity("aligning", len(work)) as advance:
            for number, (source, target) in enumerate(work, 1):
                stems = [out / "aligned" / f"{number:04d}"] * 2 if pairs else [out / "aligned", out / "before-after"]
                try:
                    result = vars(self._registered(source, target, reporter.note, stems if draw else None))
                except UsageError as error:
                    if not pairs:
                        raise
                    result = {"transform": None, "confidence": 0.0, "warning": str(error).rstrip(".")}
                if result["warning"]:
                    reporter.warn(
                        f"{source} to {target} has the confidence {result['confidence']:.2f}: {result['warning']}."
                    )
                results.append({"source": str(source), "target": str(target), **result})
                advance(1)
        write_json(out / name, results if pairs else results[0])
        return len(results)

    def _registered(
        self, source: CloudSource, target: CloudSource, note: Callable[[str], None], stems: list[Path] | None = None
    ) -> Registration:
        """With `stems`, it also writes the aligned cloud and a picture there."""
        points, scans = list[np.ndarray | None](), []
        for each in (source, target):
            cloud = read_cloud(each)
            if cloud.dropped:
                note(f"Dropped {counted(cloud.dropped, 'point')} with NaN or infinity from {each}.")
            scans.append(Scan.of(cloud.points, self.module.architecture.cells, self._checked_voxel_size()))
            points.append(cloud.points if stems and not points else None)
        alignment = Aligner(self.module, self.estimator, self.sampling)(scans[0], scans[1])
        if stems and points[0] is not None:
            write_ply(stems[0].with_suffix(".ply"), moved(points[0], alignment.transform))
            before = scans[1].to_cells(alignment.cell) @ np.linalg.inv(scans[0].to_cells(alignment.cell))
            write_bytes(stems[1].with_suffix(".jpg"), jpeg(pictures.before_and_after(alignment, before, _PICTURE)))
        return Registration(
            tuple(map(tuple, alignment.transform.tolist())), alignment.pose.confidence, alignment.pose.doubt
        )

    def _checked_voxel_size(self) -> float | None:
        if self.voxel_size is not None and not 0 <= self.voxel_size < np.inf:
            raise UsageError(f"--voxel-size is a length, or 0 to let foveal choose, not {self.voxel_size}.")
        return self.voxel_size or None

    def _build(self, architecture: Architecture) -> OverlapNetwork:
        self.voxel_size = self._description["preprocessing"]["voxel_size"]
        return OverlapNetwork(architecture)

    def _signature(self) -> NoReturn:
        raise UsageError(
            "A register model cannot be exported: its neighbour searches and its pose estimation run outside the "
            "network. Use the run through foveal.load; model.json and model.safetensors are all that it needs."
        )

    def _labelled(self, data: Path, split: str | None, limit: int | None) -> tuple[RegisterTask, Cases, Findings]:
        scenes, findings = find_scenes(data, self.poses), Findings()
        library = Library(data, self.module.architecture.cells, self._checked_voxel_size())
        digests = {
            library.name(path): functools.partial(library.digest, path) for scene in scenes for path in scene.scans
        }
        split = split or self._default_split({scene.split for scene in scenes}, digests, findings)
        if split == "all":
            split, scenes = "test", [dataclasses.replace(scene, split="test") for scene in scenes]
        checked, task = check_scenes(scenes, library, (split,)), RegisterTask(data)
        checked.findings.notes += findings.notes
        return task, Cases.of(checked.splits[split], library, limit, self._rotates), checked.findings
