"""The frozen features of whole images, computed once and kept in a cache, and the embeddings that they reduce to."""

import functools
import itertools
import statistics
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.base.checksums import short_digest
from foveal.base.contrast import PHOTOS, Contrast
from foveal.base.errors import UsageError
from foveal.base.images import decode, opened, upright_size
from foveal.base.reading import read_each
from foveal.datasets.dataset import LabelledImage, decoded_side
from foveal.datasets.near_copies import group_numbers, thumbnail
from foveal.datasets.splits import ImageDescriptor, interleave
from foveal.engine.config import TrainConfig
from foveal.engine.hardware import Hardware
from foveal.labels.labels import Labels
from foveal.nn import dinov2
from foveal.nn.backbones import Backbone, Rung, backbone_named
from foveal.nn.encoders import PooledEncoder
from foveal.predict.classify import squashed
from foveal.predict.network import Architecture
from foveal.recipe.features import FeatureCache
from foveal.tasks.classify.data import as_tensor
from foveal.tasks.classify.probe import CALIBRATION_IMAGES, frozen_batch_size
from foveal.tasks.classify.task import ClassifyTask
from foveal.workflows.config import EmbeddingSettings
from foveal.workflows.embedding_cache import EmbeddingCache, Entry, file_key
from foveal.workflows.selection import Embeddings

CACHE = ".foveal-embeddings"
"""The usual name of the cache."""
_COMPONENTS = 256
"""Choosing images on this many principal components does as well as on all features."""
_MOST_FOR_COMPONENTS = 2000
_DIRECTIONS = 1024
"""So many random directions keep distances to within a few percent."""
_BLOCK_ROWS = 1024
_TIMED_BLOCKS, _TIMED_BATCH = 4, 8
_DEFAULTS = EmbeddingSettings()

Progress = Callable[[int], None]
"""It is told how many more images are done."""


@dataclass(frozen=True)
class Features:
    """The pooled features of N images, as `train classify` would fit its head on."""

    rows: Tensor
    """[N, D] in half precision, with zeros for an image that was not read."""
    gist: Tensor
    """The indices of the columns that say what an image shows."""
    descriptors: dict[int, ImageDescriptor]
    failures: dict[int, UsageError] = field(default_factory=dict)

    @functools.cached_property
    def embeddings(self) -> Embeddings:
        known = list(self.descriptors)
        groups = len(self.rows) + np.arange(len(self.rows))
        vectors, details = np.zeros((2, len(self.rows), _COMPONENTS), np.float32)
        if known:
            groups[known] = group_numbers(list(self.descriptors.values()))
            vectors[known], details[known] = self._reduced(known, with_gist=True), self._reduced(known, with_gist=False)
            vectors[known, -1] = 1e-3  # which gives a direction to an image that is the very mean, as the only one is
            vectors[known] /= np.linalg.norm(vectors[known], axis=1, keepdims=True)
        return Embeddings(vectors, details, groups)

    def distances_to_nearest(self, count: int) -> np.ndarray:
        """Each image's mean distance [N] to the `count` nearest outside its group. All must have been read.

        An odd image lies in a direction that the others hardly vary in, so principal components would lose it.
        """
        _, mean, std = self._sample
        directions = torch.randn(len(mean), _DIRECTIONS, generator=torch.Generator().manual_seed(0))
        points = torch.cat([(block - mean) / std @ directions for block in self.rows.split(_BLOCK_ROWS)])
        groups = torch.from_numpy(self.embeddings.groups)
        blocks = zip(points.split(_BLOCK_ROWS), groups.split(_BLOCK_ROWS), strict=True)
        apart = (torch.cdist(own, points).masked_fill_(group[:, None] == groups, torch.inf) for own, group in blocks)
        return torch.cat([each.topk(count, largest=False).values.mean(1) for each in apart]).numpy()

    @functools.cached_property
    def _sample(self) -> tuple[Tensor, Tensor, Tensor]:
        """Some rows, with their mean and spread. They go by digest, so that neither names nor order matter."""
        sample = self.rows[sorted(self.descriptors, key=lambda at: self.descriptors[at].digest)[:_MOST_FOR_COMPONENTS]]
        std, mean = torch.std_mean(sample.float(), dim=0, correction=0)
        return sample, mean, std + 0.02 * std.mean() + 1e-8

    def _reduced(self, known: list[int], with_gist: bool) -> np.ndarray:
        """The principal components. `with_gist`, that counts as much as all features, which also hold the texture."""
        sample, mean, std = self._sample

        def prepared(rows: Tensor) -> Tensor:
            whole = F.normalize((rows.float() - mean) / std)
            return torch.cat([whole, F.normalize(whole[:, self.gist])], dim=1) if with_gist else whole

        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            _, _, axes = torch.svd_lowrank(prepared(sample), min(_COMPONENTS - 1, *sample.shape), niter=1)
        reduced = torch.cat([prepared(self.rows[block]) @ axes for block in torch.tensor(known).split(_BLOCK_ROWS)])
        return F.pad(reduced, (0, _COMPONENTS - reduced.shape[1])).numpy()


def embed(
    paths: Sequence[Path],
    cache: Path,
    settings: EmbeddingSettings = _DEFAULTS,
    contrast: Contrast = PHOTOS,
    progress: Progress = lambda count: None,
    most: int | None = None,
) -> Embeddings:
    """The embeddings of image files, or of only the first `most`. The file `cache` keeps them, also after a kill."""
    images = [LabelledImage(path.as_posix(), None, (path,), Labels, contrast=contrast) for path in paths]
    return features_of(images, cache, Embedder(images, settings), progress, most).embeddings


def features_of(
    images: Sequence[LabelledImage], cache: Path, embedder: "Embedder", progress: Progress, most: int | None = None
) -> Features:
    """The features of images, or of only the first `most`. One that cannot be read is among the `failures`."""
    entries: dict[int, Entry] = {}
    failures: dict[int, UsageError] = {}
    with EmbeddingCache(cache, embedder.signature) as stored:

        def look_up(image: LabelledImage) -> Entry | _Decoded:
            if entry := stored.of_file(image.files[0]):
                return entry
            content = image.read_bytes()
            digest = short_digest(content)
            stored.put_file(image.files[0], digest)
            return stored.of_digest(digest) or embedder.decoded(image, content)

        results = enumerate(read_each(look_up, images[:most]))
        while batch := dict(itertools.islice(results, embedder.batch_size)):
            failures |= {at: each for at, each in batch.items() if isinstance(each, UsageError)}
            entries |= {at: each for at, each in batch.items() if isinstance(each, Entry)}
            if decoded := {at: each for at, each in batch.items() if isinstance(each, _Decoded)}:
                computed = embedder.entries(list(decoded.values()))
                stored.put(computed)
                entries |= zip(decoded, computed, strict=True)
            progress(len(batch))

    descriptors = {
        at: ImageDescriptor(images[at].name, entries[at].digest, entries[at].thumbnail) for at in sorted(entries)
    }
    width = max((len(each.features) for each in entries.values()), default=0)
    rows = np.zeros((len(images), width), np.float16)
    for at in descriptors:
        rows[at] = entries.pop(at).features
    gist = embedder.backbone.gist(torch.arange(width).view(embedder.channels // 3, width * 3 // embedder.channels))
    return Features(torch.from_numpy(rows), gist.flatten(), descriptors, failures)


@dataclass(frozen=True)
class _Decoded:
    digest: str
    thumbnail: bytes
    pixels: Tensor


class Embedder:
    """A backbone at the size that a classifier of these images would get. It is built only if an image needs it."""

    def __init__(
        self, images: Sequence[LabelledImage], settings: EmbeddingSettings = _DEFAULTS, small: int = 0
    ) -> None:
        """The images share a contrast. With `small`, which 14 must divide, the size is about that instead."""
        self._settings = settings
        self._hardware = Hardware.set_up(TrainConfig(out="unused", device=settings.device))
        default = dinov2.SMALL if settings.pretrained else ClassifyTask.scratch_backbone
        self.backbone: Backbone = backbone_named(settings.model or default)
        self._contrast = images[0].contrast
        self.channels = len(self._contrast.channels)
        shuffled = (images[at] for at in interleave([image.files[0].name for image in images]))
        found = (each for each in read_each(_with_side, shuffled, ahead=False) if not isinstance(each, UsageError))
        self._sample = dict(itertools.islice(found, CALIBRATION_IMAGES))
        side = round(statistics.median(self._sample.values() or [self.backbone.size]))
        ladder = self.backbone.ladder(settings.size, self.backbone.size, side, settings.pretrained)
        if small and self.backbone.has_strong_features:
            ladder = self.backbone.ladder(small, small, side, settings.pretrained)
        elif small:
            ladder = self.backbone.ladder(None, small, small, settings.pretrained)
        self._ladder = ladder
        self.rung = ladder[0]
        """It may be changed until the first image is embedded."""

    @property
    def size(self) -> int:
        return self.rung.size

    @property
    def batch_size(self) -> int:
        return frozen_batch_size(self.size, self._hardware)

    @property
    def signature(self) -> str:
        """Text that changes with the features."""
        given = self._settings.weights and file_key(self.backbone.weights(self._settings.weights))
        return repr([self.backbone.name, self._settings.pretrained, given, tuple(self.rung), self._contrast])

    def best_within(self, seconds: float) -> Rung:
        """The best rung that takes at most `seconds` an image, or else the cheapest."""
        ladder = self._ladder
        timed = ladder[len(ladder) // 2]
        timed = timed._replace(blocks=timed.blocks and _TIMED_BLOCKS)
        encoder = PooledEncoder(Architecture(self.backbone.name, *timed, channels=self.channels))
        shape = _TIMED_BATCH, self.channels, timed.size, timed.size
        images = torch.randint(256, shape, dtype=torch.uint8, device=self._hardware.device)
        features = encoder.to(images.device).eval().frozen(self._hardware.precision, images)
        with torch.no_grad():
            taken = min(timeit.repeat(lambda: features(images).cpu(), number=1, repeat=3)) / len(images)
        affordable = seconds / taken * self.backbone.work(timed, is_pooled=True)
        return next((rung for rung in ladder if self.backbone.work(rung, is_pooled=True) <= affordable), ladder[-1])

    def decoded(self, image: LabelledImage, content: bytes) -> _Decoded:
        with opened(image.files[0], content) as stored:
            picture = decode(stored, decoded_side(self.size), image.contrast)
        pixels = as_tensor(squashed(picture, self.size))
        return _Decoded(short_digest(content), thumbnail(picture), pixels)

    def entries(self, batch: list[_Decoded]) -> list[Entry]:
        rows = self.rows([each.pixels for each in batch])
        return [Entry(each.digest, each.thumbnail, row.numpy()) for each, row in zip(batch, rows, strict=True)]

    def rows(self, batch: Sequence[Tensor]) -> list[Tensor]:
        """The features [D] of each image of bytes [channels, size, size]."""
        return [heads[0] for heads in self._features.look_up(range(len(batch)), batch.__getitem__)]

    @functools.cached_property
    def _features(self) -> FeatureCache:
        weights = self.backbone.weights(self._settings.weights) if self._settings.pretrained else None
        with torch.random.fork_rng(devices=[]):  # random weights must be the same ones as those of the cache
            torch.default_generator.manual_seed(0)
            encoder = PooledEncoder(Architecture(self.backbone.name, *self.rung, channels=self.channels), weights)
        encoder.to(self._hardware.device).eval().requires_grad_(False)
        decoded = read_each(lambda image: self.decoded(image, image.read_bytes()).pixels, self._sample)
        calibration = [each for each in decoded if not isinstance(each, UsageError)]
        return FeatureCache(encoder, self._hardware, calibration)


def _with_side(image: LabelledImage) -> tuple[LabelledImage, float]:
    """An image that can be decoded, and its mean side."""
    with image.opened() as stored:
        width, height = upright_size(stored)
        decode(stored, decoded_side(None), image.contrast)
    return image, (width * height) ** 0.5
