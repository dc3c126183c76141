"""Where a result came from, and how its image is found again to draw on, without every result holding one."""

import threading
import weakref
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from PIL import Image

from foveal.base.contrast import PHOTOS, Contrast
from foveal.base.errors import UsageError
from foveal.base.images import ImageSource, read_image
from foveal.base.pictures import shown
from foveal.base.video import frame_at
from foveal.predict.sources import images_of
from foveal.report import drawing

_RECENT_BYTES = 256 << 20
"""About 30 frames of full HD, or 5 photos of a phone."""


class Recent:
    """An image that is held as long as its result lives, until newer ones of `_RECENT_BYTES` have come after it."""

    _queue: ClassVar[deque[tuple["weakref.ref[Recent]", int]]] = deque()
    _bytes: ClassVar[int] = 0
    _lock: ClassVar[threading.Lock] = threading.Lock()
    _LEAST_BYTES = 64 << 10
    """A smaller image counts as this much, so that the queue stays short."""

    def __init__(self, image: Any = None) -> None:
        self.image: ImageSource | None = image
        if image is None:
            return
        size = 4 * image.width * image.height if isinstance(image, Image.Image) else getattr(image, "nbytes", None)
        size = max(size or len(image), self._LEAST_BYTES)
        with self._lock:
            while self._queue and Recent._bytes + size > _RECENT_BYTES:
                oldest, own = self._queue.popleft()
                Recent._bytes -= own
                if held := oldest():
                    held.image = None
            self._queue.append((weakref.ref(self), size))
            Recent._bytes += size

    def __reduce__(self) -> tuple[Any, ...]:
        """A result that is pickled leaves its image behind."""
        return Recent, ()


@dataclass(frozen=True)
class Origin:
    classes: list[str] = field(default_factory=list)
    contrast: Contrast = PHOTOS
    path: Path | str | None = None
    frame: int | None = None
    seconds: float | None = None
    recent: Recent = field(default_factory=Recent)
    working_folder: Path = Path()
    """What a relative `path` starts from."""

    def picture(self, given: Any = None, bgr: bool = False) -> Image.Image:
        """The image to draw on: the one that is `given`, the one that is still held, or else its file's."""
        image = self.recent.image if given is None else images_of(given, self.contrast, bgr)[0]
        if image is None and isinstance(self.path, Path):
            file = self.working_folder / self.path
            image = frame_at(file, self.frame).image if self.frame else file
        if image is None:
            raise UsageError("Only the newest results hold an image that is in no file. Pass it: result.plot(image)")
        return shown(read_image(image, drawing.LARGEST, self.contrast))
