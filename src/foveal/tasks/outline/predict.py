"""A trained outline model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from foveal.base.errors import UsageError
from foveal.base.images import ImageSource, UnreadableImage, read_image
from foveal.datasets import Need
from foveal.datasets.dataset import SizeMismatch, require_size
from foveal.datasets.findings import Findings
from foveal.engine.folder import RunFolder
from foveal.labels import masks
from foveal.nn.augment import GREY
from foveal.predict.architectures import OutlineArchitecture
from foveal.predict.boxes import Boxed, BoxFile
from foveal.predict.inputs import Inputs, images_in
from foveal.predict.output_folder import OVERLAY, Input, Layout, distinct, writing_to
from foveal.predict.signature import Signature
from foveal.report import drawing
from foveal.report.panels import jpeg
from foveal.report.reporter import Reporter
from foveal.tasks.labelled.saved import LabelledModel
from foveal.tasks.outline.clicks import THRESHOLD
from foveal.tasks.outline.config import DETAIL, SMALLEST_AREA
from foveal.tasks.outline.crops import MARGIN, Frame
from foveal.tasks.outline.data import Cases
from foveal.tasks.outline.head import STRIDE
from foveal.tasks.outline.network import Network, build_network
from foveal.tasks.outline.outliner import NO_VERTICES, Outliner, fixed_vertices
from foveal.tasks.outline.task import OutlineTask


@dataclass(frozen=True)
class Outline:
    vertices: tuple[tuple[float, float], ...]
    """Of a polygon that does not cross itself, as x, y in pixels of the image as displayed."""
    degenerate: bool
    """The model found no object, so the polygon is the box."""


class OutlineModel(LabelledModel[list[Outline]]):
    module: Network
    detail = DETAIL
    """From 0, for the fewest vertices, to 1, for the closest fit."""
    beam = 1
    """The width of the recurrent model's search; 1 is greedy."""
    _architecture = OutlineArchitecture
    _flags = ("boxes", "detail", "beam", "clicks", "threshold")

    def outline(self, image: ImageSource, box_xywh: ArrayLike, fixed: ArrayLike = ()) -> Outline:
        """The polygon of the object in a box. It keeps the vertices `fixed` [K, 2] and redraws the rest."""
        pixels = self._read(image)
        return self._outlines(pixels, [Frame.given(box_xywh, pixels.size)], fixed_vertices(fixed))[0]

    def predict(
        self, images: ImageSource | Iterable[ImageSource], boxes: Iterable[Iterable[ArrayLike]] | None = None
    ) -> list[list[Outline]]:
        """For each image, the polygon of each of its `boxes` of x, y, width, height. By default a box is the image."""
        sources = [images] if isinstance(images, ImageSource) else list(images)
        boxes_of = [None] * len(sources) if boxes is None else list(boxes)
        if len(boxes_of) != len(sources):
            raise UsageError(
                f"boxes has {len(boxes_of)} lists for {len(sources)} images. Give one list for each image."
            )
        results = []
        for pixels, own in zip(map(self._read, sources), boxes_of, strict=True):
            frames = [Frame.given(box, pixels.size) for box in ([(0, 0, *pixels.size)] if own is None else own)]
            results.append(self._outlines(pixels, frames))
        return results

    def evaluate(
        self,
        data: str | Path,
        split: str | None = None,
        batch_size: int | None = None,
        clicks: bool = False,
        threshold: float = THRESHOLD,
    ) -> dict[str, Any]:
        """With `clicks`, also what the simulated annotator takes to bring each polygon to an IoU of `threshold`."""
        if not 0 < threshold < 1 or (threshold != THRESHOLD and not clicks):
            raise UsageError(f"--threshold is an IoU between 0 and 1 for --clicks, such as {THRESHOLD}.")
        options = {"detail": self.detail, "beam": self.beam, "threshold": threshold if clicks else None}
        return self._measured(data, split, batch_size, **options)

    def write_predictions(
        self,
        inputs: Inputs,
        out: str | Path,
        draw: bool = False,
        boxes: str | Path | None = None,
    ) -> int:
        """Write the COCO file `boxes` into `out`, with a polygon for each box. Returns how many images were read."""
        if boxes is None:
            raise UsageError("An outline model needs boxes. Pass --boxes with a COCO file that has them.")
        out, file = Path(out), BoxFile.read(Path(boxes))
        if file.path.resolve() == (out / "annotations.json").resolve():
            raise UsageError(f"--out {out} would replace --boxes {boxes}. Name another folder.")
        owner = Input((file.path,))
        layout = Layout([OVERLAY] if draw else [], {"annotations.json": file.write}, file.content, owner)
        with Reporter() as reporter:
            pairs = file.paired(images_in(inputs, out), reporter.warn)
            work = distinct(Input((path, file.path), path.stem) for path, _ in pairs)
            with (
                writing_to(out, layout, work, reporter) as folder,
                reporter.activity("outlining", len(work)) as advance,
            ):
                for input, (path, boxed) in zip(work, pairs, strict=True):
                    try:
                        image = self._read(path)
                        require_size(file.path, boxed.size or image.size, image.size)
                    except (UnreadableImage, SizeMismatch) as error:
                        reporter.warn(f"The boxes of {boxed.name} are left as they are. {error}")
                        folder.stop_if_asked()
                    else:
                        fields, rings = self._fields_for(image, boxed, reporter.warn)
                        folder.add(input, [*fields.items()], {OVERLAY: jpeg(_overlay(image, rings))} if draw else {})
                    advance(1)
                if pairs and not folder.added:
                    raise UsageError("None of the images could be outlined, so nothing was written.")
        return folder.added

    def _fields_for(
        self, image: Image.Image, boxed: Boxed, warn: Callable[[str], None]
    ) -> tuple[dict[int, dict[str, Any]], list[np.ndarray]]:
        """The fields that each annotation gets, by its place in the file, and the polygons among them."""
        frames, fields = {}, dict[int, dict[str, Any]]()
        for place, annotation in boxed.annotations.items():
            try:
                frames[place] = Frame.around(annotation.get("bbox"), image.size)
            except ValueError as error:
                warn(f"The box of annotation {annotation.get('id')} in {boxed.name} {error}, so it gets no polygon.")
                fields[place] = {"segmentation": []}
        rings = [np.array(outline.vertices) for outline in self._outlines(image, [*frames.values()])]
        for place, ring in zip(frames, rings, strict=True):
            fields[place] = {"segmentation": [ring.ravel().tolist()]}
            if "area" not in boxed.annotations[place]:
                fields[place]["area"] = masks.area(masks.from_polygons([ring], image.size))
        return fields, rings

    def _outlines(self, image: Image.Image, frames: list[Frame], fixed: np.ndarray = NO_VERTICES) -> list[Outline]:
        outliner = Outliner(self.module, self.detail, self.beam)
        found = outliner.in_image(image, frames, fixed, self._batch_size)
        return [Outline(tuple((x, y) for x, y in points.tolist()), is_box) for points, is_box in found]

    def _build(self, architecture: OutlineArchitecture) -> Network:
        return build_network(architecture)

    def _signature(self) -> Signature:
        if self.module.architecture.preset:
            raise UsageError(
                "The recurrent outline model cannot be exported: it searches for its vertices one by one, outside the "
                "network. Use the run through foveal.load, or train the default model."
            )
        size = self.module.architecture.size
        inputs = {"image": (3, size, size), "layout": (6,), "hints": (1, size // STRIDE, size // STRIDE)}
        steps = {"crop_to": size, "margin": MARGIN, "fill": GREY, "resample": "bilinear"}
        return Signature(dict(inputs), ("logits",), steps)

    def _labelled(self, data: Path, split: str | None, limit: int | None) -> tuple[OutlineTask, Cases, Findings]:
        checked = self._checked(data, Need.MASKS, split, limit, by_class=False)
        cases = Cases.of(checked, checked.images, self.module.architecture.size).first(limit, 1024)
        if checked.findings.ok and not len(cases):
            checked.findings.errors.append(f"{data} has no object of {SMALLEST_AREA} pixels or more in that split.")
        return OutlineTask(data), cases, checked.findings


def load_outliner(run: Path, device: str) -> OutlineModel:
    description = RunFolder(run).read_description()
    if description.get("task") != "outline":
        raise UsageError(f"{run} holds a model for {description.get('task')}. Name a run of foveal train outline.")
    return OutlineModel(run, description, device)


def _overlay(image: Image.Image, rings: list[np.ndarray]) -> Image.Image:
    shrunk = read_image(image, drawing.LARGEST)
    return drawing.polygons(shrunk, [ring * shrunk.width / image.width for ring in rings])
