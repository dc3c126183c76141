import random
import subprocess
import sys
import time

import forked
import pytest
from photos import TINY_FLAGS, cli, write_photos
from toy import last_bytes, launch, records

from foveal.tasks import TASKS


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("data"), {"a": 15, "b": 15})


def test_help_imports_nothing_heavy():
    program = "import sys, atexit; atexit.register(lambda: print(*sys.modules)); import foveal.cli.main as m; m.main()"
    words = launch([sys.executable, "-c", program, "train", "classify", "--help"]).stdout.split()
    assert "--batch-size" in words
    assert not {"torch", "numpy", "pydantic"} & set(words)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian classify DATA", 'Did you mean "train"?'),
        ("train clasify DATA --out OUT", 'Did you mean "classify"?'),
        ("train classify DATA --out OUT --epoch 2", "Did you mean --epochs?"),
        ("train classify DATA --out OUT --batchsize=2", "Did you mean --batch-size?"),
        ("train classify DATA --out OUT --epochs 1.5", "--epochs takes a whole number, not '1.5'"),
        ("train classify DATA --out OUT --epochs [/bold]", "not '[/bold]'"),
        ("train classify DATA --out OUT --[red]x", "--[red]x"),
        ("train classify DATA --out=", "--out is empty"),
        ("train", "needs a task: classify, detect, keypoints"),
        ("predict nowhere DATA --ou OUT", "Did you mean --out?"),
        ("eval DATA DATA --batch-size 1.5", "--batch-size"),
        ("train classify DATA --out OUT --schedule cosin", 'Did you mean "cosine"?'),
        ("train classify DATA --out OUT --model resnt18", "Did you mean resnet18?"),
        ("train classify DATA --out OUT --epochs 2 --minutes 1", "each a budget"),
        ("train classify DATA --out OUT --epochs 0", "--epochs must be at least 1"),
        ("train classify DATA --out OUT --minutes nan", "--minutes must be a finite number"),
        ("train classify DATA --out OUT --lr fast", "--lr"),
        ("train classify DATA --out OUT --device gpu", "--device is auto"),
        ("train classify DATA --out OUT --init nowhere", "does not exist"),
        ("train classify DATA --out OUT --weights nowhere", "neither a file nor a folder"),
        ("train classify DATA", "--out is needed"),
        ("train classify DATA --out DATA/run", "inside the data folder"),
        ("train classify nowhere --out OUT", "nowhere does not exist"),
        ("resume DATA", "has no config.toml"),
        ("eval DATA DATA", "has no model.json"),
        ("predict nowhere DATA --out OUT", "nowhere is not a folder"),
    ],
)
def test_a_mistake_exits_2_with_its_fix_and_leaves_nothing(data, tmp_path, capsys, arguments, message):
    words = [word.replace("DATA", str(data)).replace("OUT", str(tmp_path / "run")) for word in arguments.split()]
    assert cli(*words) == 2
    out, err = capsys.readouterr()
    assert not out and message in err.partition("error: ")[2]
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [("batchsize = 4", "Did you mean batch_size?"), ('lr = "0.1"', "--lr takes a number"), ("lr = ", "not valid TOML")],
)
def test_a_mistake_in_a_config_names_the_file(data, tmp_path, capsys, text, message):
    (tmp_path / "mine.toml").write_text(text)
    assert cli("train", "classify", data, "--out", tmp_path / "run", "--config", tmp_path / "mine.toml") == 2
    said = capsys.readouterr().err
    assert message in said and "mine.toml" in said


def test_flags_override_a_config_saved_on_windows(data, tmp_path, capsys):
    (tmp_path / "mine.toml").write_text("epochs = 50\r\nbatch-size = 6\r\n", encoding="utf-8-sig")
    arguments = ["--out", tmp_path / "run", "--config", tmp_path / "mine.toml", "--steps", 2, *TINY_FLAGS]
    assert cli("train", "classify", data, *arguments) == 0
    assert [record["samples"] for record in records(tmp_path / "run")] == [6, 6]
    assert "foveal eval" in capsys.readouterr().out


def test_a_run_that_diverges_exits_1(data, tmp_path, capsys):
    assert cli("train", "classify", data, "--out", tmp_path, "--steps", 50, "--lr", 1e30, *TINY_FLAGS) == 1
    assert "lower --lr" in capsys.readouterr().err


@pytest.mark.parametrize("task", TASKS)
def test_the_demo_trains_and_says_where_its_report_is(task, tmp_path, monkeypatch, capsys):
    settings = TASKS[task].demo_settings
    monkeypatch.setitem(settings, "minutes", 0.02)
    assert cli("demo", task, "--out", tmp_path / "run") == 0
    assert f"Report: {tmp_path / 'run/report.html'}" in capsys.readouterr().out
    assert (tmp_path / "run/report.html").exists()


def test_seeded_kills_of_the_real_command_lose_nothing(data, tmp_path):
    def command(out):
        flags = ["--steps", 40, "--batch-size", 5, "--checkpoint-every", 1, "--mixup", 0.4, "--ema", 0.9, *TINY_FLAGS]
        return list(map(str, [sys.executable, "-m", "foveal", "train", "classify", data, "--out", out, *flags]))

    launch(command(tmp_path / "whole"))
    moments = random.Random(0)
    for step in (4, 14, 24):
        process = forked.Popen(command(tmp_path / "run"), stderr=subprocess.DEVNULL)
        log = tmp_path / "run/metrics.jsonl"
        while not log.exists() or log.read_text().count("\n") < step:
            assert process.poll() is None
            time.sleep(0.002)
        time.sleep(moments.uniform(0, 0.03))
        process.kill()
        process.wait()
    launch([sys.executable, "-m", "foveal", "resume", tmp_path / "run"], start=forked.Popen)
    assert last_bytes(tmp_path / "run") == last_bytes(tmp_path / "whole")
    assert [record["step"] for record in records(tmp_path / "run")] == list(range(1, 41))
