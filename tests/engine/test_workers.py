"""Data workers: under each start method, and with errors, signals and a trainer that dies."""

import contextlib
import multiprocessing
import os
import select
import signal
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import forked
import pytest
import torch
from toy import Points, Toy, fit, last_bytes, launch

import foveal
from foveal.base.images import read_file

UNGUARDED = """
import multiprocessing, os, resource, signal, sys
from dataclasses import dataclass
import torch, foveal
from foveal.base.process import set_up_own_process

set_up_own_process()
print("the program runs")
os.setsid()
multiprocessing.set_start_method("forkserver", force=True)
resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
torch.manual_seed(0)
ROWS = [row for _ in range(1200) for row in torch.randn(4, 16).bfloat16().T]
SCALE = torch.ones(()).share_memory_()

@dataclass
class Batch:
    x: torch.Tensor

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        assert bool(torch.utils.data.get_worker_info()) == bool(workers)
        return ROWS[index] + SCALE * torch.randn(4)

class Mine(foveal.Task):
    calls = 0

    def build_model(self):
        return torch.nn.Linear(4, 1)

    def train_data(self):
        return Rows()

    def collate(self, samples):
        return Batch(torch.stack(samples))

    def loss(self, model, batch):
        assert type(batch) is Batch
        self.calls += 1
        if workers and self.calls == 3:
            os.killpg(0, signal.SIGHUP)
        return model(batch.x).square().mean()

for out, workers in (("alone", 0), ("helped", 1), ("helped", 0)):
    config = foveal.TrainConfig(out=f"{sys.argv[1]}/{out}", steps=5, workers=workers, device="cpu")
    try:
        foveal.Trainer(Mine(), config).fit()
    except KeyboardInterrupt:
        print("it stops")
"""

STUCK = """
import time, torch
from foveal.engine.hardware import Hardware
from foveal.engine.loading import Loader

class Stuck:
    def __getitem__(self, index):
        print("loading", flush=True)
        time.sleep(600)

next(Loader(Stuck(), list).in_order(range(9), 1, Hardware(torch.device("cpu"), workers=2)))
"""


@dataclass
class Loading(Toy):
    """Calls `before(index)` before each training sample is loaded."""

    before: object = None

    def train_data(self):
        before = self.before

        class Hooked(Points):
            def __getitem__(self, index):
                before(index)
                return super().__getitem__(index)

        return Hooked(self.samples)


@pytest.fixture(autouse=True)
def no_worker_is_left():
    yield
    left = multiprocessing.active_children()
    for worker in left:
        worker.kill()
    assert not left


def test_unforked_workers_get_many_tensors_without_running_the_program_and_outlive_its_terminal(tmp_path):
    (script := tmp_path / "script.py").write_text(UNGUARDED)
    result = launch([sys.executable, script, tmp_path])
    assert result.stdout == "the program runs\nit stops\n"
    assert "Resuming from step 3." in result.stderr and "Traceback" not in result.stderr
    assert last_bytes(tmp_path / "alone") == last_bytes(tmp_path / "helped")


def test_data_that_does_not_pickle_trains_alike_without_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "spawn")
    lock = threading.Lock()
    with pytest.warns(UserWarning, match="without workers.*lock"):
        fit(tmp_path / "locked", Loading(before=lambda _: lock.locked()), steps=3, workers=1)
    assert last_bytes(tmp_path / "locked") == last_bytes(fit(tmp_path / "plain", steps=3).folder)


def test_a_mistake_that_a_worker_finds_is_the_same_error_as_without_workers(tmp_path):
    task, errors = Loading(before=lambda _: read_file(Path("deleted.png"))), []
    for workers in (0, 2):
        with pytest.raises(foveal.UsageError, match=r"^deleted\.png cannot be read") as caught:
            fit(tmp_path / str(workers), task, steps=3, workers=workers)
        errors.append((str(caught.value), type(caught.value.__cause__), vars(caught.value.__cause__)))
    assert errors[0] == errors[1]


def test_an_error_in_a_worker_ends_the_workers_while_its_traceback_lives(tmp_path):
    with pytest.raises(ZeroDivisionError) as caught:
        fit(tmp_path, Loading(before=lambda _: 1 / 0), steps=3, workers=2)
    assert caught.tb and not multiprocessing.active_children()


def test_a_batch_that_cannot_be_sent_back_is_an_error(tmp_path):
    class Locking(Toy):
        def collate(self, samples):
            return threading.Lock()

    with pytest.raises(TypeError, match="cannot pickle"):
        fit(tmp_path, Locking(), steps=3, workers=1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_workers_outlive_a_signal_to_stop_from_their_start_on(tmp_path, monkeypatch, number):
    def signalled(*arguments, loop=torch.utils.data._utils.worker._worker_loop):
        os.kill(os.getpid(), number)
        loop(*arguments)

    monkeypatch.setattr(torch.utils.data._utils.worker, "_worker_loop", signalled)
    task = Loading(before=lambda _: os.kill(os.getpid(), number))
    assert fit(tmp_path, task, steps=3, workers=1).steps == 3


def test_busy_workers_end_with_a_killed_trainer():
    with forked.Popen([sys.executable, "-c", STUCK], stdout=subprocess.PIPE, start_new_session=True) as trainer:
        try:
            assert trainer.stdout.readline()
            trainer.kill()
            pipe = trainer.stdout.fileno()  # it ends when the last process that holds it has
            while (is_ready := select.select([pipe], [], [], 60)[0]) and os.read(pipe, 100):
                pass
            assert is_ready
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(trainer.pid, signal.SIGKILL)
