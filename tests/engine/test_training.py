import math
import runpy
import sys
import time
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn
from toy import Points, Toy, fit, records

import foveal
from foveal.engine.loading import Sampler

EXAMPLES = Path(__file__).parents[2] / "examples"


class Kept(Toy):
    """Remembers the weights that it started from."""

    def stages(self, model):
        self.first = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        return super().stages(model)


REFERENCES = {
    "sgd": lambda groups: torch.optim.SGD(groups, lr=0.05, momentum=0.9),
    "nesterov": lambda groups: torch.optim.SGD(groups, lr=0.05, momentum=0.9, nesterov=True),
    "adam": lambda groups: torch.optim.Adam(groups, lr=0.05),
    "adamw": lambda groups: torch.optim.AdamW(groups, lr=0.05),
}


@pytest.mark.parametrize("optimizer", REFERENCES)
def test_the_steps_and_the_average_are_those_of_a_plain_loop(tmp_path, optimizer):
    task = Kept(val_samples=0)
    settings = {"lr": 0.05, "weight_decay": 0.1, "clip": 0.5, "schedule": "constant", "warmup": 0, "ema": 0.4}
    fit(tmp_path, task, steps=12, batch_size=8, optimizer=optimizer, **settings)

    model = task.build_model()
    model.load_state_dict(task.first)
    weights, biases = ([getattr(model[at], kind) for at in (0, 2)] for kind in ("weight", "bias"))
    optimiser = REFERENCES[optimizer]([{"params": weights, "weight_decay": 0.1}, {"params": biases, "weight_decay": 0}])
    average = dict(task.first)
    for step, indices in enumerate(task.seen, start=1):
        optimiser.zero_grad()
        Toy().loss(model, torch.utils.data.default_collate([Points(50)[index] for index in indices])).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimiser.step()
        decay = min(0.4, (1 + step) / (10 + step))
        average = {name: decay * average[name] + (1 - decay) * now for name, now in model.state_dict().items()}
    torch.testing.assert_close(load_file(tmp_path / "last.safetensors"), dict(model.state_dict()))
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), average)


@pytest.mark.parametrize(
    ("schedule", "closed_form"),
    [
        ("cosine", lambda p: (1 + math.cos(math.pi * p)) / 2),
        ("poly", lambda p: (1 - p) ** 0.9),
        ("step", lambda p: 1 if p < 0.6 else 0.1 if p < 0.85 else 0.01),
        ("exponential", lambda p: 0.01**p),
        ("constant", lambda p: 1),
    ],
)
def test_schedules_warm_up_and_then_follow_their_form(tmp_path, schedule, closed_form):
    fit(tmp_path, steps=20, lr=0.1, warmup=0.2, schedule=schedule)
    expected = [(step + 0.5) / 4 for step in range(4)] + [closed_form((step + 0.5) / 16) for step in range(16)]
    assert [record["lr"] / 0.1 for record in records(tmp_path)] == pytest.approx(expected)


class Scripted(Toy):
    metric = "score"

    def __init__(self, scores, losses):
        super().__init__()
        self.results = list(zip(scores, losses, strict=True))

    def score(self, counts):
        return dict(zip(("score", "loss"), self.results[0], strict=True))

    def validated(self, metrics):
        del self.results[0]


def test_plateau_halves_the_rate_and_snapshots_follow_their_metrics(tmp_path):
    task = Scripted(scores=[1, 3, 2, 2, 2, 2, 2], losses=[9, 8, 7, 1, 5, 5, 5])
    settings = {"schedule": "plateau", "warmup": 0, "lr": 0.08, "keep_best": ["loss"]}
    run = fit(tmp_path, task, steps=7, val_every=1, keep_every=1, **settings)
    assert [record["lr"] for record in records(tmp_path)] == [0.08] * 4 + [0.04] * 2 + [0.02]
    assert run.metrics["score"] == 3
    for name, step in {"model": 2, "snapshots/best-loss": 4, "last": 7}.items():
        periodic = tmp_path / "snapshots" / f"step-{step:06d}.safetensors"
        assert (tmp_path / f"{name}.safetensors").read_bytes() == periodic.read_bytes()


def test_stages_share_the_budget_and_freeze_what_they_do_not_train(tmp_path):
    task = Kept(hazards=True)
    fit(tmp_path, task, steps=8, keep_every=2)
    assert [record["stage"] for record in records(tmp_path)] == ["head"] * 2 + ["whole"] * 6
    after_head = load_file(tmp_path / "snapshots" / "step-000002.safetensors")
    assert {name for name in after_head if not torch.equal(after_head[name], task.first[name])} == {
        "4.weight",
        "4.bias",
    }


def test_under_epochs_validation_counts_in_epochs(tmp_path):
    fit(tmp_path, epochs=5, batch_size=10, val_every=2, val_samples=4)
    assert {r["step"]: r["val"]["samples"] for r in records(tmp_path) if "val" in r} == {10: 4, 20: 4, 25: 4}


def test_a_budget_below_one_pass_says_so(tmp_path, capsys):
    fit(tmp_path, steps=1)
    assert "before one pass" in capsys.readouterr().err


@given(st.integers(1, 200), st.integers(1, 64), st.integers(0, 2**32))
def test_every_epoch_sees_every_sample_once_and_no_batch_is_a_lone_leftover(samples, batch_size, seed):
    sampler = Sampler(samples, batch_size, seed)
    batches = [sampler.batch(sampler.steps_per_epoch + step) for step in range(sampler.steps_per_epoch)]
    assert {epoch for epoch, _ in batches} == {1}
    assert sorted(index for _, batch in batches for index in batch) == list(range(samples))
    assert all(min(2, samples, batch_size) <= len(batch) <= max(3, batch_size) for _, batch in batches)


@pytest.mark.parametrize("kind", ["run", "safetensors", "pth", "wrapped pth"])
def test_a_warm_start_loads_what_matches_and_lists_the_rest(tmp_path, kind, capsys):
    source = fit(tmp_path / "source", steps=2).folder
    stored = load_file(source / "model.safetensors")
    if kind != "run":
        stored = {**stored, "2.weight": torch.zeros(5, 16), "extra": torch.zeros(1)}
        source = tmp_path / f"weights.{kind.split()[-1]}"
        wrapped = {"state_dict": {f"module.model.{name}": value for name, value in stored.items()}, "epoch": 3}
        (save_file if kind == "safetensors" else torch.save)(wrapped if kind == "wrapped pth" else stored, source)
    task = Kept()
    fit(tmp_path / "next", task, steps=1, init=source, seed=5)
    assert torch.equal(task.first["0.weight"], stored["0.weight"])
    if kind != "run":
        said = capsys.readouterr().err
        assert "Left as they were: 2.weight." in said
        assert "extra" in said


def test_a_warm_start_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"weight": Payload()}, tmp_path / "bad.pth")
    with pytest.raises(foveal.UsageError, match="holds more than weights"):
        fit(tmp_path / "run", steps=1, init=tmp_path / "bad.pth")
    assert not (tmp_path / "ran").exists()
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("name", "metric", "at_most"), [("denoise", "loss", 0.05), ("gan", "radius_error", 0.25)])
def test_the_examples_learn(tmp_path, monkeypatch, name, metric, at_most):
    monkeypatch.setattr(sys, "argv", [name, str(tmp_path)])
    assert runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")["run"].metrics[metric] < at_most


@pytest.mark.parametrize("stalled_call", [1, 2])
def test_one_stall_does_not_cost_a_timed_run_its_validations_or_its_steps(tmp_path, monkeypatch, stalled_call):
    spent, counted = [0.0], []

    class Stalling(Toy):
        def loss(self, model, batch):
            spent[0] += 0.5 * torch.is_grad_enabled()
            return super().loss(model, batch)

        def count(self, model, batch, samples):
            counted.append(samples)
            spent[0] += 3 if len(counted) == stalled_call else 0.01 * samples
            return super().count(model, batch, samples)

    monkeypatch.setattr(time, "monotonic", lambda: spent[0])
    history = records(fit(tmp_path, Stalling(), minutes=1, batch_size=10).folder)
    assert len(history) > 100 and sum("val" in record for record in history) > 5
