"""What every registered task must do. A new task needs only its row in `TINY`."""

import dataclasses
import itertools
import json
import pickle
import shutil
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import forked
import pytest
import torch
from photos import write_tagged
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from toy import last_bytes, launch, records, torchrun

import foveal
from foveal.datasets.generated import write_harbours
from foveal.engine.loading import Loader, Request
from foveal.engine.step import Stepper
from foveal.nn.inference import TorchNetwork
from foveal.tasks import TASKS


@dataclass
class Tiny:
    data: dict
    """Arguments of the task's `demo.write_data`."""
    settings: dict
    steps_to_overfit: int
    overfitted: float
    hazards: dict = field(default_factory=dict)
    """Settings that add randomness or state."""
    write: Callable | None = None
    """What writes its data, if not the demo."""
    metric: str | None = None


TINY = {
    "classify": Tiny(
        data={"images": 20, "side": 32},
        settings={"model": "test_resnet", "size": 32, "crop": 1.0, "lr": 0.01},
        steps_to_overfit=60,
        overfitted=1.0,
        hazards={"mixup": 0.5, "cutmix": 1.0, "randaugment": 5, "erase": 0.5, "crop": 0.5},
    ),
    "detect": Tiny(
        data={"images": 5, "side": 64},
        settings={"model": "test_resnet", "zoom": 1, "colour": 0, "mosaic": 0},
        steps_to_overfit=100,
        overfitted=0.7,
        hazards={"zoom": 1.5, "colour": 0.3, "mosaic": 0.5},
    ),
    "keypoints": Tiny(
        data={"images": 5, "side": 64},
        settings={"model": "test_resnet", "zoom": 1, "colour": 0, "rotate": 0, "width": 48, "batch_size": 3},
        steps_to_overfit=100,
        overfitted=0.7,
        hazards={"zoom": 1.5, "colour": 0.3, "mosaic": 0.5, "rotate": 90},
    ),
    "segment": Tiny(
        data={"images": 6, "side": 64},
        settings={"model": "hrnet_w18_small", "zoom": 1, "colour": 0, "lr": 0.01},
        steps_to_overfit=70,
        overfitted=0.7,
        hazards={"zoom": 1.5, "colour": 0.3, "crop_size": 32},
    ),
    "instances": Tiny(
        data={"images": 5, "side": 64},
        settings={"model": "test_resnet", "zoom": 1, "colour": 0, "mosaic": 0, "lr": 0.01},
        steps_to_overfit=200,
        overfitted=0.5,
        hazards={"zoom": 1.5, "colour": 0.3, "mosaic": 0.5},
    ),
    "outline": Tiny(
        data={"images": 6, "side": 96},
        settings={"model": "test_resnet", "size": 64, "looseness": 0},
        steps_to_overfit=60,
        overfitted=0.88,
        hazards={"looseness": 0.02},
    ),
    "register": Tiny(
        data={"rooms": 2, "scans": 3, "points": 2000},
        settings={"cells": 400, "width": 8, "saliency_after": 0, "val_samples": 100},
        steps_to_overfit=120,
        overfitted=0.15,
    ),
}
COMMON = {"device": "cpu", "precision": "fp32"}
for name in TINY.keys() - {"register"}:
    TINY[name].settings |= {"pretrained": False, "flip": False}
    TINY[name].hazards |= {"flip": True}
TINY["classify-multi-label"] = dataclasses.replace(TINY["classify"], write=write_tagged, metric="map", overfitted=0.99)
TINY["detect-rotated"] = dataclasses.replace(TINY["detect"], write=write_harbours, overfitted=0.6)


@pytest.fixture(scope="module", params=dict.fromkeys([*TASKS, *TINY]))
def case(request):
    return request.param


@pytest.fixture(scope="module")
def task(case):
    return case.partition("-")[0]


@pytest.fixture(scope="module")
def tiny(case, task):
    return dataclasses.replace(TINY[case], metric=TINY[case].metric or TASKS[task].scoring.load().metric)


@pytest.fixture(scope="module")
def data(task, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp(task)
    (tiny.write or TASKS[task].demo_data.load())(folder, **tiny.data)
    return folder


@pytest.fixture(scope="module")
def trained(task, tiny, data, tmp_path_factory):
    """A run whose model is its last step's, and the network as it was in memory then."""
    built = TASKS[task].task_on(data)
    settings = COMMON | tiny.settings | {"steps": tiny.steps_to_overfit, "val_every": 10**6}
    trainer = foveal.Trainer(built, TASKS[task].config(out=tmp_path_factory.mktemp("run"), **settings))
    return trainer.fit(), trainer.model


def flat(metrics):
    tables = {key: table for key, table in metrics.items() if key in ("per_class", "per_point")}
    cells = {
        (name, key): value for table in tables.values() for name, row in table.items() for key, value in row.items()
    }
    return {key: value for key, value in metrics.items() if key not in tables} | cells


def test_it_overfits_a_tiny_set(task, tiny, data, trained):
    metrics = foveal.load(trained[0].folder).evaluate(data, "train")
    assert metrics[tiny.metric] >= tiny.overfitted


def test_it_resumes_bit_identically_with_any_workers(task, tiny, data, tmp_path, crash_at):
    settings = COMMON | tiny.settings | tiny.hazards | {"ema": 0.9}
    settings |= {"steps": 9, "batch_size": 3, "checkpoint_every": 4, "val_every": 6}
    whole = foveal.train(task, data, out=tmp_path / "whole", **settings)
    with crash_at(5):
        foveal.train(task, data, out=tmp_path / "broken", **settings)
    resumed = foveal.resume(tmp_path / "broken", workers=2)
    assert last_bytes(resumed.folder) == last_bytes(whole.folder)
    assert resumed.metrics == whole.metrics


def test_workers_that_are_not_forked_can_be_sent_its_data(task, tiny, data, tmp_path):
    built = TASKS[task].task_on(data)
    foveal.Trainer(built, TASKS[task].config(out=tmp_path, steps=1, **COMMON | tiny.settings)).fit()
    for dataset in (built.train_data(), built.val_data()):
        (part,) = pickle.loads(pickle.dumps(Loader(dataset, built.collate)))[Request(0, [[0, len(dataset) - 1]])]
        assert part.samples == 2


def test_it_trains_in_bf16(task, tiny, data, tmp_path):
    settings = COMMON | tiny.settings | {"precision": "bf16", "steps": 2, "batch_size": 2}
    history = records(foveal.train(task, data, out=tmp_path, **settings).folder)
    assert [record["loss"] > 0 and "skipped" not in record for record in history] == [True, True]


class HostReads(TorchDispatchMode):
    """Notes each operation that would make the host wait for a GPU, and the line of foveal's that called it."""

    def __init__(self):
        super().__init__()
        self.lines = set()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name = operation.overloadpacket.__name__
        is_masked = name.startswith("index") and any(
            getattr(each, "dtype", None) == torch.bool for each in tree_leaves(arguments[1:2])
        )
        if is_masked or name in ("_local_scalar_dense", "nonzero", "masked_select", "equal") or "unique" in name:
            own = [frame for frame in traceback.extract_stack() if "foveal" in Path(frame.filename).parts]
            self.lines.add(own[-1].line)
        return operation(*arguments, **options or {})


def test_its_loss_never_waits_for_the_device(task, tiny, data, tmp_path):
    built, reads = TASKS[task].task_on(data), HostReads()

    def watched(model, batch, loss=built.loss):
        with reads:
            return loss(model, batch)

    built.loss = watched
    foveal.Trainer(built, TASKS[task].config(out=tmp_path, steps=2, **COMMON | tiny.settings)).fit()
    assert not {line for line in reads.lines if "one_hot" not in line}  # which checks its range only on a CPU


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_on_a_gpu_it_overfits_without_a_wait_and_scores_as_on_the_cpu(task, tiny, data, tmp_path, monkeypatch):
    def strict(self, *arguments, step=Stepper.step, calls=itertools.count()):  # noqa: B008
        torch.cuda.set_sync_debug_mode("error" if next(calls) >= 2 else "default")
        try:
            return step(self, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Stepper, "step", strict)
    metric = tiny.metric
    run = foveal.train(task, data, out=tmp_path, device="cuda", steps=2 * tiny.steps_to_overfit, **tiny.settings)
    on_gpu, on_cpu = (foveal.load(run.folder, device).evaluate(data, "train")[metric] for device in ("cuda", "cpu"))
    assert on_gpu >= tiny.overfitted
    assert on_gpu == pytest.approx(on_cpu, abs=0.03)


def test_its_metrics_are_the_same_for_any_batch_size_and_process_count(data, trained):
    model = foveal.load(trained[0].folder)
    expected = pytest.approx(flat(model.evaluate(data, "all", batch_size=1)), abs=1e-5)
    assert flat(model.evaluate(data, "all", batch_size=7)) == expected
    command = [*torchrun(2), "-m", "foveal", "eval", trained[0].folder, data, "--split", "all", "--json"]
    assert flat(json.loads(launch(command, start=forked.launcher).stdout)) == expected


def test_two_files_alone_predict_as_the_trained_network_did(data, trained, tmp_path):
    run, network = trained
    for name in ("model.json", "model.safetensors"):
        shutil.copy(run.folder / name, tmp_path)
    loaded, in_memory = foveal.load(tmp_path), foveal.load(run.folder)
    in_memory.predictor = dataclasses.replace(in_memory.predictor, network=TorchNetwork(network.eval()))
    inputs = sorted(data.rglob("*.png"))[:3] or [tuple(sorted(data.rglob("*.ply"))[:2])]
    with torch.no_grad():
        assert loaded.predict(inputs) == in_memory.predict(inputs)
    assert pickle.loads(pickle.dumps(loaded)).predict(inputs) == loaded.predict(inputs)
    found, reported = flat(loaded.evaluate(data)), flat(run.metrics)
    if "map" in reported:  # a run scores each image at thresholds that were chosen without it
        found, reported = ({key: each[key] for key in ("map", "loss")} for each in (found, reported))
    assert found == pytest.approx(reported, abs=1e-5)
