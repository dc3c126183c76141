"""What a worker does with a batch of requests: decode, predict and encode. One bad image fails no other."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from starlette.exceptions import HTTPException

from foveal.base.errors import UsageError
from foveal.base.grouping import grouped
from foveal.base.images import UnreadableImage, read_image
from foveal.base.pictures import Resizable, shown
from foveal.labels.labels import Labels
from foveal.predict.crops import Frame
from foveal.predict.dense import DensePredictor
from foveal.predict.outline import OutlinePredictor
from foveal.predict.outline_files import overlay_of
from foveal.predict.predictor import ImagePredictor
from foveal.predict.scale import Resizer
from foveal.report.drawing import legend
from foveal.report.panels import jpeg
from foveal.serve import uploads
from foveal.serve.answers import ANSWERS, Segmentation
from foveal.serve.query import Query

_CURLS_TYPE = "application/x-www-form-urlencoded"


@dataclass(frozen=True, eq=False)
class Job:
    body: bytes
    content_type: str
    query: Query


@dataclass(frozen=True)
class _Decoded:
    job: Job
    file: bytes
    image: Any
    """The image as its predictor takes it."""
    frames: Sequence[Frame] = ()
    """The boxes that an outline model is to outline."""


def answer_all(jobs: Sequence[Job], most_pixels: int) -> list[str | Exception]:
    """For each job, its answer as JSON or its refusal."""
    outcomes: dict[Job, str | Exception] = {}
    decoded = []
    for job in jobs:
        try:
            decoded.append(_decoded(job, most_pixels))
        except Exception as error:  # on a damaged file, a decoder may raise anything
            outcomes[job] = _refusal_for(error, job)
    for batch in grouped(decoded, lambda each: each.job.query.predictor.options).values():
        warnings: list[str] = []
        for each, labels in zip(batch, _predicted(batch, warnings), strict=True):
            outcomes[each.job] = _encoded(each, labels, warnings)
    return [outcomes[job] for job in jobs]


def _decoded(job: Job, most_pixels: int) -> _Decoded:
    query = job.query
    predictor = query.predictor
    contrast = predictor.description.contrast
    scale = max(1, getattr(predictor.options, "scale", None) or 1)
    file = uploads.checked(uploads.file_in(job.body, job.content_type), query.page, contrast, most_pixels, scale)
    if isinstance(predictor, ImagePredictor):
        picture = predictor.read(file)
        if isinstance(predictor, DensePredictor) and predictor.options.scale is None:
            _require_small_at_own_scale(predictor, picture, most_pixels)
        return _Decoded(job, file, picture)
    image = shown(read_image(file, None, contrast))
    return _Decoded(job, file, image, [Frame.given(box, image.size) for box in query.boxes or [(0, 0, *image.size)]])


def _require_small_at_own_scale(predictor: DensePredictor[Any], image: Resizable, most_pixels: int) -> None:
    """The model's own factor may depend on the pixels. It takes time to find, so the worst case is tried first."""
    resizer = Resizer(predictor.architecture, predictor.description.scale_gauge)
    bands = predictor.architecture.channels
    if uploads.exceeded_limit(image.size, bands, most_pixels, resizer.map_factor):
        uploads.require_small(image.size, bands, most_pixels, resizer.factor(image))


def _refusal_for(error: Exception, job: Job) -> HTTPException:
    """A new exception, since the frames of the old one hold the pixels."""
    if isinstance(error, HTTPException):
        return HTTPException(error.status_code, error.detail)
    if isinstance(error, UnreadableImage):
        is_stripped = job.content_type == _CURLS_TYPE and b"\n" not in job.body
        cause = "curl -d drops some of a file's bytes; use --data-binary" if is_stripped else error.cause
        return HTTPException(422, f"The image cannot be read: {cause}.")
    if isinstance(error, UsageError):
        return HTTPException(422, str(error))
    return HTTPException(422, f"The image cannot be read: it is damaged ({type(error).__name__}: {error}).")


def _predicted(batch: Sequence[_Decoded], warnings: list[str]) -> list[Labels]:
    predictor = batch[0].job.query.predictor
    if isinstance(predictor, ImagePredictor):
        return predictor([each.image for each in batch], warnings.append)
    assert isinstance(predictor, OutlinePredictor)
    try:
        return [predictor(each.image, each.frames) for each in batch]
    except UsageError as error:  # an option that this kind of outline model lacks
        raise HTTPException(400, str(error)) from error


def _encoded(decoded: _Decoded, labels: Labels, warnings: list[str]) -> str:
    query = decoded.job.query
    predictor = query.predictor
    answer = ANSWERS[predictor.description.task].of(labels, predictor.description)
    if warnings:
        answer.warnings = warnings
    if query.draw:
        if isinstance(predictor, ImagePredictor):
            image = shown(read_image(decoded.file, predictor.overlay_side, predictor.description.contrast))
            overlay = predictor.writer().overlay(image, labels)
        else:
            overlay = overlay_of(decoded.image, [*labels.objects])
        answer.overlay = base64.b64encode(jpeg(overlay)).decode()
        if isinstance(answer, Segmentation):
            answer.legend = dict(legend(predictor.description.classes))
    return answer.model_dump_json(exclude_unset=True)
