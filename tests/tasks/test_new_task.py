"""A task that is added as docs/architecture.md says gets every command, with no other change."""

import json
from collections import Counter

import counting
import pytest

import foveal
from foveal.cli import main as cli
from foveal.tasks import TASKS


def test_one_module_and_one_row_give_a_task_every_command(shapes, tmp_path, monkeypatch):
    monkeypatch.setitem(TASKS, "count", counting.ROW)
    monkeypatch.setattr(cli, "_app", cli._app.__wrapped__)  # the commands are built once, from the rows of that time
    run, file, images = tmp_path / "run", tmp_path / "model.onnx", shapes / "images/train"
    flags = "--no-pretrained --model test_resnet --size 32 --steps 120 --lr 0.01 --val-every 1000 --device cpu"
    for command in (
        f"check count {shapes} --json",
        f"train count {shapes} --out {run} {flags}",
        f"export {run} --out {file}",
        f"predict {file} {images} --out {tmp_path / 'counted'} --draw",
    ):
        assert cli.main(command.split()) == 0

    labels = json.loads((shapes / "annotations/instances_train.json").read_text())
    names = {each["id"]: each["name"] for each in labels["categories"]}
    truth = Counter((each["image_id"], names[each["category_id"]]) for each in labels["annotations"])
    rows = json.loads((tmp_path / "counted/counts.json").read_text())
    errors = [abs(count - truth[at, name]) for at, row in enumerate(rows) for name, count in row["counts"].items()]
    assert foveal.load(run).evaluate(shapes, "train")["error"] == pytest.approx(sum(errors) / len(rows))
    assert sum(errors) < 0.2 * truth.total()
