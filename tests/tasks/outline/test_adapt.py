import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps
from safetensors.torch import load_file
from toy import last_bytes, records

import foveal
from foveal.report.reporter import Reporter
from foveal.workflows import adapt


@pytest.fixture(scope="module")
def negatives(shapes, tmp_path_factory):
    """A new domain: dark shapes on a light ground."""
    folder = shutil.copytree(shapes, tmp_path_factory.mktemp("new") / "negatives")
    for path in folder.rglob("*.png"):
        ImageOps.invert(Image.open(path)).save(path)
    return folder


def test_it_learns_a_new_domain_and_replay_keeps_more_of_the_old(outline_run, shapes, negatives, tmp_path):
    run = foveal.adapt(outline_run, negatives, out=tmp_path / "with", objects=80, replay_share=0.3)
    forgetful = foveal.adapt(outline_run, negatives, out=tmp_path / "without", objects=80, replay_share=0)
    before, after, without = (foveal.load(each) for each in (outline_run, run.folder, forgetful.folder))
    assert after.evaluate(negatives)["iou"] > before.evaluate(negatives)["iou"] + 0.1
    assert after.evaluate(shapes, "train")["iou"] > without.evaluate(shapes, "train")["iou"] + 0.05

    rounds = [record for record in records(run.folder) if "objects" in record]
    assert [record["objects"] for record in rounds] == list(range(10, 81, 10))
    assert rounds[0]["iou"] == rounds[0]["frozen_iou"], "the first objects are scored before any learning"
    assert np.mean([record["iou"] - record["frozen_iou"] for record in rounds[-3:]]) > 0.1
    assert ">frozen</text>" in run.report.read_text()


def test_the_guard_keeps_the_old_weights_when_the_new_are_worse(outline_run, shapes, tmp_path):
    foveal.adapt(outline_run, shapes, out=tmp_path, objects=20, lr=5.0)
    assert [record["guard"]["taken"] for record in records(tmp_path) if "guard" in record] == [False, False]
    old, new = (load_file(run / "model.safetensors") for run in (outline_run, tmp_path))
    assert all(old[name].equal(new[name]) for name in old)


def test_it_resumes_bit_identically(outline_run, negatives, tmp_path, crash_at, monkeypatch):
    monkeypatch.setattr(adapt, "_CHECKPOINT_SECONDS", 0)
    settings = {"objects": 16, "round": 4, "steps_per_object": 0.5}
    whole = foveal.adapt(outline_run, negatives, out=tmp_path / "whole", **settings)
    with crash_at(6):
        foveal.adapt(outline_run, negatives, out=tmp_path / "broken", **settings)
    resumed = foveal.resume(tmp_path / "broken")
    assert last_bytes(resumed.folder) == last_bytes(whole.folder) != last_bytes(outline_run)
    assert [each.get("iou") for each in records(resumed.folder)] == [each.get("iou") for each in records(whole.folder)]
    assert foveal.adapt(outline_run, negatives, out=tmp_path / "broken", **settings) == resumed


def test_it_is_saved_when_an_image_vanishes_and_refused_once_it_is_back(outline_run, shapes, tmp_path, monkeypatch):
    data, run = shutil.copytree(shapes, tmp_path / "data"), tmp_path / "run"
    (images,) = {path.parent for path in data.rglob("*.png") if "train" in str(path.relative_to(data))}
    first, *others = sorted(images.glob("*.png"))
    first.rename(tmp_path / first.name)
    settings = {"objects": 8, "round": 4, "steps_per_object": 0.25}

    def record_and_move(self, entry, record=Reporter.record):
        record(self, entry)
        for path in others:
            path.rename(tmp_path / path.name)

    with monkeypatch.context() as patch, pytest.raises(foveal.UsageError, match=r"(?s)cannot be read.*saved"):
        patch.setattr(Reporter, "record", record_and_move)
        foveal.adapt(outline_run, data, out=run, **settings)
    for path in others:
        (tmp_path / path.name).rename(path)
    assert foveal.resume(run).steps == 2
    assert "Resuming after 4 objects" in (run / "train.log").read_text()

    (tmp_path / first.name).rename(first)
    with pytest.raises(foveal.UsageError, match=rf"(?s)1 added \(\S*{first.name}\).*foveal adapt "):
        foveal.adapt(outline_run, data, out=run, **settings)


def test_val_is_never_learned_from(outline_run, negatives, tmp_path):
    other = shutil.copytree(negatives, tmp_path / "other")
    labels = json.loads((other / "annotations/instances_val.json").read_text())
    labels["annotations"] = labels["annotations"][:3]
    (other / "annotations/instances_val.json").write_text(json.dumps(labels))
    runs = [
        foveal.adapt(outline_run, data, out=tmp_path / f"{data.name}-run", objects=6) for data in (negatives, other)
    ]
    assert last_bytes(runs[0].folder) == last_bytes(runs[1].folder)


def test_damaged_replay_is_named(outline_run, shapes, tmp_path):
    run = shutil.copytree(outline_run, tmp_path / "run")
    (run / "replay.crops").write_bytes((run / "replay.crops").read_bytes()[:-9])
    with pytest.raises(foveal.UsageError, match=r"replay\.crops is damaged"):
        foveal.adapt(run, shapes, out=tmp_path / "new")
