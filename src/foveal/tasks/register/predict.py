"""The predictor of the transform between two clouds, and the list of pairs that it takes."""

import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Self

import numpy as np
from PIL import Image

from foveal.base.errors import UsageError, counted
from foveal.base.files import as_json, encoded
from foveal.base.text import read_table
from foveal.clouds.files import Cloud, CloudSource, read_cloud
from foveal.clouds.geometry import moved
from foveal.clouds.las import LAS_SUFFIXES
from foveal.clouds.merge import Part, Summary, write_merged
from foveal.nn.inference import TorchNetwork
from foveal.predict.network import Network
from foveal.predict.output_folder import Input, Inputs, Job, Layout, distinct, write_list, writing_to
from foveal.predict.predictor import Description, Predictor
from foveal.report import drawing
from foveal.report.panels import jpeg
from foveal.report.reporter import Reporter
from foveal.tasks.register.aligner import Alignment, align
from foveal.tasks.register.config import RegisterOptions, RegisterPredictFlags
from foveal.tasks.register.network import Architecture
from foveal.tasks.register.scenes import Scan

COLOURS = {"source": (255, 170, 40), "target": (60, 150, 255)}
_PICTURE_SIDE = 640
_TRANSFORM = "transform.json"
# What --draw writes, the aligned cloud less its suffix and its picture, for a single pair and for each pair of a list.
_DRAWN = ("aligned", "before-after.jpg")
_DRAWN_IN_LIST = ("aligned/{}", "aligned/{}.jpg")


@dataclass(frozen=True)
class Registration:
    transform: tuple[tuple[float, ...], ...]
    """The rows of the 4×4 matrix that maps the source into the target's frame, in their own units."""
    confidence: float
    """A number from 0 to 1. Do not trust a transform at 0.5 or below."""
    warning: str | None
    """Why the confidence is low, if it is."""

    @classmethod
    def of(cls, alignment: Alignment) -> Self:
        return cls(tuple(map(tuple, alignment.transform.tolist())), alignment.pose.confidence, alignment.pose.doubt)


class RegisterPredictor(Predictor[Architecture, RegisterOptions]):
    network: TorchNetwork
    architecture_type = Architecture
    options_type = RegisterOptions
    batch_size = 1
    input_noun = "pair"

    def align(self, source: Scan, target: Scan) -> Alignment:
        return align(self.network.module, source, target, self.options)

    @classmethod
    def of(cls, network: Network, description: Description[Architecture]) -> Self:
        """A predictor with the run's own `voxel_size`."""
        return super().of(network, description).with_options(voxel_size=description.preprocessing.get("voxel_size"))

    def results(self, pairs: Iterable[tuple[CloudSource, CloudSource]]) -> list[Registration]:
        """One result for each pair of a source and a target."""
        pairs = list(pairs)
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            raise UsageError("predict takes a list of pairs, as in [(source, target)]. For one pair there is register.")
        return [self._registered(source, target, lambda _: None) for source, target in pairs]

    def write(self, inputs: Inputs, out: Path, draw: bool, flags: RegisterPredictFlags, job: Job) -> int:
        """Align the two `inputs`, or each line of the file `pairs`, into the folder `out`. Returns how many pairs."""
        pairs = flags.pairs
        given = [inputs] if isinstance(inputs, str | Path) else list(inputs)
        if len(given) != (0 if pairs else 2):
            raise UsageError("A register model takes two clouds, SOURCE and TARGET, or else --pairs FILE.")
        listed = read_pair_list(Path(pairs)) if pairs else [(Path(given[0]), Path(given[1]))]
        work = distinct(Input(pair, f"{number:04d}") for number, pair in enumerate(listed, 1))
        cloud_name, picture_name = _DRAWN_IN_LIST if pairs else _DRAWN
        suffixes = sorted({suffix for pair in listed for suffix in _aligned_suffixes(*pair)}, reverse=True)
        drawn = [*(cloud_name + suffix for suffix in suffixes), picture_name] if draw else []
        layout = Layout(drawn, {"transforms.json": write_list}) if pairs else Layout([_TRANSFORM, *drawn])
        with (
            Reporter() as reporter,
            writing_to(out, layout, work, reporter, job) as folder,
            reporter.activity("aligning", len(folder.due)) as advance,
        ):
            for input in folder.due:
                source, target = input.paths
                files: dict[str, bytes | Path] = {}
                try:
                    if draw:
                        clouds = {suffix: folder.scratch() for suffix in _aligned_suffixes(source, target)}
                        registration, files[picture_name] = self._drawn(source, target, clouds, reporter)
                        files |= {cloud_name + suffix: path for suffix, path in clouds.items()}
                    else:
                        registration = self._registered(source, target, reporter.note)
                    result = vars(registration)
                except UsageError as error:
                    if not pairs:
                        raise
                    result = {"transform": None, "confidence": 0.0, "warning": str(error).rstrip(".")}
                if result["warning"]:
                    reporter.warn(
                        f"{source} to {target} has the confidence {result['confidence']:.2f}: {result['warning']}."
                    )
                row = {"source": str(source), "target": str(target), **result}
                if not pairs:
                    files[_TRANSFORM] = encoded(as_json(row, indent=2) + "\n")
                folder.add(input, row, files, is_whole=result["transform"] is not None)
                advance(1)
        return folder.count

    def _registered(self, source: CloudSource, target: CloudSource, note: Callable[[str], None]) -> Registration:
        own, other = (self._scan(self._read(each, note)) for each in (source, target))
        return Registration.of(self.align(own, other))

    def _drawn(
        self, source: Path, target: Path, clouds: Mapping[str, Path], reporter: Reporter
    ) -> tuple[Registration, bytes]:
        """The result and its picture as JPEG. The aligned source is written to `clouds`, a file for each suffix."""
        cloud = self._read(target, reporter.note, with_attributes=True)
        other, frame = self._scan(cloud), Summary.of(cloud)
        del cloud  # it may take gigabytes
        cloud = self._read(source, reporter.note, with_attributes=True)
        own = self._scan(cloud)
        alignment = self.align(own, other)
        part = Part(source, Summary.of(cloud), alignment.transform)
        for suffix, path in clouds.items():
            with path.open("w+b") as file:
                write_merged(file, suffix, [part], frame, lambda _: cloud, reporter.warn, in_doubles=True)
        before = other.to_cells(alignment.cell) @ np.linalg.inv(own.to_cells(alignment.cell))
        return Registration.of(alignment), jpeg(before_and_after(alignment, before, _PICTURE_SIDE))

    def _read(self, source: CloudSource, note: Callable[[str], None], with_attributes: bool = False) -> Cloud:
        cloud = read_cloud(source, self.options.fields, with_attributes)
        if cloud.dropped:
            note(f"Dropped {counted(cloud.dropped, 'point')} with NaN or infinity from {source}.")
        return cloud

    def _scan(self, cloud: Cloud) -> Scan:
        return Scan.of(cloud.points, self.architecture.cells, self.options.voxel_size or None)

    def signature(self) -> NoReturn:
        raise UsageError(
            "A register model cannot be exported: its neighbour searches and its pose estimation run outside the "
            "network. Use the run through foveal.load; model.json and model.safetensors are all that it needs."
        )


def _aligned_suffixes(source: Path, target: Path) -> list[str]:
    """An aligned cloud is PLY, and also LAS or LAZ if one of the pair is, since only those keep a coordinate system."""
    return [".ply", *[suffix for path in (source, target) if (suffix := path.suffix.lower()) in LAS_SUFFIXES][:1]]


def before_and_after(alignment: Alignment, before: np.ndarray, side: int) -> Image.Image:
    """Two pictures of both clouds. `before` is where the source lies among the target's cells until it is aligned."""
    colours = np.repeat(list(COLOURS.values()), [len(cloud.overlap) for cloud in alignment.clouds], axis=0)
    views = (("before", before), ("after", alignment.pose.transform))
    panes = [drawing.captioned(picture_of(alignment, own, colours, side), name) for name, own in views]
    return drawing.side_by_side(panes)


def picture_of(alignment: Alignment, transform: np.ndarray, colours: np.ndarray, side: int) -> Image.Image:
    """Both clouds, with the source moved by `transform`, in the principal axes of the aligned pair."""
    source, target = (cloud.shape for cloud in alignment.clouds)
    points = np.concatenate([moved(source.points, transform), target.points])
    normals = np.concatenate([source.normals @ transform[:3, :3].T, target.normals])
    aligned = np.concatenate([moved(source.points, alignment.pose.transform), target.points])
    return drawing.cloud(points, normals, colours, np.linalg.eigh(np.cov(aligned.T))[1][:, ::-1], side)


_HEADINGS = {"source": ["source"], "target": ["target"]}


def read_pair_list(path: Path) -> list[tuple[Path, Path]]:
    """The source and the target of each row. A header may name their columns."""
    table = read_table(path, _HEADINGS, _HEADINGS, delimiters="\t,;", comment=r"\s*#")
    is_target_first = bool(table.header) and table.columns["target"] < table.columns["source"]
    pairs = []
    for row in table.rows:
        if len(list(filter(None, table.header))) > 2:
            cells = [row.cell(at) for at in table.columns.values()]
        else:  # several tabs may line the paths up
            cells = list(filter(None, row.cells))[:: -1 if is_target_first else 1]
        if len(cells) != 2 or not all(cells):
            shown = "\t".join(row.cells)[:80]
            raise UsageError(f"{path}, line {row.line}: {shown!r} is not SOURCE, a tab and TARGET.")
        pairs.append((_located(cells[0], path), _located(cells[1], path)))
    if not pairs:
        raise UsageError(f"{path} lists no pairs. Write SOURCE, a tab and TARGET on each line.")
    return pairs


def _located(listed: str, pair_list: Path) -> Path:
    """A relative path is taken from the working folder, or else from that of the list."""
    ways = [Path(listed), pair_list.parent / listed, pair_list.parent / listed.replace("\\", "/")]
    # macOS and Windows spell an accent in different ways.
    ways += [Path(unicodedata.normalize(form, str(way))) for way in ways for form in ("NFC", "NFD")]
    return next((way for way in ways if way.exists()), ways[0])
