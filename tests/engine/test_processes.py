import json
import signal

import forked
import pytest
import torch
from safetensors.torch import load_file
from toy import Crash, Crashing, Toy, command, fit, free_port, job, last_bytes, launch, records, torchrun

SGD = {"steps": 20, "batch_size": 10, "optimizer": "sgd", "lr": 0.05, "checkpoint_every": 4}
HAZARDS = {"steps": 24, "batch_size": 7, "ema": 0.9, "checkpoint_every": 5}
TASKS = {
    "plain": {"val_samples": 101},
    "masked": {"masked": True, "val_samples": 1},
    "poisoned": {"poisoned": [7]},
}


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    """Runs on two processes, made in one launch since starting them takes longer than training."""
    root = tmp_path_factory.mktemp("two")
    with pytest.raises(Crash):
        fit(root / "begun alone", Crashing(crash_at=10), **SGD)
    jobs = [job(root / name, task, **SGD) for name, task in TASKS.items()]
    jobs += [
        job(root / "begun alone", **SGD),
        job(root / "hazards", {"hazards": True}, **HAZARDS),
        job(root / "tiny batches", {"hazards": True, "samples": 7}, steps=8, batch_size=3),
        job(root / "timed", minutes=0.05),
    ]
    launch([*torchrun(2), *command(*jobs)])
    return root


def assert_same_weights(first, second):
    weights = [load_file(run / "last.safetensors") for run in (first, second)]
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", TASKS)
def test_processes_and_accumulation_only_divide_the_batch(two, tmp_path, name):
    alone = fit(tmp_path / "alone", Toy(**TASKS[name]), **SGD)
    accumulated = fit(tmp_path / "accumulated", Toy(**TASKS[name]), accumulate=3, **SGD)
    assert_same_weights(alone.folder, two / name)
    assert_same_weights(alone.folder, accumulated.folder)

    metrics = json.loads((two / name / "result.json").read_text())["metrics"]
    assert metrics == pytest.approx(alone.metrics, abs=1e-5)
    assert metrics["samples"] == Toy(**TASKS[name]).val_samples
    for together, single in zip(records(two / name), records(alone.folder), strict=True):
        assert together["loss"] == pytest.approx(single["loss"], abs=1e-4)
        assert together.get("skipped") == single.get("skipped")


def test_a_run_resumes_on_another_number_of_processes(two):
    assert "Resuming from step 8." in (two / "begun alone" / "train.log").read_text()
    assert_same_weights(two / "begun alone", two / "plain")


def test_batch_norm_never_gets_a_single_sample(two):
    assert len(records(two / "tiny batches")) == 8


def test_processes_end_a_timed_run_together(two):
    assert records(two / "timed")[-1]["progress"] == 1


def test_torchrun_brings_a_run_back_when_a_rank_dies(two, tmp_path):
    task = {"hazards": True, "signal_at": [13, signal.SIGKILL, 1, tmp_path / "fired"]}
    arguments = [*torchrun(2, "--max-restarts=2"), *command(job(tmp_path / "run", task, **HAZARDS))]
    result = launch(arguments, start=forked.launcher)
    assert "Resuming from step" in result.stderr
    assert last_bytes(tmp_path / "run") == last_bytes(two / "hazards")


def test_two_nodes_stop_together_and_resume(two, tmp_path):
    task = {"hazards": True, "signal_at": [13, signal.SIGTERM, 1, tmp_path / "fired"]}

    def on_both_nodes():
        port = free_port()
        # The second node sees another, empty disk: only the first touches the run folder.
        outs = [tmp_path / "run", tmp_path / "elsewhere"]
        nodes = [
            forked.launcher(
                [*torchrun(1, "--nnodes=2", f"--node-rank={node}", port=port), *command(job(out, task, **HAZARDS))]
            )
            for node, out in enumerate(outs)
        ]
        return [node.wait(timeout=300) for node in nodes]

    assert 0 not in on_both_nodes()
    assert "Stopped and saved at step 13." in (tmp_path / "run" / "train.log").read_text()
    assert on_both_nodes() == [0, 0]
    assert last_bytes(tmp_path / "run") == last_bytes(two / "hazards")
    assert not (tmp_path / "elsewhere").exists()
