import dataclasses
import os
import random
import signal
import sys

import forked
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy import Crash, Crashing, Points, Toy, command, fit, job, last_bytes, launch, records

import foveal

SETTINGS = {"steps": 40, "batch_size": 8, "lr": 0.03, "checkpoint_every": 3, "val_every": 4, "threads": 1}
VARIANTS = {
    "plain": {},
    "ema": {"ema": 0.9, "keep_every": 10, "keep_best": ("loss",)},
    "plateau": {"schedule": "plateau", "patience": 1, "optimizer": "nesterov", "lr": 0.3},
    "loss scaler": {"precision": "fp16", "clip": 0},
    "workers and accumulation": {"workers": 2, "accumulate": 2},
}


def stable(record):
    return {key: value for key, value in record.items() if "seconds" not in key and key != "memory_mb"}


def weights_files(run):
    return {str(path.relative_to(run)): path.read_bytes() for path in run.rglob("*.safetensors")}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_run_that_crashes_again_and_again_ends_as_an_unbroken_one(tmp_path, variant):
    settings = SETTINGS | VARIANTS[variant]
    whole = fit(tmp_path / "whole", Toy(hazards=True), **settings)
    for calls in (2, 9, 4, 14):
        with pytest.raises(Crash):
            fit(tmp_path / "broken", Crashing(hazards=True, crash_at=calls), **settings)
    broken = fit(tmp_path / "broken", Toy(hazards=True), **settings)

    assert weights_files(broken.folder) == weights_files(whole.folder)
    assert broken.metrics == whole.metrics
    assert list(map(stable, records(broken.folder))) == list(map(stable, records(whole.folder)))
    board = EventAccumulator(str(broken.folder / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("train/loss")] == list(range(1, 41))
    assert len(list((broken.folder / "checkpoints").iterdir())) == 2


def test_workers_do_not_change_the_weights(tmp_path):
    runs = [fit(tmp_path / str(workers), Toy(hazards=True), workers=workers, **SETTINGS) for workers in (0, 2)]
    assert last_bytes(runs[0].folder) == last_bytes(runs[1].folder)


def test_a_sample_s_draws_are_its_own_even_when_few_samples_draw(tmp_path):
    class Rare(Points):
        def __getitem__(self, index):
            return super().__getitem__(index) | {"draw": random.random() if index == 123 else 0.0}

    class Watched(Toy):
        def train_data(self):
            return Rare(400)

        def loss(self, model, batch):
            draws.extend(draw for draw in batch.get("draw", ()) if draw)
            return super().loss(model, batch)

    draws = []
    for batch_size in (8, 400):
        fit(tmp_path / str(batch_size), Watched(), epochs=2, batch_size=batch_size)
    assert draws[:2] == draws[2:]
    assert draws[0] != draws[1]


def test_the_seed_changes_the_weights(tmp_path):
    runs = [fit(tmp_path / str(seed), seed=seed, steps=2) for seed in (0, 1)]
    assert last_bytes(runs[0].folder) != last_bytes(runs[1].folder)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_real_signal_loses_nothing(tmp_path, number):
    task = {"hazards": True, "signal_at": [17, number, 0, tmp_path / "fired"]}
    arguments = [sys.executable, *command(job(tmp_path / "run", task, workers=2, **SETTINGS))]
    stopped = launch(arguments, expect=-number if number == signal.SIGKILL else 128 + number, start=forked.Popen)
    if number != signal.SIGKILL:
        assert "Stopped and saved at step 17. To go on, run the same program again." in stopped.stderr
        assert "Traceback" not in stopped.stderr
    fit(tmp_path / "run", Toy(hazards=True), **SETTINGS)
    assert last_bytes(tmp_path / "run") == last_bytes(fit(tmp_path / "whole", Toy(hazards=True), **SETTINGS).folder)


@dataclasses.dataclass
class Vanishing(Points):
    """Its files are gone once `is_gone` says so."""

    is_gone: object = None

    def __getitem__(self, index):
        if self.is_gone():
            raise FileNotFoundError(self.name_of(index))
        return super().__getitem__(index)


@pytest.mark.parametrize(("split", "step"), [("train", 17), ("val", 20), ("val", 40)])
def test_a_failure_to_read_saves_the_run_which_then_ends_as_an_unbroken_one(tmp_path, split, step):
    settings = SETTINGS | VARIANTS["ema"] | {"checkpoint_every": 1000}
    task = Toy(hazards=True)
    points = getattr(task, f"{split}_data")()
    setattr(task, f"{split}_data", lambda: Vanishing(**vars(points), is_gone=lambda: task.calls >= step))
    with pytest.raises(FileNotFoundError, match=f"The run is saved at step {step}. To go on"):
        fit(tmp_path / "broken", task, **settings)
    broken = fit(tmp_path / "broken", again := Toy(hazards=True), **settings)
    whole = fit(tmp_path / "whole", Toy(hazards=True), **settings)

    assert again.calls == 40 - step
    assert weights_files(broken.folder) == weights_files(whole.folder)
    assert (broken.metrics, broken.intervals) == (whole.metrics, whole.intervals)
    assert list(map(stable, records(broken.folder))) == list(map(stable, records(whole.folder)))


def test_a_run_whose_terminal_closes_is_saved(tmp_path):
    task = {"signal_at": [17, signal.SIGSTOP, 0, tmp_path / "fired"]}
    window, terminal = os.openpty()
    arguments = [sys.executable, *command(job(tmp_path / "run", task, workers=0, **SETTINGS | {"val_every": 100}))]
    with forked.Popen(arguments, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        os.waitpid(process.pid, os.WUNTRACED)
        os.close(window)  # from now on, every write to the terminal fails
        process.send_signal(signal.SIGHUP)
        process.send_signal(signal.SIGCONT)
    assert process.returncode == 128 + signal.SIGHUP
    fit(tmp_path / "run", again := Toy(), **SETTINGS | {"val_every": 100})
    assert again.calls == 40 - 17


def test_checkpoints_are_also_written_by_time(tmp_path, capsys):
    settings = {"steps": 30, "val_every": 100, "checkpoint_seconds": 1e-6}
    with pytest.raises(Crash):
        fit(tmp_path, Crashing(crash_at=20), **settings)
    fit(tmp_path, **settings)
    assert "Resuming from step 19." in capsys.readouterr().err


def test_a_minutes_run_completes_its_schedule_with_the_time_that_it_had_left(tmp_path):
    settings = {"minutes": 0.08, "checkpoint_every": 5, "lr": 0.01}
    with pytest.raises(Crash):
        fit(tmp_path, Crashing(crash_at=12), **settings)
    fit(tmp_path, **settings)
    history = records(tmp_path)
    assert [each["step"] for each in history] == list(range(1, len(history) + 1))
    for key in ("seconds", "progress"):
        assert [each[key] for each in history] == sorted(each[key] for each in history)
    assert history[-1]["progress"] == 1
    assert "val" in history[-1]


def test_a_finished_run_is_left_as_it_is(tmp_path, capsys):
    first = fit(tmp_path, steps=3)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert fit(tmp_path, steps=3, workers=1) == first
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before
    assert "--init" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [({"lr": 0.5}, "--lr is 0.5 and was 0.001"), ({"batch_size": None}, "--batch-size is unset and was 8")],
)
def test_other_settings_are_refused(tmp_path, change, message):
    fit(tmp_path, steps=3, batch_size=8)
    with pytest.raises(foveal.UsageError, match=message):
        fit(tmp_path, **{"steps": 3, "batch_size": 8, **change})


def test_files_that_are_no_run_are_not_overwritten(tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    with pytest.raises(foveal.UsageError, match=r"is not a run but holds model\.safetensors"):
        fit(tmp_path, steps=1)
    assert (tmp_path / "model.safetensors").read_text() == "mine"
