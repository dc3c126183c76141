"""The reported score, against models whose true score is known."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from photos import TINY_FLAGS, cli_json, cli_result, write_photos
from safetensors.torch import load_file
from scipy import stats
from toy import Toy, fit

from foveal.engine.estimate import Contest, Validation
from foveal.tasks import TASKS


@dataclass
class Guessing(Toy):
    """In each validation it is right on a new random choice of samples, each with the chance `truth`."""

    seed: int = 0
    truth: float = 0.5
    metric = "top1"

    def __post_init__(self):
        super().__post_init__()
        self.generator = np.random.default_rng(self.seed)
        self.validated({})

    def val_data(self):
        return torch.arange(self.val_samples)

    def validated(self, metrics):
        self.is_right = self.generator.random(self.val_samples) < self.truth

    def count(self, model, batch, samples):
        return {"top1": int(self.is_right[batch.numpy()].sum())}

    def score(self, counts):
        return {"top1": counts["top1"] / counts["samples"]}


def test_picking_among_guesses_gains_nothing(tmp_path):
    runs = [fit(tmp_path / str(seed), Guessing(val_samples=20, seed=seed), steps=20, val_every=1) for seed in range(8)]
    assert np.mean([run.metrics["top1"] for run in runs]) == pytest.approx(0.5, abs=0.1)
    assert np.mean([run.best_validation["top1"] for run in runs]) > 0.65
    assert sum(low < 0.5 < high for low, high in (run.intervals["top1"] for run in runs)) >= 7


def test_one_validation_is_reported_as_it_is_with_about_a_binomial_interval(tmp_path):
    run = fit(tmp_path, Guessing(val_samples=500, truth=0.8), steps=1)
    assert run.metrics == run.best_validation
    exact = stats.binomtest(round(500 * run.metrics["top1"]), 500).proportion_ci()
    assert run.intervals["top1"] == pytest.approx(list(exact), abs=0.02)


def simulated(generator, truths, samples=40):
    """The errors of the best validation and of the reported score, whether the interval holds, and its width."""
    contest, best, parts = Contest(), (-1, 0), np.arange(samples) % 10
    hardness = generator.normal(size=samples)  # what one set of weights gets wrong, the next tends to as well
    for truth in truths:
        is_right = (hardness + generator.normal(size=samples)) / 2**0.5 < stats.norm.ppf(truth)
        score, without = is_right.mean(), [{"top1": is_right[parts != part].mean()} for part in range(10)]
        contest.add(Validation.of({"top1": score}, without, [samples // 10] * 10, "top1", ()), score > best[0])
        best = (score, truth) if score > best[0] else best
    estimate, (score, truth) = contest.estimate(), best
    low, high = estimate.intervals["top1"]
    return score - truth, estimate.metrics["top1"] - truth, low <= truth <= high, high - low


@pytest.mark.parametrize("truths", [[0.5] * 10, np.linspace(0.6, 0.85, 10)], ids=["at chance", "learning"])
def test_the_score_is_unbiased_and_its_interval_holds_the_truth(truths):
    generator = np.random.default_rng(0)
    flattery, bias, coverage, width = np.mean([simulated(generator, truths) for _ in range(150)], axis=0)
    assert flattery > 0.03
    assert abs(bias) < 0.02
    assert coverage >= 0.92
    assert width < 0.45


def test_the_summary_the_result_and_the_report_agree(tmp_path, capsys):
    data, run = write_photos(tmp_path / "data", {"a/same": 50, "b/same": 50}), tmp_path / "run"  # labels say nothing
    flags = ["--steps", 12, "--val-every", 1, "--batch-size", 4, "--lr", 0.03, *TINY_FLAGS]
    _, summary, _ = cli_result(capsys, "train", "classify", data, "--out", run, *flags)
    result = json.loads((run / "result.json").read_text())
    score, (low, high) = result["metrics"]["top1"], result["intervals"]["top1"]
    assert low < score < result["best_validation"]["top1"] == cli_json(capsys, "eval", run, data)["top1"] < high
    for text in (summary, (run / "report.html").read_text()):
        assert f"{score:.4f}" in text
        assert f"{low:.4f} to {high:.4f}" in text


def test_the_summary_shows_each_class_s_own_score(tmp_path, capsys):
    TASKS["segment"].demo_data.load()(tmp_path / "data", images=6, side=64)
    arguments = ["train", "segment", tmp_path / "data", "--out", tmp_path / "run", "--steps", 1, *TINY_FLAGS]
    _, summary, _ = cli_result(capsys, *arguments)
    per_class = cli_json(capsys, "eval", tmp_path / "run", tmp_path / "data")["per_class"]
    scored = {name: each["iou"] for name, each in per_class.items() if each["iou"] is not None}
    assert len(scored) > 1
    for name, iou in scored.items():
        assert float(re.search(rf"^\W*{name}\W+(\S+)", summary, re.MULTILINE)[1]) == pytest.approx(iou, abs=1e-4)


def test_a_run_of_format_1_reports_the_weights_that_it_ships(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "stored/1/unfinished", folder := tmp_path / "run")
    earlier = (folder / "model.safetensors").read_bytes()
    settings = {"steps": 20, "batch_size": 8, "checkpoint_every": 4, "val_every": 6, "ema": 0.9}
    run = fit(folder, task := Toy(hazards=True), **settings)
    (model := task.build_model().eval()).load_state_dict(load_file(folder / "model.safetensors"))
    with torch.no_grad():
        loss = task.loss(model, task.collate([task.val_data()[at] for at in range(task.val_samples)])).item()
    assert run.intervals["loss"][0] < run.best_validation["loss"] == pytest.approx(loss)
    assert (folder / "snapshots/best-before-step-000012.safetensors").read_bytes() == earlier

    (folder / "result.json").write_text(json.dumps({"format": 1, "steps": 20, "metrics": {"loss": 2.0}}))
    finished = fit(folder, task, **settings)
    assert (finished.metrics, finished.intervals, finished.best_validation) == ({"loss": 2.0}, {}, {"loss": 2.0})
