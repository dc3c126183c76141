"""foveal's ways to 8 bits against the libraries' own calls, on the backbone of a `classify` or `segment` run.

python benchmarks/int8.py RUN DATA [--images N] [--without WORD...]

DATA has class folders in train/ and val/, or images/ and masks/ that each have those two. The ways take turns on
each batch, on one thread, and are timed in CPU time. --without leaves out the ways whose names have those words.
"""

import argparse
import copy
import random
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import launch
import machine
import numpy as np
import onnx
import torch
from PIL import Image
from sklearn.metrics import jaccard_score
from torch import nn

import foveal
from foveal.base.images import read_image
from foveal.nn import int8
from foveal.predict.network import Signature
from foveal.workflows import int8 as onnx_int8
from foveal.workflows.tracing import quiet, traced

# isort: split
import onnxruntime  # after foveal, which imports it without its telemetry
from onnxruntime.quantization import QuantType, quantize_dynamic, quantize_static

BATCH = 16
CALIBRATION_BATCHES = 6


class Probed(nn.Module):
    """A network that gives its features [B, D] beside its logits."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.is_dense = hasattr(network, "pyramid")

    @property
    def holder(self) -> nn.Module:
        """The module whose `backbone` is quantised."""
        return self.network.pyramid if self.is_dense else self.network

    def infer(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self.is_dense:
            levels = self.network.pyramid(images)
            return levels[0].flatten(1), self.network.semantic(levels)
        features = self.network.features(images)
        return features[:, 0], self.network.head_logits(features).mean(1)


def sample(data: Path, split: str, count: int, probed: Probed, classes: list[str]) -> tuple[list, np.ndarray]:
    """Batches of random images, and the true class of each image or of each cell of its logits."""
    paths = sorted(data.glob(f"images/{split}/*" if probed.is_dense else f"{split}/*/*"))
    paths = random.Random(0).sample(paths, min(count, len(paths)))
    architecture = probed.network.architecture
    if probed.is_dense:
        size = architecture.working_size(read_image(paths[0]).size)
        masks = (Image.open(data / "masks" / split / f"{path.stem}.png") for path in paths)
        truth = [mask.resize((size[0] // 4, size[1] // 4), Image.Resampling.NEAREST) for mask in masks]
    else:
        size = architecture.size, architecture.size
        truth = [classes.index(path.parent.name) for path in paths]
    images = np.stack([read_image(path).resize(size, Image.Resampling.BICUBIC) for path in paths])
    images = np.ascontiguousarray(images.transpose(0, 3, 1, 2) / np.float32(255))
    return np.array_split(images, len(images) if probed.is_dense else -(-len(images) // BATCH)), np.stack(truth)


def pytorch_ways(probed: Probed, calibration: np.ndarray) -> dict:
    """For each way, the function that builds it."""

    def way(quantise):
        own = copy.deepcopy(probed)
        own.holder.backbone = quantise(own.holder.backbone)
        own.infer(torch.from_numpy(calibration))
        return lambda images: [each.numpy() for each in own.infer(torch.from_numpy(images))]

    def plain(backbone: nn.Module) -> nn.Module:
        for layer in backbone.modules():
            if isinstance(layer, nn.Linear):
                layer.__class__ = nn.Linear  # the libraries pass over a subclass
        return backbone

    def by_pytorch(backbone: nn.Module) -> nn.Module:
        per_channel = {nn.Linear: torch.ao.quantization.per_channel_dynamic_qconfig}
        return torch.ao.quantization.quantize_dynamic(plain(backbone), per_channel)

    def by_torchao(backbone: nn.Module) -> nn.Module:
        from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

        quantize_(plain(backbone), Int8DynamicActivationInt8WeightConfig())
        return backbone

    return {
        "PyTorch, fp32": lambda: way(lambda backbone: backbone),
        "PyTorch, foveal's int8": lambda: way(int8.quantised),
        "PyTorch, `quantize_dynamic`": lambda: way(by_pytorch),
        "PyTorch, torchao's dynamic int8": lambda: way(by_torchao),
    }


def onnx_ways(probed: Probed, calibration: list[np.ndarray], is_transformer: bool) -> dict:
    """For each way, the function that builds it."""

    def way(graph: onnx.ModelProto):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(graph.SerializeToString(), options)
        return lambda images: session.run(None, {"image": images})

    def by_library(quantise, **options):
        with tempfile.TemporaryDirectory() as scratch:
            onnx.save(graph, path := Path(scratch) / "graph.onnx")
            if quantise is quantize_static:
                feeds = iter({"image": each} for each in calibration)
                options["calibration_data_reader"] = mock.Mock(get_next=lambda: next(feeds, None))
                options["activation_type"] = QuantType.QUInt8
            quantise(path, path, nodes_to_quantize=backbone, per_channel=True, **options)
            return way(onnx.load(path))

    graph = traced(probed, Signature({"image": calibration[0].shape[1:]}, ("features", "logits"), {}))
    quantiser = onnx_int8.Quantiser(graph, [[each] for each in calibration])
    backbone = [node.name for group in quantiser.groups for node in group]
    # onnxruntime advises the dynamic quantiser for transformers, and without VNNI either of these kinds of weight.
    quantise = quantize_dynamic if is_transformer else quantize_static
    ways = {
        "ONNX, fp32": lambda: way(graph),
        f"ONNX, `{quantise.__name__}`, 7-bit weights": lambda: by_library(quantise, reduce_range=True),
        f"ONNX, `{quantise.__name__}`, 8-bit weights": lambda: by_library(quantise, weight_type=QuantType.QUInt8),
    }
    if not is_transformer:  # for a transformer, foveal makes the 7-bit call itself
        ways["ONNX, foveal's int8"] = lambda: way(quantiser.quantised(quantiser.groups))
    return ways


def score(logits: np.ndarray, truth: np.ndarray) -> float:
    """Top-1 for images, and mIoU for cells."""
    predicted = logits.argmax(1)
    if truth.ndim == 1:
        return (predicted == truth).mean()
    is_labelled = truth < logits.shape[1]
    return jaccard_score(truth[is_labelled], predicted[is_labelled], average="macro")


def compare(ways: dict, batches: list[np.ndarray], truth: np.ndarray) -> None:
    """The first way is the reference. The cosine is of features less their mean, which all images share."""
    seconds = {name: [] for name in ways}
    outputs = {name: [] for name in ways}
    for images in batches:
        for name, way in ways.items():
            start = time.process_time()
            outputs[name].append(way(images))
            seconds[name].append((time.process_time() - start) / len(images))
    joined = {name: [*map(np.concatenate, zip(*own, strict=True))] for name, own in outputs.items()}
    exact_features, exact_logits = next(iter(joined.values()))
    mean = exact_features.mean(0)
    launch.header("way", "ms an image", "feature cosine", "score", "answers changed")
    for name, (features, logits) in joined.items():
        cosine = torch.cosine_similarity(torch.from_numpy(features - mean), torch.from_numpy(exact_features - mean))
        changed = (logits.argmax(1) != exact_logits.argmax(1)).mean()
        milliseconds = 1000 * statistics.median(seconds[name])
        launch.row(name, f"{milliseconds:.1f}", f"{cosine.mean():.3f}", f"{score(logits, truth):.3f}", f"{changed:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=400)
    parser.add_argument("--without", nargs="+", default=[])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(machine.describe(), f"onnxruntime {onnxruntime.__version__}", sep=", ", end="\n\n")
    model = foveal.load(arguments.run, "cpu")
    probed = Probed(model.predictor.network.module.requires_grad_(False)).eval()
    is_transformer = "dinov2" in probed.network.architecture.backbone
    calibration_images = CALIBRATION_BATCHES * (1 if probed.is_dense else BATCH)
    calibration, _ = sample(arguments.data, "train", calibration_images, probed, model.classes)
    batches, truth = sample(arguments.data, "val", arguments.images, probed, model.classes)
    with torch.no_grad(), quiet():
        builders = pytorch_ways(probed, calibration[0]) if is_transformer else {}
        builders |= onnx_ways(probed, calibration, is_transformer)
        wanted = [name for name in builders if not any(word in name for word in arguments.without)]
        compare({name: builders[name]() for name in wanted}, batches, truth)


if __name__ == "__main__":
    main()
