"""A run and data that changes under it: while it trains, before it resumes, and after it has finished."""

import json
import shlex

import pytest
from annotator import opened, square
from photos import TINY, TINY_FLAGS, cli, cli_result, write_photos
from PIL import Image

import foveal
from foveal.datasets.store import StoredLabels
from foveal.report.reporter import Reporter
from foveal.tasks import TASKS


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def swap(first, second):
    first.rename(aside := first.with_name("aside"))
    second.rename(first)
    aside.rename(second)


CHANGES = {
    "1 class gained (fox)": lambda data: write_photos(data, {"fox": 5}),
    "1 added (cat/new.png)": lambda data: Image.new("RGB", (20, 20)).save(data / "cat/new.png"),
    "1 removed (dog/3.png)": lambda data: (data / "dog/3.png").unlink(),
    "1 changed (dog/2.png)": lambda data: Image.new("RGB", (20, 20)).save(data / "dog/2.png"),
    "20 changed (": lambda data: swap(data / "cat", data / "dog"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_finished_run_whose_data_changed_is_refused_with_a_command_that_goes_on(tmp_path, capsys, change):
    data, run = write_photos(tmp_path / "my data", {"cat": 10, "dog": 10}), tmp_path / "run"
    train = ["train", "classify", data, "--out", run, "--steps", 2, *TINY_FLAGS]
    assert cli(*train) == cli(*train) == 0
    before = contents(run)
    CHANGES[change](data)
    for arguments in (["resume", run], train):
        code, _, said = cli_result(capsys, *arguments)
        assert code == 2
        assert change in said
    assert contents(run) == before

    assert cli(*shlex.split(said.splitlines()[-1])[1:]) == 0
    result = json.loads((tmp_path / "run-2/result.json").read_text())
    assert result["steps"] == 2
    assert list(result["metrics"]["per_class"]) == sorted(path.name for path in data.iterdir())


def test_another_automatic_split_is_no_change_but_another_of_the_user_s_is(tmp_path):
    data = write_photos(tmp_path / "data", {"cat": 5, "dog": 5})
    first = foveal.train("classify", data, out=tmp_path / "run", steps=1, **TINY)
    manifest = first.folder / "data.json"
    manifest.write_text(manifest.read_text().replace(" val ", " was ").replace(" train ", " val ", 2))
    manifest.write_text(manifest.read_text().replace(" was ", " train "))
    assert foveal.train("classify", data, out=first.folder, steps=1, **TINY) == first

    def table(held):
        rows = [f"{c}/{n}.png,{c},{'val' if n == held else 'train'}" for c in ("cat", "dog") for n in range(5)]
        (data / "labels.csv").write_text("\n".join(["path,label,split", *rows]))
        return data / "labels.csv"

    foveal.train("classify", table(0), out=tmp_path / "own", steps=1, **TINY)
    foveal.train("classify", table(0), out=tmp_path / "own", steps=1, **TINY)
    with pytest.raises(foveal.UsageError, match="4 changed"):
        foveal.train("classify", table(1), out=tmp_path / "own", steps=1, **TINY)


def test_a_run_on_a_sample_notices_changes_beyond_it(tmp_path):
    data, settings = write_photos(tmp_path / "data", {"cat": 20, "dog": 20}), TINY | {"steps": 1, "max_images": 8}
    run = foveal.train("classify", data, out=tmp_path / "run", **settings)
    assert foveal.train("classify", data, out=run.folder, **settings) == run
    read = json.loads((run.folder / "data.json").read_text())["items"]
    unread = next(name for number in range(20) if (name := f"cat/{number}.png") not in read)
    (data / unread).rename(data / "dog/moved.png")
    with pytest.raises(foveal.UsageError, match=rf"1 added \(dog/moved.png\); 1 removed \({unread}\)"):
        foveal.train("classify", data, out=run.folder, **settings)


@pytest.mark.parametrize("task", ["segment", "instances", "outline"])
def test_a_finished_run_notices_one_more_label(tmp_path, task):
    TASKS[task].demo_data.load()(data := tmp_path / "data", images=5, side=64)
    settings = TINY | {"size": 64, "steps": 1, "out": tmp_path / "run"}
    labels = next(path for path in sorted(data.rglob("*.json")) if "train" in str(path.relative_to(data)))
    coco = json.loads(whole := labels.read_text())
    late = coco["annotations"].pop()
    labels.write_text(json.dumps(coco))
    run = foveal.train(task, data, **settings)
    assert foveal.train(task, data, **settings) == run

    labels.write_text(whole)
    before, name = contents(run.folder), next(i["file_name"] for i in coco["images"] if i["id"] == late["image_id"])
    with pytest.raises(foveal.UsageError, match=rf"1 changed \(\S*{name}\)"):
        foveal.train(task, data, **settings)
    assert contents(run.folder) == before


@pytest.mark.parametrize("stopped_at", [28, 30])
def test_a_resume_after_two_classes_were_swapped_reports_what_the_weights_score_now(tmp_path, crash_at, stopped_at):
    data, run = write_photos(tmp_path / "data", {"cat": 15, "dog": 15}), tmp_path / "run"
    settings = TINY | {"steps": 30, "batch_size": 8, "lr": 0.01, "val_every": 9, "checkpoint_every": 1}
    if stopped_at < 30:
        with crash_at(stopped_at):
            foveal.train("classify", data, out=run, **settings)
    else:  # killed between its last checkpoint and its result
        (foveal.train("classify", data, out=run, **settings).folder / "result.json").unlink()
    assert foveal.load(run).evaluate(data)["top1"] == 1
    best = (run / "model.safetensors").read_bytes()

    swap(data / "cat", data / "dog")
    assert foveal.resume(run).metrics["top1"] == foveal.load(run).evaluate(data)["top1"] < 0.5
    assert [path.read_bytes() for path in run.glob("snapshots/best-before-*")] == [best]


def test_an_image_deleted_in_mid_run_ends_it_with_a_save(tmp_path, capsys, monkeypatch):
    data = write_photos(tmp_path / "data", {"train/cat": 4, "train/dog": 4, "val/cat": 2, "val/dog": 2})
    train = ["train", "classify", data, "--out", tmp_path / "run", "--steps", 12, "--cache-mb", 0, *TINY_FLAGS]

    def record_and_delete(self, entry, record=Reporter.record):
        record(self, entry)
        if entry["step"] == 5:
            (data / "train/cat/1.png").unlink()

    monkeypatch.setattr(Reporter, "record", record_and_delete)
    code, _, said = cli_result(capsys, *train, "--val-every", 100, "--batch-size", 8)
    assert code == 2
    assert "cat/1.png cannot be read" in said
    assert "The run is saved at step 5." in said
    code, _, said = cli_result(capsys, "resume", tmp_path / "run")
    assert code == 0
    assert "1 removed (train/cat/1.png)" in said
    assert "Resuming from step 5." in said


def test_training_again_after_more_labelling_goes_on_from_the_run(tmp_path, capsys):
    _, store = opened(write_photos(tmp_path, {"photos": 6}) / "photos")
    thing = store.put_class(None, "thing", "#ff0000")

    def label(*names):
        for name in names:
            store.save(
                name,
                StoredLabels(
                    [square(parts=[[[4, 4], [16, 4], [16, 16], [4, 16]]], **{"class": thing})], True, (24, 20)
                ),
            )

    label("0.png", "1.png", "2.png", "3.png", "4.png")
    train = ["train", "instances", tmp_path / "photos-labels", "--out", tmp_path / "run", "--steps", 1, *TINY_FLAGS]
    assert cli(*train) == cli(*train) == 0
    label("5.png")
    code, _, said = cli_result(capsys, *train)
    assert code == 2
    assert "1 added (5.png)" in said
    assert cli(*shlex.split(said.splitlines()[-1])[1:]) == 0
    assert "5.png" in json.loads((tmp_path / "run-2/data.json").read_text())["items"]
