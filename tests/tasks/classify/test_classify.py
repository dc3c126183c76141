import csv
import json
import shutil
import tomllib
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from photos import TINY, TINY_FLAGS, cli, cli_json, write_photos
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn import metrics as sk
from sklearn.linear_model import Ridge
from toy import last_bytes, records

import foveal
from foveal.recipe.task import class_weights
from foveal.tasks.classify.loss import label_loss, mix, soft_targets, teacher_loss
from foveal.tasks.classify.model import Head
from foveal.tasks.classify.probe import fit_head

CLASSES = ["<b>", "=1+1", "a b", "c", "d", "e", "été"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """`c` has no validation images, and `b only` has nothing else."""
    counts = {f"train/{name}": 9 for name in CLASSES} | {f"val/{name}": 5 for name in CLASSES if name != "c"}
    return write_photos(tmp_path_factory.mktemp("my photos é"), counts | {"val/b only": 2, "test/d": 3})


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return foveal.train("classify", data, out=tmp_path_factory.mktemp("run"), epochs=12, **TINY).folder


def test_metrics_equal_scikit_learn_s_on_the_predictions(run, data, tmp_path, capsys):
    metrics = cli_json(capsys, "eval", run, data)
    assert cli("predict", run, data / "val", "--out", tmp_path) == 0
    rows = list(csv.DictReader((tmp_path / "predictions.csv").read_text().splitlines()))
    truths, labels = [Path(row["path"]).parent.name for row in rows], [row["label"].lstrip("'") for row in rows]
    assert metrics["samples"] == len(rows) == 32
    assert 0.3 < metrics["top1"] == sk.accuracy_score(truths, labels) < 1
    names = list(metrics["per_class"])
    expected = sk.precision_recall_fscore_support(truths, labels, labels=names, zero_division=0)
    for key, values in zip(("precision", "recall", "f1", "support"), expected, strict=True):
        assert [metrics["per_class"][name][key] for name in names] == pytest.approx(values)

    tops = [
        [each["label"] for each in entry["top5"]] for entry in json.loads((tmp_path / "predictions.json").read_text())
    ]
    assert metrics["top5"] == np.mean([truth in top for truth, top in zip(truths, tops, strict=True)])
    results = foveal.load(run).predict([row["path"] for row in rows])
    chances = [result.probabilities[truth] for truth, result in zip(truths, results, strict=True) if truth in CLASSES]
    assert metrics["loss"] == pytest.approx(-np.log(chances).mean(), abs=1e-5)


def test_classes_missing_from_a_split_shift_nothing_and_are_reported(run):
    assert foveal.load(run).classes == CLASSES
    log = (run / "train.log").read_text()
    assert "in val cannot be scored (1): c." in log
    assert "in train cannot be learned (1): b only. Their images count as wrong." in log


def test_class_names_stay_text(run, data, tmp_path):
    page = (run / "report.html").read_text()
    assert "&lt;b&gt;" in page
    assert "<th><b>" not in page and "<td><b>" not in page
    assert "data:image/jpeg" in page and "<svg" in page and "http" not in page.replace("base64", " ").split("<img")[0]
    assert cli("predict", run, data / "train/=1+1", "--out", tmp_path, "--draw") == 0
    assert ",'=1+1," in (tmp_path / "predictions.csv").read_text()
    assert ",=" not in (tmp_path / "predictions.csv").read_text()
    assert "=1+1" in {entry["label"] for entry in json.loads((tmp_path / "predictions.json").read_text())}
    assert len(list((tmp_path / "overlays").iterdir())) == 9


def test_predict_takes_paths_images_and_arrays_and_skips_broken_files(run, data, tmp_path, capsys):
    model, path = foveal.load(run), data / "val/d/0.png"
    first, *others = (
        model.predict([each])[0]
        for each in (path, str(path), path.read_bytes(), Image.open(path), np.asarray(Image.open(path)))
    )
    assert others == [first] * 4
    (tmp_path / "empty.jpg").touch()
    assert (
        cli("predict", run, path, tmp_path / "empty.jpg", data / "val/e/0.png", "--out", tmp_path / "out", "--draw")
        == 0
    )
    assert "empty.jpg cannot be read" in capsys.readouterr().err
    assert sorted(each.name for each in (tmp_path / "out/overlays").iterdir()) == ["0-2.jpg", "0.jpg"]


def test_eval_scores_the_split_that_is_meant(run, data, tmp_path):
    model = foveal.load(run)
    assert model.evaluate(data, "test")["samples"] == 3
    assert model.evaluate(data / "val")["samples"] == 32
    own = foveal.train("classify", data / "train", out=tmp_path / "run", steps=1, **TINY)
    moved = shutil.copytree(data / "train", tmp_path / "moved")
    assert foveal.load(own.folder).evaluate(moved)["samples"] == own.metrics["samples"] == 14


def test_a_run_s_config_repeats_it(run, data, tmp_path):
    assert cli("train", "classify", data, "--config", run / "config.toml", "--out", tmp_path) == 0
    assert last_bytes(tmp_path) == last_bytes(run)


def test_init_keeps_the_architecture_and_the_head_of_a_run(run, data, tmp_path):
    foveal.train("classify", data, out=tmp_path, init=run, steps=1, lr=1e-9)
    before, after = load_file(run / "model.safetensors"), load_file(tmp_path / "last.safetensors")
    torch.testing.assert_close(before["heads.0.linear.weight"], after["heads.0.linear.weight"])


@pytest.mark.parametrize(("images", "batch_size"), [(9, 4), (7, 7), (3, 32), (3, 1)])
def test_awkward_batches_train_with_every_augmentation(tmp_path, images, batch_size):
    data = write_photos(tmp_path / "data", {"train/a": images - 1, "train/b": 1, "val/a": 1})
    settings = {"mixup": 0.4, "cutmix": 1.0, "randaugment": 9, "erase": 0.5, "class_weights": "balanced"}
    run = foveal.train("classify", data, out=tmp_path / "run", epochs=2, batch_size=batch_size, **settings, **TINY)
    assert run.metrics["top5"] == 1
    assert sum(record["samples"] for record in records(run.folder)) == 2 * images


@pytest.mark.parametrize(("model", "distill"), [("test_resnet", "soft"), ("deit_tiny_distilled_patch16_224", "hard")])
def test_a_student_learns_from_its_teacher(run, data, tmp_path, model, distill, brief_timing):
    subset = write_photos(tmp_path / "data", {"e": 15, "a b": 15})  # other indices than the teacher's
    settings = TINY | {
        "model": model,
        "hint_weight": 0,
        "size": 48 if distill == "soft" else 32,
        "lr": 3e-3 if distill == "soft" else 2e-4,
    }
    student = foveal.train(
        "classify", subset, out=tmp_path / "run", steps=24, teacher=run, distill=distill, distill_weight=1, **settings
    )
    assert all(record["terms"]["labels"] == 0 for record in records(student.folder))
    assert student.metrics["top1"] == 1
    assert ("heads.1.linear.weight" in load_file(student.folder / "model.safetensors")) == (distill == "hard")


@pytest.fixture
def weights(tmp_path):
    (tmp_path / "weights").mkdir()
    torch.manual_seed(0)
    save_file(timm.create_model("test_resnet").state_dict(), tmp_path / "weights/model.safetensors")
    return tmp_path / "weights"


def test_fine_tuning_never_ends_worse_than_the_head(data, weights, tmp_path):
    settings = TINY | {"pretrained": True, "weights": weights, "lr": 5.0}
    run = foveal.train("classify", data, out=tmp_path / "run", steps=4, **settings)
    head, *_, last = records(run.folder)
    assert last["val"]["top1"] < head["val"]["top1"] == foveal.load(run.folder).evaluate(data)["top1"]
    saved = load_file(run.folder / "model.safetensors")["backbone.conv1.0.weight"]
    assert torch.equal(saved, load_file(weights / "model.safetensors")["conv1.0.weight"])


def test_layer_decay_slows_the_early_layers(data, weights, tmp_path):
    settings = TINY | {"pretrained": True, "weights": weights, "weight_decay": 0, "schedule": "constant"}
    foveal.train("classify", data, out=tmp_path / "run", steps=1, lr=0.01, layer_decay=0.5, **settings)
    before, after = load_file(weights / "model.safetensors"), load_file(tmp_path / "run/last.safetensors")
    # Adam's first step moves each weight by its rate.
    moves = [
        (after[f"backbone.{name}"] - before[name]).abs().max()
        for name in ("layer3.0.downsample.1.weight", "layer4.0.downsample.1.weight")
    ]
    assert moves == pytest.approx([0.005, 0.01], rel=0.01)


def test_weights_that_cannot_be_had_stop_the_run_and_say_how_to_go_on(data, tmp_path, monkeypatch, capsys):
    def offline(*_, revision):
        raise ConnectionError("no network")

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, revision: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    assert cli("train", "classify", data, "--out", tmp_path / "run") == 2
    said = capsys.readouterr().err
    assert "no network" in said and "--weights" in said and "--no-pretrained" in said
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("prefix", ["backbone.", "other"])
def test_weights_that_do_not_fit_are_refused(data, weights, tmp_path, prefix):
    stored = load_file(weights / "model.safetensors")
    save_file({prefix + name: tensor for name, tensor in stored.items()}, tmp_path / "wrong.safetensors")
    with pytest.raises(foveal.UsageError, match="does not hold the weights of test_resnet"):
        foveal.train(
            "classify", data, out=tmp_path / "run", model="test_resnet", weights=tmp_path / "wrong.safetensors"
        )


def test_a_frozen_backbone_refits_the_head_of_an_earlier_run_to_corrected_labels(tmp_path):
    data = write_photos(tmp_path / "data", {"a": 10, "b": 10})
    settings = {"model": "dinov2-small", "pretrained": False, "blocks": 1, "size": 28, "steps": 2}
    first = foveal.train("classify", data, out=tmp_path / "first", fit_head=True, **settings)
    for old, new in ("at", "ba", "tb"):
        (data / old).rename(data / new)
    second = foveal.train("classify", data, out=tmp_path / "second", init=first.folder, steps=2)
    assert first.metrics["top1"] == second.metrics["top1"] == 1


def test_an_unfinished_run_follows_its_data_but_takes_no_other(tmp_path, crash_at):
    data = write_photos(tmp_path / "data", {"a": 6, "b": 6})
    settings = TINY | {"out": tmp_path / "run", "steps": 4, "checkpoint_every": 1}
    with crash_at(3):
        foveal.train("classify", data, **settings)
    with pytest.raises(foveal.UsageError, match="is other data"):
        foveal.train("classify", write_photos(tmp_path / "other", {"a": 6, "b": 6}, seed=1), **settings)
    assert foveal.train("classify", data.rename(tmp_path / "moved"), **settings).steps == 4
    assert foveal.resume(tmp_path / "run").steps == 4


def test_data_that_changed_is_named_before_the_run_goes_on(tmp_path, crash_at, capsys):
    data = write_photos(tmp_path / "data", {"train/a": 6, "train/b": 6, "val/a": 2})
    arguments = [
        "train",
        "classify",
        data,
        "--out",
        tmp_path / "run",
        "--steps",
        6,
        "--checkpoint-every",
        2,
        *TINY_FLAGS,
    ]
    with crash_at(5):
        cli(*arguments)
    write_photos(data, {"train/new": 1})
    assert cli(*arguments) == 2
    assert "classes would not be" in capsys.readouterr().err
    shutil.rmtree(data / "train/new")
    write_photos(data, {"train/a": 1}, seed=1)
    (data / "train/b/5.png").rename(data / "train/b/6.png")
    assert cli("resume", tmp_path / "run") == 0
    before = capsys.readouterr().err.partition("Resuming from step 4")[0]
    assert "1 changed (train/a/0.png); 1 added (train/b/6.png); 1 removed (train/b/5.png)" in before


def test_the_defaults_learn_real_images_and_resume_from_cached_features(dinov2, real_data, tmp_path, crash_at):
    data, settings = real_data("eurosat"), {"max_images": 300, "size": 56, "steps": 6, "checkpoint_every": 2}
    whole = foveal.train("classify", data, out=tmp_path / "whole", **settings)
    assert whole.metrics["top1"] > 0.8
    assert tomllib.loads((whole.folder / "config.toml").read_text())["model"] == "facebook/dinov2-small"
    with crash_at(5):
        foveal.train("classify", data, out=tmp_path / "broken", **settings)
    min((tmp_path / "broken/cache").iterdir()).write_bytes(b"damaged")
    assert last_bytes(foveal.resume(tmp_path / "broken").folder) == last_bytes(whole.folder)


@pytest.mark.parametrize("max_images", [None, 600], ids=["the check is cut short", "the features are"])
def test_a_short_budget_trains_on_a_sample_and_says_so(weights, tmp_path, capsys, max_images):
    big = write_photos(tmp_path / "data", {"a": 300, "b": 300})
    settings = {"minutes": 1e-4, "model": "test_resnet", "weights": weights, "max_images": max_images}
    run = foveal.train("classify", big, out=tmp_path / "run", **settings)
    assert "too short for one pass" in capsys.readouterr().err
    assert "The model has not seen all of its training data." in run.verdict.summary
    assert run.metrics["top1"] > 0.8


@pytest.mark.parametrize("shape", [(40, 100), (200, 20)])
def test_the_head_is_a_ridge_regression(shape):
    torch.manual_seed(0)
    labels, weights = torch.arange(shape[0]) % 3, torch.rand(shape[0]) + 0.5
    features = torch.randn(shape) + F.one_hot(labels, shape[1])
    head = Head(shape[1], 3)
    fit_head(head, features, labels, weights)
    scaled = ((features - head.mean) / head.std / shape[1] ** 0.5).numpy()
    fits = [
        Ridge(a).fit(scaled, F.one_hot(labels), weights / weights.mean()).predict(scaled)
        for a in (0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)
    ]
    logits = head(features).detach()
    assert any(np.allclose(logits / logits.sum(1, keepdim=True), fit, atol=1e-4) for fit in fits)


@given(st.integers(1, 7), st.sampled_from([(1.0, 0.0), (0.0, 1.0), (0.2, 1.0)]), st.integers(0, 1000))
def test_mixed_targets_are_the_shares_of_the_mixed_images(batch, alphas, seed):
    np.random.seed(seed)
    values = torch.arange(batch).float()
    images, targets = mix(values.view(-1, 1, 1, 1).repeat(1, 3, 9, 7), torch.eye(batch), *alphas)
    torch.testing.assert_close(images.mean((1, 2, 3)), targets @ values)


def test_losses_equal_their_definitions():
    torch.manual_seed(0)
    logits, teacher, labels = torch.randn(6, 4), torch.randn(6, 4), torch.tensor([0, 0, 0, 1, 2, 3])
    one_hot, weights = F.one_hot(labels).float(), class_weights(labels.bincount(), "balanced")
    assert weights.tolist() == pytest.approx([0.5, 1.5, 1.5, 1.5])
    torch.testing.assert_close(label_loss(logits, one_hot, 0.1), F.cross_entropy(logits, labels, label_smoothing=0.1))
    torch.testing.assert_close(label_loss(logits, one_hot * weights, 0), F.cross_entropy(logits, labels, weights))
    p, q = (teacher / 2).softmax(1), (logits / 2).softmax(1)
    torch.testing.assert_close(
        teacher_loss(logits, soft_targets(teacher, "soft", 2), "soft", 2), 4 * (p * (p / q).log()).sum(1).mean()
    )
    chosen = logits.log_softmax(1)[range(6), teacher.argmax(1)]
    torch.testing.assert_close(teacher_loss(logits, soft_targets(teacher, "hard", 2), "hard", 2), -chosen.mean())
