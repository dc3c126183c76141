"""The GPU path: as far as a CPU can stand in for one, and on CUDA where there is one."""

import re
import time

import pytest
import torch
from safetensors.torch import load_file
from toy import Crash, Crashing, Toy, fit, last_bytes, records

import foveal
from foveal.engine.hardware import Hardware, choose_device
from foveal.engine.optimisers import LossScale
from foveal.engine.schedules import ByTime

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
SETTINGS = {"steps": 20, "batch_size": 8, "checkpoint_every": 6, "val_every": 7}


def timeless(run):
    return [{k: v for k, v in each.items() if "seconds" not in k and k != "memory_mb"} for each in records(run)]


def test_reading_results_a_step_late_changes_no_record_and_no_weight(tmp_path, monkeypatch):
    task = {"hazards": True, "poisoned": (3,)}
    prompt = fit(tmp_path / "prompt", Toy(**task), **SETTINGS).folder
    monkeypatch.setattr(Hardware, "steps_ahead", 1)
    with pytest.raises(Crash):
        fit(tmp_path / "late", Crashing(**task, crash_at=16), **SETTINGS)
    late = fit(tmp_path / "late", Toy(**task), **SETTINGS).folder
    assert any("skipped" in each for each in records(late))
    assert timeless(late) == timeless(prompt)
    assert last_bytes(late) == last_bytes(prompt)


@pytest.mark.parametrize("optimizer", ["sgd", "nesterov", "adamw"])
def test_a_skipped_first_step_is_as_if_it_had_not_been(tmp_path, optimizer):
    class Stumbling(Toy):
        def loss(self, model, batch):
            return super().loss(model, batch) * (torch.nan if self.calls == 1 and model.training else 1)

    settings = {"batch_size": 50, "optimizer": optimizer, "schedule": "constant", "warmup": 0}
    fit(tmp_path / "late", Stumbling(), steps=5, **settings)
    fit(tmp_path / "plain", steps=4, **settings)
    torch.testing.assert_close(*(load_file(tmp_path / name / "last.safetensors") for name in ("late", "plain")))


def test_the_loss_scale_halves_down_to_one_and_doubles_after_a_calm():
    scale, finite, yes, no = LossScale(torch.device("cpu"), 4.0), *map(torch.tensor, (1.0, True, False))
    assert not scale.update(torch.tensor(torch.nan), no)
    assert [bool(scale.update(finite, no)) for _ in range(3)] == [True, True, False]
    for _ in range(1003):
        scale.update(finite, yes)
    assert scale.state_dict() == {"value": 2.0, "calm_steps": 3}


class Compilable(Toy):
    def stages(self, model):
        return [foveal.Stage("whole", [foveal.Objective(self.loss)], compilable=[model[0]])]


@pytest.mark.parametrize(
    ("settings", "has_compiler", "compiles"),
    [
        ({"steps": 10}, True, True),
        ({"steps": 9}, True, False),
        ({"steps": 10}, False, False),
        ({"steps": 10, "compile": False}, True, False),
        ({"steps": 3, "compile": True}, False, True),
    ],
)
def test_only_the_training_of_a_long_run_is_compiled(tmp_path, monkeypatch, settings, has_compiler, compiles):
    calls = []
    monkeypatch.setattr(foveal.engine.hardware, "_LEAST_STEPS", 10)
    monkeypatch.setattr(foveal.engine.hardware, "_has_compiler", lambda _: has_compiler)
    monkeypatch.setattr(foveal.engine.hardware, "_failure_on", lambda _: None)
    monkeypatch.setattr(torch, "compile", lambda forward: lambda inputs: calls.append(1) or forward(inputs))
    trainer = foveal.Trainer(Compilable(), foveal.TrainConfig(out=tmp_path, device="cpu", **settings))
    trainer.fit()
    trainer.model(torch.zeros(1, 6))
    assert len(calls) == settings["steps"] * compiles


def test_without_a_compiler_training_goes_on_and_says_so(tmp_path, monkeypatch, capsys):
    def lacking(function):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(torch, "compile", lacking)
    assert fit(tmp_path, steps=2, compile=True).steps == 2
    assert "without it: No working C++ compiler" in capsys.readouterr().err


def test_slow_first_steps_do_not_use_up_the_warm_up():
    times = iter([0, 60, 70, *range(71, 400)])
    pace, progress = ByTime(lambda: next(times), 0.0, 300, 0, slow_steps=2), []
    while pace.progress < 1:
        pace.advance()
        progress.append(pace.progress)
    assert progress[4] < 0.02
    assert len(progress) == 2 + 230


def test_a_stage_changes_its_training_batches_on_the_device(tmp_path):
    class Shifted(Toy):
        def stages(self, model):
            objectives = [foveal.Objective(self.loss)]
            return [foveal.Stage("whole", objectives, on_device=lambda batch: batch | {"index": batch["index"] + 100})]

    fit(tmp_path, task := Shifted(), epochs=1)
    assert sorted(index for batch in task.seen for index in batch) == list(range(100, 150))


@pytest.mark.parametrize(("processes", "expected"), [("1", "mps"), ("2", "cpu")])
def test_an_apple_gpu_is_chosen_for_a_single_process(monkeypatch, processes, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setenv("WORLD_SIZE", processes)
    assert choose_device("auto").type == expected


def test_the_profile_finds_what_is_slow_and_adds_up(tmp_path, capsys):
    class Slow(Toy):
        def collate(self, samples):
            time.sleep(0.05)
            return super().collate(samples)

    fit(tmp_path, Slow(val_samples=0), steps=10, profile=True)
    said = capsys.readouterr().err
    seconds = {name: float(amount) for amount, name in re.findall(r"([\d.]+) s +\d+%  (.+)", said)}
    assert seconds["loading batches"] >= 0.5
    assert {"forward passes", "backward passes", "the optimiser", "saving"} <= seconds.keys()
    assert sum(seconds.values()) == pytest.approx(float(re.search(r"Where the ([\d.]+) s", said)[1]), abs=0.6)


@needs_cuda
@pytest.mark.parametrize("precision", ["fp32", "fp16", "auto"])
def test_on_a_gpu_a_run_with_faults_resumes_bit_identically(tmp_path, precision):
    task, settings = {"hazards": True, "poisoned": (3,)}, SETTINGS | {"device": "cuda", "precision": precision}
    whole = fit(tmp_path / "whole", Toy(**task), **settings).folder
    with pytest.raises(Crash):
        fit(tmp_path / "broken", Crashing(**task, crash_at=16), **settings)
    assert last_bytes(fit(tmp_path / "broken", Toy(**task), **settings).folder) == last_bytes(whole)
    assert all(tensor.isfinite().all() for tensor in load_file(whole / "last.safetensors").values())


@needs_cuda
def test_on_a_gpu_compiled_training_ends_where_the_cpu_does(tmp_path):
    settings = {"steps": 20, "batch_size": 10, "optimizer": "sgd"}
    fit(tmp_path / "gpu", device="cuda", compile=True, **settings)
    fit(tmp_path / "cpu", **settings)
    weights = (load_file(tmp_path / name / "last.safetensors") for name in ("gpu", "cpu"))
    torch.testing.assert_close(*weights, atol=1e-4, rtol=1e-3)


def test_a_slow_first_timing_of_validation_does_not_end_a_run_early():
    now = [0.0]
    pace, retimed_at = ByTime(lambda: now[0], 0.0, 600, 100), []
    while pace.progress < 1:
        now[0] += 1
        pace.advance()
        if pace.retime(lambda: 10):
            retimed_at.append(now[0])
    assert retimed_at == [pytest.approx(150, abs=2)] and now[0] == pytest.approx(590, abs=1)
