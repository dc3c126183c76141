"""`--latency`: the largest student and size that are quick enough on this machine, once exported.

A network's time does not depend on its weights, so each candidate is timed untrained. What goes on around the network
does depend on what it finds, so that is timed on the teacher.
"""

import dataclasses
import itertools
import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from foveal.base.errors import UsageError
from foveal.base.images import read_image
from foveal.base.process import Clock
from foveal.base.reading import read_each
from foveal.datasets.dataset import LabelledImage, shuffled
from foveal.datasets.reader import read_labelled
from foveal.engine.folder import RunFolder, read_recipe
from foveal.engine.hardware import choose_device
from foveal.predict.network import GRID, Architecture, DenseArchitecture, Network, Signature, scaled_size
from foveal.predict.onnx import OnnxNetwork
from foveal.predict.speed import milliseconds
from foveal.predict.tiles import tiles_of
from foveal.recipe.config import STUDENTS, TaughtConfig
from foveal.recipe.spec import TaskSpec
from foveal.recipe.teacher import Teacher
from foveal.recipe.trained import trained_predictor
from foveal.report.reporter import Reporter
from foveal.workflows.tracing import traced

_CPU = torch.device("cpu")
_TIMED_IMAGES = 5
_TIMINGS = 7
_HEADROOM = 0.9
"""The share of the latency that is planned for, since a machine's speed drifts."""
_SMALLEST_SIZE = 2 * GRID
_MOST_OVER_TEACHER = 1.5
"""A student gains little from more than this many times its teacher's side."""
_STEP_OVER_PREDICTION = 6
_LEAST_EPOCHS = 15
"""On a CPU, learning from an image takes about six times as long as predicting it. A student that would get fewer
epochs than this ends worse than a smaller one."""


class LatencyTarget:
    def __init__(self, spec: TaskSpec, data: Path, config: TaughtConfig, clock: Clock) -> None:
        assert spec.need and config.latency
        self._spec, self._config, self._clock, self._limit = spec, config, clock, config.latency
        images = read_labelled(data, config.label_options, need=spec.need).images
        images = [image for image in images if image.split != "test"]
        self._count = len(images)
        self._teacher = Teacher(Path(config.teacher or ""), spec, _CPU)

        def decodable(image: LabelledImage) -> bytes:
            read_image(content := image.read_bytes(), contrast=self._teacher.description.contrast)
            return content

        # The check of the data names the images that cannot be read.
        contents = read_each(decodable, shuffled(images), ahead=False)
        self._images = list(itertools.islice((each for each in contents if isinstance(each, bytes)), _TIMED_IMAGES))
        if not self._images:
            raise UsageError(f"{data} has no image that {config.teacher} can read. Run foveal check on it.")

    def settled(self) -> TaughtConfig:
        """The settings with `model` and `max_size`: those of the run in `out` if it has begun, or else new choices."""
        config, folder = self._config, RunFolder(Path(self._config.out))
        if folder.config.is_file():
            stored = read_recipe(folder.config).settings
            return config.filled(model=stored.get("model"), max_size=stored.get("max_size"))
        if config.model and config.max_size:  # as in a student's own config.toml
            return config
        if config.is_sized or config.max_size:
            raise UsageError("--latency chooses the size. Drop it, or drop --size, --max-size and --scale.")
        if os.environ.get("WORLD_SIZE", "1") != "1":
            raise UsageError("--latency times one process alone. Under torchrun, pass --model and --max-size instead.")
        with Reporter() as reporter:
            model, size = self._choose(reporter.note)
        return config.filled(model=model, max_size=size)

    def _choose(self, note: Callable[[str], None]) -> tuple[str, int]:
        """Pixels come first: a larger student is taken only if it is quick enough at its teacher's size."""
        teacher = self._teacher
        around = _milliseconds_around_network(teacher.predictor, self._images)
        own_size = teacher.description.architecture.size
        chosen = None
        for backbone in [self._config.model] if self._config.model else STUDENTS:
            start = self._clock.elapsed
            time_at = self._timer(teacher, backbone)
            if chosen is None:  # checking the trained student will take as long
                self._clock.add(self._clock.elapsed - start)
            sizes = range(_SMALLEST_SIZE, max(_SMALLEST_SIZE, round(_MOST_OVER_TEACHER * own_size)) + 1, GRID)
            times: dict[int, float] = {}
            for size in sizes:
                if (taken := around + time_at(size)) > _HEADROOM * self._limit:
                    break
                times[size] = taken
            if chosen is None and not times:
                raise UsageError(
                    f"--latency {self._limit:g} cannot be met on this machine: {backbone} takes {taken:.1f} ms at "
                    f"{size} px, of which {around:.1f} ms go to reading an image and making its result. Allow more."
                )
            at_own_size = [taken for size, taken in times.items() if size > own_size - GRID]
            if chosen and not (at_own_size and self._can_learn(at_own_size[0] - around)):
                break
            chosen = backbone, max(times)
            note(f"{backbone} takes about {times[max(times)]:.1f} ms an image at {max(times)} px, once exported.")
            if max(times) < sizes[-1]:  # the next is several times as slow
                break
        assert chosen
        return chosen

    def _can_learn(self, network_milliseconds: float) -> bool:
        config = self._config
        is_on_cpu = choose_device(config.device).type == "cpu"
        epoch_minutes = self._count * network_milliseconds * _STEP_OVER_PREDICTION / 60_000
        return not (is_on_cpu and config.minutes) or _LEAST_EPOCHS * epoch_minutes <= (config.minutes or 0)

    def _timer(self, teacher: Teacher, backbone: str) -> Callable[[int], float]:
        """A function from a size to the milliseconds that the untrained student's network takes for a typical image."""
        architecture = teacher.description.architecture.of_student(backbone)
        module = self._spec.network.load()(architecture, len(teacher.classes))
        inputs: dict[str, Any] = {"image": (architecture.channels, "height", "width")}
        network = _exported(module, Signature(inputs, teacher.predictor.signature().outputs, {}))
        shapes = sorted((teacher.predictor.read(each).size for each in self._images), key=math.prod)
        return lambda size: _milliseconds_of_network(network, architecture, shapes[len(shapes) // 2], size)

    def check(self) -> None:
        """Say how long the trained student takes, and warn if that is too long."""
        predictor = trained_predictor(self._spec, Path(self._config.out), _CPU)
        network = _exported(predictor.network.module, predictor.signature())
        taken = milliseconds(dataclasses.replace(predictor, network=network), self._images, seconds=1.0)
        with Reporter() as reporter:
            if taken <= self._limit:
                reporter.note(f"Exported, the student takes {taken:.1f} ms from an image to its result.")
            else:
                advice = "Try foveal export --int8, or distil again with a lower --latency."
                reporter.warn(f"Exported, the student takes {taken:.1f} ms, which is over --latency. {advice}")


def _exported(module: Any, signature: Signature) -> Network:
    return OnnxNetwork(traced(module, signature).SerializeToString())


def _milliseconds_around_network(predictor: Any, images: Sequence[bytes]) -> float:
    """The time from an image to its result, if the network took none. The network's outputs are played back."""
    outputs: dict[tuple[Any, ...], tuple[np.ndarray, ...]] = {}

    def played_back(pixels: np.ndarray) -> tuple[np.ndarray, ...]:
        key = pixels.shape, pixels[..., ::GRID, ::GRID].tobytes()
        if key not in outputs:
            outputs[key] = predictor.network(pixels)
        return outputs[key]

    instant = dataclasses.replace(predictor, network=played_back)
    for image in images:
        instant.results([image])
    return milliseconds(instant, images, seconds=0.3)


def _milliseconds_of_network(network: Network, architecture: Architecture, shape: tuple[int, int], size: int) -> float:
    is_dense = isinstance(architecture, DenseArchitecture)
    tiles = tiles_of(scaled_size(shape, size / math.sqrt(math.prod(shape))) if is_dense else (size, size))
    left, top, right, bottom = tiles[0].box
    pixels = np.zeros((1, architecture.channels, bottom - top, right - left), np.uint8)
    times = []
    for _ in range(_TIMINGS):
        start = time.perf_counter()
        network(pixels)
        times.append(time.perf_counter() - start)
    return 1000 * len(tiles) * statistics.median(times)
