"""The single images and videos among what `predict` is given: files, folders, cameras, batches and tensors."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from foveal.base.contrast import Contrast
from foveal.base.errors import UsageError, counted, some
from foveal.base.folders import IMAGE_SUFFIXES, PREDICTIONS_MARK, PREDICTIONS_RECORD, VIDEO_SUFFIXES, walk
from foveal.base.image_kinds import UNREAD_SUFFIXES, unread_files
from foveal.base.images import ImageSource, page_named, pages_of
from foveal.base.video import VideoSource
from foveal.predict.output_folder import Inputs, located

_PHOTO_CHANNELS = (1, 3, 4)
_OVERSHOOT = 0.25
"""Bicubic resizing takes floats up to this far outside 0 to 1. Normalising takes them several times as far."""


class Still(NamedTuple):
    image: ImageSource
    is_from_folder: bool = False


class Clip(NamedTuple):
    video: VideoSource
    is_from_folder: bool = False


def files_in(
    inputs: Inputs, out: Path | None, warn: Callable[[str], None], wants_videos: bool = False
) -> tuple[list[Path], list[VideoSource]]:
    """Each image and each video once, however many of the `inputs` lead to it.

    A folder stands for its images, or for its videos if it has no images. `wants_videos` puts it the other way round.
    """
    inputs = [inputs] if isinstance(inputs, str | Path | int) else inputs
    if not inputs:
        raise UsageError("INPUT is needed: images, videos, or folders to search for them.")
    images: list[Path] = []
    videos: list[VideoSource] = []
    unread: list[Path] = []
    for given in inputs:
        video, source = VideoSource.named(given), Path(str(given))
        if (not video or video.path) and not (source.exists() or page_named(source)):
            raise UsageError(f"{source} does not exist.")
        if video:
            videos.append(video)
        elif not source.is_dir():
            images.append(source)
        else:
            own_images, own_videos, own_unread = _files_below(source, out)
            if own_videos and (wants_videos or not own_images):
                videos += map(VideoSource.of_file, own_videos)
                left, noun = own_images, "image"
            else:
                images += own_images
                left, noun = own_videos, "video"
            if left:
                warn(f"{source} also has {counted(len(left), noun)}, left out unless named: {some(left, 3)}.")
            unread += own_unread
    if not images and not videos:
        raise UsageError(f"There are no images or videos in {some(inputs)}. {unread_files(unread)}".rstrip())
    if sentence := unread_files(unread):
        warn(sentence)
    videos = list({_identity_of(each): each for each in videos}.values())
    return list({located(path): path for path in images}.values()), videos


def _identity_of(video: VideoSource) -> Path | str:
    """Two streams may have one name, since that leaves out the query."""
    return located(video.path) if video.path else video.address if video.is_endless else video.name


def images_in(inputs: Inputs, out: Path, warn: Callable[[str], None]) -> list[Path]:
    images, videos = files_in(inputs, out, warn)
    if videos:
        raise UsageError(f"{videos[0].name} is a video, and this model takes still images with boxes.")
    return images


def _files_below(folder: Path, out: Path | None) -> list[list[Path]]:
    """A folder's images, its videos and its files that are not read, without the earlier outputs in `out`."""
    if out and out.resolve().is_relative_to(folder.resolve()) and folder.resolve() != Path.cwd():
        raise UsageError(f"--out {out} is inside {folder}, which is only ever read. Name a folder outside it.")
    paths = list(walk(folder, IMAGE_SUFFIXES | VIDEO_SUFFIXES | UNREAD_SUFFIXES))
    if out and ((out / PREDICTIONS_RECORD).exists() or (out / PREDICTIONS_MARK).exists()):
        earlier = [out.resolve() / name for name in ("masks", "overlays", "probabilities")]
        paths = [path for path in paths if path.parent.resolve() not in earlier]
    kinds = IMAGE_SUFFIXES, VIDEO_SUFFIXES, UNREAD_SUFFIXES
    return [[path for path in paths if path.suffix.lower() in suffixes] for suffixes in kinds]


def sources_in(given: Any, contrast: Contrast, bgr: bool, wants_videos: bool) -> Iterator[Still | Clip]:
    """The images and videos of one input or of many, in order. An iterator is only taken from as they are needed."""
    for each in [given] if is_one_input(given) else given:
        if video := VideoSource.named(each):
            yield Clip(video)
        elif not isinstance(each, str | Path):
            yield from map(Still, images_of(each, contrast, bgr))
        elif not Path(each).is_dir():
            yield from map(Still, pages_of(Path(each), contrast))
        else:
            images, videos = files_in(each, None, warn, wants_videos)
            yield from (Still(page, is_from_folder=True) for path in images for page in pages_of(path, contrast))
            yield from (Clip(own, is_from_folder=True) for own in videos)


def is_one_input(given: object) -> bool:
    return isinstance(given, ImageSource) or _is_tensor(given) or _is_file(given) or not isinstance(given, Iterable)


def snapshot(image: ImageSource) -> ImageSource:
    """An image as it is now, for its owner may draw on it, seek in it or refill it. `images_of` has copied arrays."""
    if isinstance(image, bytearray | memoryview):
        return bytes(image)
    return image.copy() if isinstance(image, Image.Image) else image


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def images_of(given: Any, contrast: Contrast, bgr: bool) -> list[Any]:
    """A batch as its images, a tensor or an array as a copy [H, W, bands] in RGB, and an open file as its bytes.

    Anything else stays as it is.
    """
    if _is_file(given):
        return [_content_of(given)]
    if _is_tensor(given):
        given = _as_array(given, contrast)
    if not isinstance(given, np.ndarray):
        return [given]
    if bgr and given.ndim > 2 and given.shape[-1] in (3, 4):
        given = given[..., [2, 1, 0, 3][: given.shape[-1]]]
    return [np.array(each, order="C") for each in (given if given.ndim == 4 else [given])]


def _is_file(given: object) -> bool:
    return hasattr(given, "read") and hasattr(given, "readline")


def _content_of(file: Any) -> bytes:
    """All of an open file, wherever its position is, as Pillow reads one."""
    if isinstance(file.read(0), str):
        raise UsageError("A file is open as text, so it gives no image. Open it with 'rb', or pass its path.")
    if hasattr(file, "seekable") and file.seekable():
        file.seek(0)
    return file.read()


def _is_tensor(given: object) -> bool:
    return hasattr(given, "detach") and hasattr(given, "is_floating_point")


def _as_array(tensor: Any, contrast: Contrast) -> np.ndarray:
    """A tensor with its channels last. A model of photos takes its floats to run from 0 to 1."""
    channels = (contrast.count,) if contrast.bands else _PHOTO_CHANNELS
    shape = list(tensor.shape)
    if len(shape) not in (3, 4) or shape[-3] not in channels:
        raise UsageError(
            f"A tensor has the shape {shape}, and this model takes [C, H, W] or [B, C, H, W] with C of "
            f"{some(channels)}. Put the channels first, or pass a NumPy array, which has them last."
        )
    tensor = tensor.detach().cpu()
    array = np.moveaxis((tensor.float() if tensor.is_floating_point() else tensor).numpy(), -3, -1)
    if contrast.bands or array.dtype == np.uint8 or not array.size:
        return array
    if array.dtype.kind != "f" or not -_OVERSHOOT <= array.min() <= array.max() <= 1 + _OVERSHOOT:
        raise UsageError(
            f"A tensor holds {array.dtype} from {array.min():g} to {array.max():g}, and this model takes uint8, or "
            "floats from 0 to 1. Convert it to one of those, and do not normalise it: the model does that."
        )
    return np.rint(255 * array.clip(0, 1)).astype(np.uint8)
