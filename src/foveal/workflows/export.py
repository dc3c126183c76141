"""`foveal export`: a run's model as one ONNX file, checked against PyTorch and, if asked, quantised."""

import dataclasses
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from foveal.base.checksums import has_checksum, with_checksum
from foveal.base.errors import RunFailed, UsageError
from foveal.base.files import write_bytes
from foveal.engine.evaluation import Evaluator
from foveal.engine.hardware import Hardware
from foveal.engine.world import World
from foveal.metrics.metric import Scores
from foveal.nn.inference import TorchNetwork
from foveal.predict import agreement
from foveal.predict.network import Network, as_floats
from foveal.predict.onnx import OnnxFile, OnnxNetwork, as_metadata
from foveal.predict.predictor import Predictor
from foveal.report.reporter import Reporter
from foveal.tasks import TASKS
from foveal.workflows.evaluate import history_of, scoring_of
from foveal.workflows.int8 import Group, Quantiser, allow_for_rounding
from foveal.workflows.tracing import serialised, traced

MOST_LOSS = 0.01
"""How much of the task's main score int8 may cost."""
# These count the predictor's own batches: 16 images or objects, or one image for the tasks that label every pixel.
_CHECKED_BATCHES = 3
_CALIBRATION_BATCHES = 12
_SCORED_BATCHES = 125
_TIMINGS = 5

Batch = list[np.ndarray]


def export(predictor: Predictor[Any, Any], run: Path, out: Path, data: Path | None, int8: bool) -> dict[str, Any]:
    """Nothing is written unless it passes the check. Without `data`, that is on noise alone."""
    assert isinstance(predictor.network, TorchNetwork)
    signature = predictor.signature()
    _require_replaceable(out)
    if int8 and data is None:
        raise UsageError("--int8 calibrates on labelled data, and the run's own is not there. Pass --data.")
    with Reporter() as reporter:
        batches: list[Batch] = []
        val = None
        if data and int8:
            batches = _Sample(predictor, run, data, "train", _CALIBRATION_BATCHES, reporter).inputs()
            val = _Sample(predictor, run, data, "val", _SCORED_BATCHES, reporter)
        elif data:
            try:
                batches = _Sample(predictor, run, data, "all", _CHECKED_BATCHES, reporter).inputs()
            except UsageError as error:
                reporter.warn(f"Checking on noise alone. {error}")
        reporter.note("Tracing the network.")
        try:
            graph = traced(predictor.network.module, signature)
        except torch.onnx.OnnxExporterError as error:
            raise _unexportable(predictor, str(error.__cause__ or error)) from error
        real = batches[:_CHECKED_BATCHES]
        noise = [signature.noise(1, height=32, width=96), signature.noise(3, height=160, width=128)]
        difference = _largest_difference(predictor, graph, [*real, *noise])
        if difference is None:
            reporter.warn(
                "No object was compared with PyTorch's, since the model finds none on the inputs of the check. "
                "To check the file, pass --data with images in which it finds some."
            )
        result = {"path": str(out), "difference": difference, "checked": sum(len(batch[0]) for batch in real)}
        if val:
            graph, figures = _in_int8(graph, batches, val)
            result |= figures
        history = history_of(predictor.description, run, reporter.warn)
    contrast = predictor.description.contrast
    metadata = predictor.description.as_json() | {
        "preprocessing": {"channels": contrast.channels if contrast.bands else "RGB", "range": [0, 1]}
        | signature.preprocessing,
        "trained_on": history.digests("train"),
        "held_out": history.digests("val"),
    }
    write_bytes(out, with_checksum(serialised(graph, as_metadata(metadata))))
    return result


def _require_replaceable(out: Path) -> None:
    if out.suffix.lower() != ".onnx" or out.is_dir():
        raise UsageError(f"--out {out} is not the name of an .onnx file.")
    try:
        if out.exists() and not has_checksum(out.read_bytes()):
            OnnxFile(out)
    except UsageError as error:
        raise UsageError(f"--out {out} exists, and foveal export did not write it. Name a new file.") from error


def _unexportable(predictor: Predictor[Any, Any], cause: str) -> UsageError:
    return UsageError(
        f"{predictor.architecture.backbone} cannot be exported for this task: {cause.strip().splitlines()[0][:200]}\n"
        "Use the run through foveal.load, or train with another --model."
    )


def _largest_difference(predictor: Predictor[Any, Any], graph: onnx.ModelProto, batches: list[Batch]) -> float | None:
    """The largest difference from PyTorch's outputs: absolute up to 1, and relative above.

    It is None for a detector that finds no object to compare.
    """
    try:
        network = OnnxNetwork(graph.SerializeToString())
        found = [network(*batch) for batch in batches]
    except Exception as error:  # onnxruntime's errors share no base
        raise _unexportable(predictor, f"onnxruntime does not run its graph at every size. {error}") from error
    wanted = [predictor.network(*batch) for batch in batches]
    names = predictor.signature().outputs
    difference = agreement.difference(names, zip(found, wanted, strict=True))
    if difference == np.inf:
        raise _unexportable(predictor, "its graph gives outputs of the wrong shapes.")
    if not difference <= agreement.TOLERANCE:
        raise RunFailed(
            f"The graph's outputs differ from PyTorch's by {difference:.2g}, over the limit of "
            f"{agreement.TOLERANCE:g}, so nothing was written. "
            "Use the run through foveal.load, or train with another --model."
        )
    return difference if any(agreement.is_telling(names, each) for each in wanted) else None


class _Sample:
    """A fixed part of a split, on which any network can be scored in the place of the predictor's own."""

    def __init__(
        self, predictor: Predictor[Any, Any], run: Path, data: Path, split: str, batches: int, reporter: Reporter
    ) -> None:
        self.predictor = predictor
        self.reporter = reporter
        self._batches = batches
        self._limit = batches * predictor.batch_size
        flags = TASKS[predictor.description.task].eval_flags()
        try:
            self.scoring, findings = scoring_of(predictor, run, data, split, flags, self._limit)
            if findings.errors:
                raise UsageError(findings.errors[0])
        except UsageError as error:
            raise UsageError(f"{error}\nTo use other data, pass --data.") from error

    def scores(self, network: Network) -> Scores:
        predictor = dataclasses.replace(self.predictor, network=network)
        hardware = Hardware()
        evaluator = Evaluator(self.scoring, predictor, hardware, World(), self.reporter, predictor.batch_size)
        return evaluator.metrics(evaluator.counts(self.scoring.data, self._limit))

    def inputs(self) -> list[Batch]:
        """Batches as the predictor gives them to its network. A large image is many, of which some are kept."""
        seen = []

        def recording(*inputs: np.ndarray) -> tuple[np.ndarray, ...]:
            seen.append(list(map(as_floats, inputs)))
            return self.predictor.network(*inputs)

        self.scores(recording)
        return seen[:: max(1, len(seen) // self._batches)][: self._batches]


def _in_int8(graph: onnx.ModelProto, batches: list[Batch], val: _Sample) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """The graph with the most layers in 8 bits that loses no more than `MOST_LOSS`, and its figures."""
    quantiser = Quantiser(graph, batches)
    total = quantiser.layers_in(quantiser.groups)
    metric = val.scoring.metric
    in_float = kept = OnnxNetwork(graph.SerializeToString())
    scores = val.scores(in_float)
    before = after = scores[metric]
    layers = 0
    for groups in _ever_fewer(quantiser, in_float, batches[0], val.predictor.signature().outputs):
        candidate = quantiser.quantised(groups)
        network = OnnxNetwork(candidate.SerializeToString())
        score = val.scores(network)[metric]
        count = quantiser.layers_in(groups)
        val.reporter.note(f"With {count} of {total} layers in int8, {metric} goes from {before:.4f} to {score:.4f}.")
        if before - score <= MOST_LOSS:
            allow_for_rounding(candidate, graph, batches[:_CHECKED_BATCHES])  # it changes no class, and so no score
            graph, kept, after, layers = candidate, network, score, count
            break
    else:
        val.reporter.warn(f"No layer can be in int8 at a cost of {MOST_LOSS} or less, so the file is all in float.")
    return graph, {
        "metric": metric,
        "scored": scores["samples"],
        "layers": {"int8": layers, "float": total - layers},
        "scores": {"float": before, "int8": after},
        "milliseconds": _milliseconds({"pytorch": val.predictor.network, "float": in_float, "int8": kept}, batches[0]),
    }


def _ever_fewer(quantiser: Quantiser, in_float: Network, batch: Batch, names: tuple[str, ...]) -> Iterator[list[Group]]:
    """All groups first, and then without those that each change the outputs the most."""
    if not quantiser.groups:
        return
    yield quantiser.groups
    wanted = in_float(*batch)

    def harm(group: Group) -> float:
        found = OnnxNetwork(quantiser.quantised([group]).SerializeToString())(*batch)
        if agreement.are_objects(names):
            return float(np.linalg.norm(agreement.object_gaps(found, wanted)))
        return float(np.linalg.norm(np.concatenate(found, axis=None) - np.concatenate(wanted, axis=None)))

    ranked = sorted(quantiser.groups, key=harm)
    yield from (ranked[:-dropped] for dropped in (1, 2, 4, 6) if dropped < len(ranked))


def _milliseconds(networks: dict[str, Network], batch: Batch) -> dict[str, float]:
    """Each network's time for one sample of a batch. They take turns, since a machine's speed drifts."""
    times: dict[str, list[float]] = {name: [] for name in networks}
    for _ in range(_TIMINGS):
        for name, network in networks.items():
            network(*batch)  # until the threads of the one before have stopped spinning
            start = time.perf_counter()
            network(*batch)
            times[name].append(time.perf_counter() - start)
    return {name: 1000 * statistics.median(own) / len(batch[0]) for name, own in times.items()}
