"""The predictors that see an image of any size in tiles, and give its pixels' classes, its masks or its boxes."""

import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar, Self, TypeVar, cast

import numpy as np
from PIL import Image

from foveal.base.errors import UsageError, counted
from foveal.base.images import ImageSource, page_named
from foveal.base.maps import claims_a_place, place_of
from foveal.base.pictures import Picture, Resizable, fitting, shown
from foveal.base.video import VideoSource, glimpses
from foveal.labels.labels import Labels
from foveal.labels.masks import Size
from foveal.predict import frame_files
from foveal.predict.boxes import BOX_OUTPUTS, SCORE_STEPS, find_boxes, plain_boxes, rotated_boxes
from foveal.predict.frame_files import FrameFile
from foveal.predict.map_writers import MapMaskWriter, MapObjectWriter, Maps
from foveal.predict.network import GRID, BoxArchitecture, DenseArchitecture, Network, Signature, scaled_size
from foveal.predict.options import MOST_SCALE, SURE_SCORE, DenseOptions, ObjectOptions, SegmentOptions
from foveal.predict.predictor import Description, ImagePredictor
from foveal.predict.pyramids import find_objects
from foveal.predict.results import Detections, Instance, Instances, Segmentation
from foveal.predict.scale import Resizer
from foveal.predict.strips import streamed, strips_of
from foveal.predict.tiles import OVERLAP, TILE, class_map, image_logits
from foveal.predict.tracking import Tracker
from foveal.predict.video_scale import GLIMPSES, best_factor
from foveal.predict.windows import Windows, is_too_large_to_hold
from foveal.predict.writers import MASK_VIDEO, MaskWriter, ObjectWriter

Options = TypeVar("Options", bound=DenseOptions)


class DensePredictor(ImagePredictor[DenseArchitecture, Options]):
    architecture_type: ClassVar[type] = DenseArchitecture
    batch_size = 1
    outputs: ClassVar[tuple[str, ...]]

    @abstractmethod
    def labels_at(self, image: Resizable, working: Size) -> Labels:
        """The labels at the image's own size, from the image as the network sees it at the size `working`."""

    def __call__(self, images: Sequence[Resizable], warn: Callable[[str], None] | None = None) -> list[Labels]:
        resizer = Resizer(self.architecture, self.description.scale_gauge, self.options.scale)
        labels = []
        for image in images:
            factor = resizer.factor(image)
            if warn and (remark := resizer.remark(image, factor)):
                warn(remark)
            labels.append(self.labels_at(image, scaled_size(image.size, factor)))
        return labels

    def read(self, source: ImageSource) -> Resizable:
        contrast = self.description.contrast
        if isinstance(source, str | Path) and is_too_large_to_hold(Path(source), contrast):
            return Windows(Path(source), contrast).verified()
        return super().read(source)

    def read_for_overlay(self, path: Path) -> Image.Image:
        if not is_too_large_to_hold(path, self.description.contrast):
            return super().read_for_overlay(path)
        image = self.read(path)
        size = fitting(image.size, min(self.overlay_side, *image.size))
        return shown(image.resize(size, Image.Resampling.BILINEAR))

    def for_video(self, video: VideoSource, first: Image.Image, note: Callable[[str], None]) -> Self:
        """One scale serves all frames, as objects would flicker if it changed."""
        if self.options.scale is not None:
            return self
        samples = [self.read(each) for each in (video.path and glimpses(video.path, GLIMPSES)) or [first]]
        resizer = Resizer(self.architecture, self.description.scale_gauge)
        usual = float(np.median([resizer.factor(each) for each in samples]))
        factor = self._video_factor(samples, usual) if video.path else usual
        if factor != usual or resizer.remark(samples[0], factor):
            note(f"The frames of {video.name} are resized by {factor:.2f}. --scale overrides that.")
        return self.with_options(scale=min(factor, MOST_SCALE))

    def _video_factor(self, samples: list[Resizable], usual: float) -> float:
        return usual

    def maps_among(self, paths: Sequence[Path], warn: Callable[[str], None]) -> Maps:
        maps, failures = {}, []
        for path in (each for each in paths if not page_named(each)):
            try:
                place = place_of(path)
                if not place and claims_a_place(path):
                    raise UsageError(f"{path} has no grid in a known coordinate system. Give it one with gdalwarp.")
            except UsageError as error:
                place = None
                failures.append(error)
            if place or is_too_large_to_hold(path, self.description.contrast):
                maps[path] = place
        if failures:
            warn(f"The outputs of {counted(len(failures), 'image')} get no place on the earth. {failures[0]}")
        return maps

    def signature(self) -> Signature:
        resizing = {"scale": self.architecture.scale, "mean_side": self.architecture.size, "multiple_of": GRID}
        steps = resizing | {"resample": "bilinear", "tile": TILE, "overlap": OVERLAP}
        return Signature({"image": (self.architecture.channels, "height", "width")}, self.outputs, steps)


class SegmentPredictor(DensePredictor[SegmentOptions]):
    options_type = SegmentOptions
    outputs = ("logits",)

    def labels_at(self, image: Resizable, working: Size) -> Labels:
        if not isinstance(image, Picture):
            return streamed(self.network, image, working, self.architecture.cell)
        logits = image_logits(self.network, image, working, self.architecture.cell)
        return Labels(image.size, pixels=class_map(logits, image.size), logits=logits)

    def result(self, labels: Labels) -> Segmentation:
        if not self.options.probabilities:
            return Segmentation(labels.class_map, self.description.classes)
        strips = [(strip.classes, np.stack([*strip.probabilities()])) for strip in strips_of(labels)]
        mask, probabilities = (np.concatenate(parts, axis=-2) for parts in zip(*strips, strict=True))
        return Segmentation(mask, self.description.classes, probabilities)

    def frame_files(self, track: bool, note: Callable[[str], None]) -> dict[str, FrameFile]:
        if self.options.probabilities:
            raise UsageError("--probabilities is for still images. Leave it out, or predict the video in Python.")
        return {MASK_VIDEO: frame_files.class_maps}

    def writer(self) -> MaskWriter:
        return MaskWriter(self.description.classes, self.options.probabilities)

    def writer_for(self, paths: Sequence[Path], warn: Callable[[str], None]) -> MaskWriter:
        maps, writer = self.maps_among(paths, warn), self.writer()
        return MapMaskWriter(**vars(writer), maps=maps, contrast=self.description.contrast) if maps else writer


class ObjectPredictor(DensePredictor[ObjectOptions]):
    options_type = ObjectOptions

    def tracker(self) -> Tracker:
        return Tracker(self.options.min_score)

    def _video_factor(self, samples: list[Resizable], usual: float) -> float:
        # The user's own threshold, which may be 0, has no say in it.
        sure = self.with_options(min_score=SURE_SCORE)

        def scores_at(factor: float) -> float:
            found = sure.with_options(scale=min(factor, MOST_SCALE))(samples)
            return sum(each.score or 0 for labels in found for each in labels.objects)

        return best_factor(scores_at, usual)

    def frame_files(self, track: bool, note: Callable[[str], None]) -> dict[str, FrameFile]:
        names = {index: self.description.classes[index] for index, _ in self.description.category_ids}
        counts = functools.partial(frame_files.counts, names, note)
        return {frame_files.TRACKS: frame_files.tracks, frame_files.COUNTS: counts} if track else {}

    def writer(self) -> ObjectWriter:
        return ObjectWriter(self.description.classes, dict(self.description.category_ids))

    def writer_for(self, paths: Sequence[Path], warn: Callable[[str], None]) -> ObjectWriter:
        maps = self.maps_among(paths, warn)
        return MapObjectWriter(**vars(self.writer()), maps=maps) if maps else self.writer()


class InstancesPredictor(ObjectPredictor):
    outputs = ("logits", "cells_16", "cells_8", "cells_4", "log_sharpness")

    def labels_at(self, image: Resizable, working: Size) -> Labels:
        if image.size[0] * image.size[1] >= 1 << 32:
            raise UsageError("COCO's masks hold images of up to 4 billion pixels. Cut the map into smaller ones.")
        things = sorted(index for index, _ in self.description.category_ids)
        found = find_objects(self.network, image, working, things)
        kept = found.objects.scoring_at_least(self.options.min_score)
        return dataclasses.replace(found, objects=kept, roots=found.roots[: len(kept)])

    def frame_files(self, track: bool, note: Callable[[str], None]) -> dict[str, FrameFile]:
        masks = functools.partial(frame_files.object_masks, dict(self.description.category_ids))
        return super().frame_files(track, note) | {frame_files.OBJECT_MASKS: masks}

    def result(self, labels: Labels) -> Instances:
        classes, ids = self.description.classes, dict(self.description.category_ids)
        found = [
            Instance(classes[each.class_id], ids[each.class_id], each.score or 0, each.rle, each.track_id)
            for each in labels.objects
        ]
        return Instances(found, labels.size)


class DetectPredictor(ObjectPredictor):
    architecture_type = BoxArchitecture
    outputs = BOX_OUTPUTS

    @classmethod
    def of(cls, network: Network, description: Description[DenseArchitecture]) -> Self:
        """Its `min_score` is the one that was chosen on val, which the network gives with any image."""
        outputs = network(np.zeros((1, description.architecture.channels, GRID, GRID), np.uint8))
        min_score = outputs[BOX_OUTPUTS.index("min_score")]
        return cls(network, description, ObjectOptions(min_score=round(min_score.item() * SCORE_STEPS) / SCORE_STEPS))

    @property
    def is_rotated(self) -> bool:
        return cast(BoxArchitecture, self.architecture).rotated

    def signature(self) -> Signature:
        return dataclasses.replace(super().signature(), outputs=(*self.outputs, *["corners"] * self.is_rotated))

    def labels_at(self, image: Resizable, working: Size) -> Labels:
        objects = find_boxes(self.network, image, working, rotated_boxes if self.is_rotated else plain_boxes)
        return Labels(image.size, objects=objects.scoring_at_least(self.options.min_score))

    def writer(self) -> ObjectWriter:
        return dataclasses.replace(super().writer(), rotated=self.is_rotated)

    def result(self, labels: Labels) -> Detections:
        return Detections.of_labels(labels, self.description.classes, dict(self.description.category_ids))
