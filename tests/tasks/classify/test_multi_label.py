"""Several labels an image, from training to every kind of output."""

import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from photos import TAGS, TINY, cli, cli_json, write_photos, write_tagged
from safetensors.torch import save_file
from sklearn import metrics as sk
from toy import records

import foveal
from foveal.labels.labels import Labels
from foveal.metrics.multi_label import MultiLabelCounts, MultiLabelMetric
from foveal.serve.answers import Classification
from foveal.tasks.classify.loss import as_choices, soft_targets, teacher_loss

EXAMPLE = Path(__file__).parents[3] / "examples/run_onnx.py"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_tagged(tmp_path_factory.mktemp("tagged"), 120, noise=30)


@pytest.fixture(scope="module")
def val(data):
    """The labels of each image of val."""
    rows = csv.DictReader((data / "labels.csv").read_text().splitlines())
    return {data / row["path"]: row["label"].split("|") for row in rows if row["split"] == "val"}


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    settings = TINY | {"steps": 60, "val_every": 30, "lr": 0.01, "mixup": 0.2, "class_weights": "sqrt", "ema": 0.8}
    return foveal.train("classify", data, out=tmp_path_factory.mktemp("run"), **settings).folder


def hot(rows):
    return np.array([[tag in row for tag in TAGS] for row in rows])


def test_scores_equal_scikit_learn_s_on_the_predictions(run, data, val, tmp_path, capsys):
    metrics = cli_json(capsys, "eval", run, data)
    assert cli("predict", run, *val, "--out", tmp_path, "--draw") == 0
    cells = {Path(row["path"]): row["label"] for row in csv.DictReader((tmp_path / "predictions.csv").open())}
    results = foveal.load(run).predict(list(val))
    assert [each.label for each in results] == [cells[path] for path in val]
    assert {"", "blue|green"} <= set(cells.values())
    assert {tuple(each.labels) for each in results} == {
        tuple(row["labels"]) for row in json.loads((tmp_path / "predictions.json").read_text())
    }

    truths, given = hot(val.values()), hot(each.labels for each in results)
    chances = np.array([[each.probabilities[tag] for tag in TAGS] for each in results])
    assert 0.8 < metrics["map"] == pytest.approx(sk.average_precision_score(truths, chances))
    assert 0.7 < metrics["f1"] == pytest.approx(sk.f1_score(truths, given, average="macro"))
    assert 1 > metrics["micro_f1"] == pytest.approx(sk.f1_score(truths, given, average="micro"))
    assert metrics["exact_match"] == sk.accuracy_score(truths, given)
    assert metrics["loss"] == pytest.approx(sk.log_loss(truths.ravel(), chances.ravel()), abs=1e-5)

    page = (run / "report.html").read_text()
    wrong = [path for path, own, truth in zip(val, given, truths, strict=True) if (own != truth).any()]
    assert all(f">{path.name}<" in page for path in wrong)
    exact_match = json.loads((run / "result.json").read_text())["best_validation"]["exact_match"]
    assert re.findall(r"\d\.\d{4}", page.partition("Coverage and accuracy")[2])[1] == f"{exact_match:.4f}"
    thresholds = foveal.load(run).predictor.network.module.thresholds / 1000
    assert len(set(thresholds.tolist())) > 1
    assert (given == (chances >= thresholds.numpy())).all()
    assert next(iter(cli_json(capsys, "compare", run)["runs"][0]["scores"])) == "map"


def test_an_exported_file_and_the_server_give_the_same_labels(run, val, tmp_path):
    model = foveal.load(run)
    foveal.export(run, file := tmp_path / "model.onnx")
    paths = list(val)[:12]
    lines = subprocess.run([sys.executable, EXAMPLE, file, *paths], capture_output=True, text=True).stdout.splitlines()
    predictor = foveal.load(file).predictor
    found = predictor([predictor.read(path) for path in paths])
    for wanted, labels, line in zip(model.predict(paths), found, lines, strict=True):
        answer = Classification.of(labels, predictor.description)
        label, confidence = line.partition("\t")[2].removeprefix("unfamiliar: ").split(" ")
        assert (answer.label, answer.labels, label) == (wanted.label, wanted.labels, wanted.label)
        assert [answer.confidence, float(confidence)] == pytest.approx([wanted.confidence] * 2, abs=2e-3)


def test_the_closed_form_head_learns_them_and_goes_on_from_an_earlier_one(data, tmp_path):
    torch.manual_seed(0)
    save_file(timm.create_model("test_resnet").state_dict(), weights := tmp_path / "model.safetensors")
    settings = TINY | {"pretrained": True, "tune_layers": 0, "steps": 1, "class_weights": "balanced"}
    first = foveal.train("classify", data, out=tmp_path / "first", weights=weights, **settings)
    fewer = write_tagged(tmp_path / "fewer", 16, noise=31)
    second = foveal.train("classify", fewer, out=tmp_path / "second", init=first.folder, **settings)
    assert "keep_head = true" in (second.folder / "config.toml").read_text()
    assert records(first.folder)[0]["val"]["f1"] > 0.75
    assert foveal.load(second.folder).evaluate(data)["map"] > 0.8


@pytest.mark.parametrize("distill", ["soft", "hard"])
def test_a_student_learns_them_from_its_teacher_alone(run, data, tmp_path, distill, brief_timing):
    unlabelled = write_photos(tmp_path / "more", {"a": 4, "b": 4})
    settings = TINY | {"steps": 40, "val_every": 40, "lr": 0.01, "hint_weight": 0, "distill_weight": 1}
    student = foveal.distill(run, out=tmp_path / "run", unlabelled=unlabelled, distill=distill, **settings)
    assert student.metrics["map"] > 0.8


def test_a_teacher_of_the_other_kind_is_refused(run, tmp_path):
    single = write_photos(tmp_path / "data", {"red": 5, "blue": 5})
    with pytest.raises(foveal.UsageError, match="gives an image several labels, and this data one"):
        foveal.train("classify", single, out=tmp_path / "run", teacher=run, steps=1, **TINY)


def test_the_teacher_s_loss_is_a_binary_cross_entropy_less_the_teacher_s_own():
    torch.manual_seed(0)
    logits, teacher = torch.randn(2, 6, 4)
    own, least = (F.binary_cross_entropy_with_logits(each / 2, (teacher / 2).sigmoid()) for each in (logits, teacher))
    found = teacher_loss(as_choices(logits), soft_targets(as_choices(teacher), "soft", 2), "soft", 2)
    torch.testing.assert_close(found, 2**2 * 4 * (own - least))


def counts_of(truths, chances):
    half = np.full(chances.shape[1], 0.5)
    return MultiLabelCounts(list(truths), [Labels((1, 1), classes=row, thresholds=half) for row in chances])


def drawn(generator, images, classes):
    """Truths, and probabilities that rank them fairly well but are far too low."""
    truths = generator.random((images, classes)) < 0.2
    return truths, 1 / (1 + np.exp(3 - 2 * truths - generator.normal(size=truths.shape)))


@given(st.integers(0, 1000), st.integers(2, 25))
def test_each_image_is_scored_at_the_thresholds_that_the_others_choose(seed, images):
    truths, chances = drawn(np.random.default_rng(seed), images, 2)
    truths[0], chances = True, chances.round(1)  # which makes ties
    metric = MultiLabelMetric(["a", "b"], chooses_thresholds=True)
    others = (counts_of(np.delete(truths, at, 0), np.delete(chances, at, 0)) for at in range(images))
    scores = metric.score(counts_of(truths, chances))
    given = chances >= [*map(metric.thresholds, others)]
    assert scores["f1"] == pytest.approx(sk.f1_score(truths, given, average="macro"))
    outcomes = metric.scored_outcomes(counts_of(truths, chances))
    assert [each.predicted for each in outcomes] == [np.flatnonzero(row).tolist() for row in given]
    assert scores["map"] == pytest.approx(sk.average_precision_score(truths, chances))


def test_thresholds_from_few_images_help_and_do_not_flatter():
    generator = np.random.default_rng(0)
    few, many = drawn(generator, 40, 200), drawn(generator, 1000, 200)
    metric = MultiLabelMetric(list(map(str, range(200))), chooses_thresholds=True)
    thresholds = metric.thresholds(counts_of(*few))
    at_half, on_new = (sk.f1_score(many[0], many[1] >= each, average="macro") for each in (0.5, thresholds))
    assert on_new > at_half + 0.2
    assert on_new - 0.05 < metric.score(counts_of(*few))["f1"] < on_new + 0.01
