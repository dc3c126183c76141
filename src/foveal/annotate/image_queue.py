"""The order in which images are offered for labelling. What has been handed out keeps its place until it is done."""

import functools
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import islice

from foveal.annotate.background import Message
from foveal.annotate.chooser import Chooser
from foveal.annotate.embedder import Embedder, shuffled
from foveal.annotate.image_folder import ImageFolder
from foveal.datasets.parsing import layout
from foveal.datasets.store import Store

_LEAST_CHOSEN = 8
"""Choosing one image costs about as much as choosing a few."""


class DoneImages:
    """Called, it gives the ids of the classes of each done image. It reads only what was saved since the last call."""

    def __init__(self, photos: ImageFolder, store: Store) -> None:
        self._present = set(photos.names)
        self._store = store
        self._version = 0
        self._classes: dict[str, list[int]] = {}
        self._lock = threading.Lock()

    def __call__(self) -> dict[str, list[int]]:
        with self._lock:
            version = self._store.version
            for name, mark in self._store.marks(self._version).items():
                self._classes.pop(name, None)
                if mark["done"] and name in self._present:
                    self._classes[name] = mark["classes"]
            self._version = version
            return dict(self._classes)


class ImageQueue:
    """`order` is model, random or name. For the first, `embed` is called once, when the first images are asked for."""

    def __init__(
        self, photos: ImageFolder, store: Store, order: str, embed: Callable[[Collection[str]], Embedder]
    ) -> None:
        self.done = DoneImages(photos, store)
        self.embedder: Embedder | None = None
        self.upcoming: list[str] = []
        """The images that the user is about to see: the last ones that a page said it has, and those that it got."""
        self._photos = photos
        self._store = store
        self._order = order
        self._embed = embed
        self._chooser: Chooser | None = None
        self._queued: list[str] = []
        self._lock = threading.Lock()

    def next(self, count: int, without: Sequence[str], alike: bool, doubts: Mapping[str, float]) -> Message:
        """The answer of /api/queue."""
        with self._lock:
            if self._order == "model" and not self.embedder:
                self.embedder = self._embed(self.done())
            failure, progress = (self.embedder.failure, self.embedder.progress) if self.embedder else (None, 1.0)
            names = self._first(count, without, doubts)
            if alike and self._chooser:
                names = self._chooser.arranged(names)
            self.upcoming = [*without[-count:], *names]
            is_ready = bool(self._chooser or failure) or self._order != "model"
            return {"names": names, "ready": is_ready, "progress": progress, "note": failure}

    def splits(self) -> dict[str, str]:
        """The split of each image that has one, after storing those of the done images that the user picked."""
        with self._lock:
            if chooser := self._current_chooser():
                self._store.put_drawn_splits(chooser.splits_of(self.done()))
            return self._given_splits()

    def _first(self, count: int, without: Collection[str], doubts: Mapping[str, float]) -> list[str]:
        done, barred = self.done(), {*without, *self._photos.broken}
        # Until there are embeddings the order is random, as files by name are often all of one class or scene.
        order = self._photos.names if self._order == "name" else self._shuffled
        if chooser := self._current_chooser():
            order = self._queued = [name for name in self._queued if name not in done]
            if (lacking := count - sum(name not in barred for name in order)) > 0:
                chosen = chooser.choose(max(lacking, _LEAST_CHOSEN), done, order, barred, doubts)
                self._store.put_drawn_splits(chooser.splits_of([*done, *chosen]))
                order.extend(chosen)
        return list(islice((name for name in order if name not in done and name not in barred), count))

    @functools.cached_property
    def _shuffled(self) -> list[str]:
        return shuffled(self._photos.names)

    def _current_chooser(self) -> Chooser | None:
        """The chooser for the newest embeddings and the task, if there are embeddings yet."""
        if self.embedder and (embeddings := self.embedder.embeddings):
            old, task = self._chooser, self._store.task
            if not (old and old.embeddings is embeddings and old.task == task):
                self._chooser = Chooser(self.embedder.names, embeddings, task, self._given_splits())
        return self._chooser

    def _given_splits(self) -> dict[str, str]:
        """The stored splits, and those that folders such as `train` and `val` give, unless they are classes."""
        classes = {each["name"] for each in self._store.classes()}
        split_of = functools.cache(lambda path: layout.split_of([at for at in path.split("/") if at not in classes]))
        by_folder = {name: split for name in self._photos.names if (split := split_of(name.rpartition("/")[0]))}
        return by_folder | self._store.training_splits()
