import errno
import hashlib
import io
import os
import re
import signal
import sys
import time

import forked
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from toy import Crash, Crashing, Toy, command, fit, job, last_bytes, records

import foveal

SETTINGS = {"steps": 20, "batch_size": 8, "checkpoint_every": 4, "val_every": 100}


@pytest.fixture
def unfinished(tmp_path):
    """A run that died with checkpoints at steps 8 and 12."""
    with pytest.raises(Crash):
        fit(tmp_path / "run", Crashing(crash_at=15), **SETTINGS)
    return tmp_path / "run"


def checkpoints(run):
    return sorted((run / "checkpoints").iterdir())


def flip(content, position):
    return content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]


DAMAGE = {
    "emptied": lambda content: b"",
    "cut short": lambda content: content[:-100],
    "first bit": lambda content: flip(content, 0),
    "middle bit": lambda content: flip(content, len(content) // 2),
    "last bit": lambda content: flip(content, len(content) - 1),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(tmp_path, unfinished, damage, capsys):
    newest = checkpoints(unfinished)[-1]
    newest.write_bytes(DAMAGE[damage](newest.read_bytes()))
    fit(unfinished, **SETTINGS)
    said = capsys.readouterr().err
    assert f"{newest} is damaged" in said
    assert "Resuming from step 8." in said
    assert last_bytes(unfinished) == last_bytes(fit(tmp_path / "whole", **SETTINGS).folder)
    assert [record["step"] for record in records(unfinished)] == list(range(1, 21))


def test_with_every_checkpoint_damaged_nothing_is_overwritten(unfinished):
    for path in checkpoints(unfinished):
        path.write_bytes(b"no")
    with pytest.raises(foveal.RunFailed, match="Every checkpoint"):
        fit(unfinished, **SETTINGS)
    assert len(checkpoints(unfinished)) == 2


def test_a_checkpoint_from_a_later_foveal_is_refused(unfinished):
    archive = io.BytesIO()
    torch.save({"format": 7}, archive)
    checkpoints(unfinished)[-1].write_bytes(archive.getvalue() + hashlib.sha256(archive.getvalue()).digest())
    with pytest.raises(foveal.UsageError, match=r"format version 7.*Upgrade foveal"):
        fit(unfinished, **SETTINGS)


@pytest.mark.parametrize("name", ["config.toml", "model.json", "data.json"])
def test_a_file_from_a_later_foveal_is_refused(unfinished, name):
    text = (unfinished / name).read_text()
    (unfinished / name).write_text(re.sub(r'(format =|"format":) \d', r"\1 7", text))
    with pytest.raises(foveal.UsageError, match=f"{name} has format version 7"):
        fit(unfinished, **SETTINGS)


@pytest.mark.parametrize("writes_that_succeed", range(0, 22, 3))
def test_a_full_disk_ends_the_run_and_leaves_it_whole(tmp_path, unfinished, monkeypatch, writes_that_succeed):
    room, sync = iter(range(writes_that_succeed)), os.fsync

    def filling(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", filling)
        with pytest.raises(foveal.RunFailed, match="The disk is full"):
            fit(unfinished, **SETTINGS)
    assert not list(unfinished.rglob("*.partial"))
    fit(unfinished, **SETTINGS)
    assert last_bytes(unfinished) == last_bytes(fit(tmp_path / "whole", **SETTINGS).folder)
    assert [record["step"] for record in records(unfinished)] == list(range(1, 21))


def test_a_second_process_is_refused_and_a_killed_one_leaves_no_lock(tmp_path):
    task = {"signal_at": [5, signal.SIGSTOP, 0, tmp_path / "stopped"]}
    holder = forked.Popen([sys.executable, *command(job(tmp_path / "run", task, **SETTINGS))])
    try:
        while not (tmp_path / "stopped").exists():
            assert holder.poll() is None
            time.sleep(0.05)
        with pytest.raises(foveal.UsageError, match="in use by another foveal process"):
            fit(tmp_path / "run", **SETTINGS)
    finally:
        holder.kill()
        holder.wait()
    assert fit(tmp_path / "run", **SETTINGS).steps == 20


def test_a_batch_that_is_not_finite_changes_nothing_and_is_named(tmp_path, capsys):
    class Watched(Toy):
        def stages(self, model):
            self.states = []
            return [foveal.Stage("whole", [foveal.Objective(self.loss)])]

        def loss(self, model, batch):
            if model.training:
                self.states.append({name: tensor.clone() for name, tensor in model.state_dict().items()})
            return super().loss(model, batch)

    task = Watched(hazards=True, poisoned=(7,))
    fit(tmp_path, task, epochs=2, batch_size=10)
    skipped = [record for record in records(tmp_path) if "skipped" in record]
    assert len(skipped) == 2
    assert all("point-7" in record["skipped"] and record["loss"] is None for record in skipped)
    for step, (before, after) in enumerate(zip(task.states, task.states[1:], strict=False), start=1):
        is_unchanged = all(torch.equal(before[name], after[name]) for name in before)
        assert is_unchanged == (step in [record["step"] for record in skipped])
    assert "point-7" in capsys.readouterr().err
    assert "point-7" in (tmp_path / "train.log").read_text()


def test_a_gradient_that_is_not_finite_is_skipped_though_the_loss_is(tmp_path):
    class Root(Toy):
        def loss(self, model, batch):
            kink = (model(batch["x"]) * 0).sqrt().sum() if self.calls == 2 else 0
            return super().loss(model, batch) + kink

    fit(tmp_path, Root(), steps=5)
    assert [record["step"] for record in records(tmp_path) if "skipped" in record] == [3]
    assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / "last.safetensors").values())


def test_a_streak_of_them_stops_the_run_with_advice(tmp_path):
    with pytest.raises(foveal.RunFailed, match=r"10 steps in a row(?s:.*)lower --lr"):
        fit(tmp_path, Toy(poisoned=range(50)), steps=100)


def test_an_overflow_of_the_loss_scale_is_no_fault(tmp_path):
    class Steep(Toy):
        def loss(self, model, batch):
            return 1000 * super().loss(model, batch)

    run = fit(tmp_path, Steep(), steps=80, lr=0.03, precision="fp16")
    assert records(tmp_path)[0]["grad_norm"] is None
    assert not any("skipped" in record for record in records(tmp_path))
    assert run.metrics["loss"] < records(tmp_path)[0]["loss"] / 5


def test_running_out_of_memory_splits_the_batch_and_goes_on(tmp_path, capsys):
    settings = {"steps": 10, "batch_size": 16, "optimizer": "sgd"}
    task = Toy(fits=5)
    fit(tmp_path / "small", task, **settings)
    fit(tmp_path / "large", **settings)
    assert max(map(len, task.seen)) <= 5
    assert "Out of memory" in capsys.readouterr().err
    torch.testing.assert_close(*(load_file(tmp_path / name / "last.safetensors") for name in ("small", "large")))


def test_running_out_of_memory_on_one_sample_is_a_clear_failure(tmp_path):
    with pytest.raises(foveal.RunFailed, match="ran out of memory"):
        fit(tmp_path, Toy(fits=0), steps=1)


def test_state_that_could_not_be_resumed_is_refused_at_once(tmp_path):
    task = Toy()
    task.weight = np.float64(1)
    with pytest.raises(TypeError, match="holds a float64"):
        fit(tmp_path, task, steps=1)
