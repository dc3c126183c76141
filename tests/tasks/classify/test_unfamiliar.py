"""Images unlike the training data, and what the report says of confidence and of mistakes."""

import csv
import html
import json
import re
import shutil

import numpy as np
import pytest
import timm
import torch
from films import write_video
from hypothesis import given
from hypothesis import strategies as st
from photos import TINY, cli, write_photos
from PIL import Image
from safetensors.torch import save_file
from toy import records

import foveal
from foveal.serve.answers import Classification
from foveal.tasks.classify.familiarity import Familiarity, tempered
from foveal.tasks.classify.task import ClassifyTask

STRANGE = {
    "black": np.zeros((32, 32, 3), np.uint8),
    "noise": np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8),
    "stripes": np.tile(np.arange(32, dtype=np.uint8)[:, None] // 4 % 2 * 255, (32, 1, 3)),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """One image of val is a training image of another class, under a little noise."""
    counts = {f"{split}/{name}": count for split, count in (("train", 20), ("val", 10)) for name in "abc"}
    root = write_photos(tmp_path_factory.mktemp("photos"), counts)
    pixels = np.asarray(Image.open(root / "train/a/7.png")) + np.random.default_rng(0).normal(0, 1, (20, 24, 3))
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / "val/b/copy.png")
    return root


@pytest.fixture(scope="module", params=["frozen", "from scratch"])
def run(request, data, tmp_path_factory):
    folder, settings = tmp_path_factory.mktemp("run"), TINY | {"steps": 40, "val_every": 20, "lr": 0.01}
    if request.param == "frozen":
        torch.manual_seed(0)
        save_file(timm.create_model("test_resnet").state_dict(), weights := folder / "weights.safetensors")
        settings = TINY | {"pretrained": True, "weights": weights, "tune_layers": 0, "steps": 1}
    return foveal.train("classify", data, out=folder / "run", **settings).folder


def test_strange_images_are_marked_and_keep_their_class(run, data):
    model = foveal.load(run)
    results = model.predict(list(STRANGE.values()))
    assert [(each.unfamiliar, each.confidence < 0.74) for each in results] == [(True, True)] * 3
    plain = model.predictor.network.module(torch.tensor(np.stack([*STRANGE.values()])).permute(0, 3, 1, 2))
    assert [each.label for each in results] == [model.classes[at] for at in plain.argmax(1)]
    assert "unfamiliar" in repr(results[0])
    assert np.mean([each.unfamiliar for each in model.predict(data / "val")]) < 0.15


def test_every_output_has_the_mark(run, data, tmp_path):
    Image.fromarray(STRANGE["black"]).save(black := tmp_path / "black.png")
    video = write_video(tmp_path / "dark.mp4", [STRANGE["black"]] * 2)
    own, out = data / "train/a/0.png", tmp_path / "out"
    assert cli("predict", run, black, own, video, "--out", out) == 0
    rows = list(csv.DictReader((out / "predictions.csv").read_text().splitlines()))
    assert list(rows[0]) == ["path", "label", "confidence", "frame", "seconds", "unfamiliar"]
    assert {row["path"]: row["unfamiliar"] for row in rows} == {
        str(black): "true",
        str(own): "false",
        str(video): "true",
    }
    assert sum(row["unfamiliar"] for row in json.loads((out / "predictions.json").read_text())) == 3
    predictor = foveal.load(run).predictor
    assert Classification.of(*predictor([predictor.read(black)]), predictor.description).unfamiliar


def test_label_smoothing_leaves_a_tuned_head_as_sure_as_the_closed_form(tmp_path):
    data = write_photos(tmp_path / "data", {"a": 12, "b": 12})
    settings = {"model": "dinov2-small", "pretrained": False, "blocks": 1, "size": 28, "tune_layers": 0}
    settings |= {"fit_head": True, "label_smoothing": 0.2, "steps": 60, "lr": 1e-3, "val_every": 60}
    run = foveal.train("classify", data, out=tmp_path / "run", **settings).folder
    head, *_, tuned = (each["val"]["loss"] for each in records(run) if "val" in each)
    assert tuned < head + 0.04 < -np.log(0.9), "a label that is smoothed to 0.9 is all that the loss asks for"


def rows_of(page, title):
    table = page.partition(title)[2].partition("</table>")[0]
    rows = (re.findall(r"<td[^>]*>(.*?)</td>", row, re.S) for row in table.split("<tr"))
    return [[html.unescape(cell) for cell in row] for row in rows if row]


def test_the_report_has_coverage_and_each_mistake_with_its_nearest_images(run, data):
    paths = sorted((data / "val").rglob("*.png"))
    results = foveal.load(run).predict(paths)
    is_right = np.array([each.label == path.parent.name for each, path in zip(results, paths, strict=True)])
    page = (run / "report.html").read_text()
    table = rows_of(page, "Coverage and accuracy")
    assert len(table) == 8
    for threshold, coverage, accuracy, *_ in table:
        kept = np.array([each.confidence >= float(threshold) for each in results])
        assert (coverage, accuracy) == (f"{kept.mean():.4f}", f"{is_right[kept].mean():.4f}" if kept.any() else "-")
    mistakes = {row[0]: row for row in rows_of(page, "All mistakes")}
    assert {data / name for name in mistakes} == set(np.array(paths)[~is_right])
    assert mistakes["val/b/copy.png"][-1].startswith("a: train/a/7.png; ")
    assert "1. a: train/a/7.png" in page


def test_a_run_from_before_familiarity_resumes_and_predicts_without_it(data, tmp_path, crash_at, monkeypatch):
    def earlier(self, rung, now=ClassifyTask._architecture):
        return type(own := now(self, rung))(**vars(own) | {"familiarity": None})

    with monkeypatch.context() as patch, crash_at(3):
        patch.setattr(ClassifyTask, "_architecture", earlier)
        foveal.train("classify", data, out=tmp_path / "run", steps=4, checkpoint_every=2, **TINY)
    described = json.loads((path := tmp_path / "run/model.json").read_text())
    del described["architecture"]["familiarity"], described["architecture"]["multi_label"]
    path.write_text(json.dumps(described))
    run = foveal.resume(tmp_path / "run").folder
    assert cli("predict", run, shutil.copy(data / "val/a/0.png", tmp_path), "--out", tmp_path / "out") == 0
    assert (tmp_path / "out/predictions.csv").read_text().splitlines()[0] == "path,label,confidence"
    assert not foveal.load(run).predict([STRANGE["black"]])[0].unfamiliar


@pytest.mark.parametrize(("distinct", "copies"), [(6, 1), (18, 1), (400, 1), (30, 10)])
def test_few_new_images_of_the_same_kind_are_unfamiliar_however_many_were_seen(distinct, copies):
    torch.manual_seed(0)
    mixing = torch.randn(20, 100)

    def draw(count):
        return torch.randn(count, 20) @ mixing + torch.randn(count, 100)

    familiarity = Familiarity(100)
    seen = draw(distinct).repeat(copies, 1) + 0.01 * torch.randn(distinct * copies, 100)
    familiarity.fit(seen, torch.arange(distinct).repeat(copies))
    assert (familiarity(draw(1000)) < 0.5).float().mean() < 0.1
    assert (familiarity(draw(100) + 12 * torch.randn(100)) < 0.5).all()


@pytest.mark.parametrize("images", [1, 2, 9])
def test_identical_or_too_few_images_break_nothing(images):
    familiarity = Familiarity(5)
    familiarity.fit(torch.ones(images, 5), torch.zeros(images))
    assert familiarity(torch.ones(1, 5)).item() == 1
    assert 0 < familiarity(torch.full((1, 5), 1e4)).item() <= 1


@given(st.integers(0, 1000), st.integers(1, 50), st.floats(0.002, 1))
def test_tempering_keeps_the_order_and_bounds_an_unfamiliar_confidence(seed, classes, familiarity):
    logits = 10 * torch.randn(4, classes, generator=torch.Generator().manual_seed(seed))
    found = tempered(logits, torch.full((4,), familiarity))
    assert torch.equal(found.argsort(), logits.argsort())
    assert torch.equal(tempered(logits, torch.ones(4)), logits)
    assert familiarity >= 0.5 or classes == 1 or found.softmax(1).max() < 0.74
