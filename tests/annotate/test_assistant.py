"""The assistant in this process, with a stand-in for the trainer's."""

import contextlib
import errno
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from annotator import opened, square
from label_files import build, photo
from photos import cli_result

import foveal
from foveal.annotate.assistant import Assistant
from foveal.annotate.config import AnnotateConfig
from foveal.annotate.routes import Outline, Routes, Save
from foveal.report.reporter import Reporter

STORED = Path(__file__).parents[1] / "stored/1/annotator"
NAMES = ["a.png", "b.png", "c.png"]
BOXES = {
    "images": [{"id": 1, "file_name": "a.png"}],
    "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [10, 10, 40, 40]}],
    "categories": [{"id": 1, "name": "roof"}],
}


@pytest.fixture
def start(tmp_path, monkeypatch):
    """`start(**settings)` gives the routes of an annotator whose trainer has died, as Windows reports that."""
    trainer = mock.Mock(stdout=iter(()), **{"stdin.write.side_effect": OSError(errno.EINVAL, "Invalid argument")})
    trainer.wait.return_value = 1
    starting = mock.Mock(subprocess, Popen=lambda *_, **__: trainer)
    monkeypatch.setattr("foveal.annotate.background.subprocess", starting)
    monkeypatch.delattr(os, "setpriority", raising=False)
    project = opened(build(tmp_path / "photos", {name: photo(name, (64, 64)) for name in NAMES}))
    threads = torch.get_num_threads()
    with contextlib.ExitStack() as stack:

        def started(**settings):
            assistant = Assistant(*project, AnnotateConfig(device="cpu", **settings), Reporter(silent=True))
            return Routes(*project, stack.enter_context(contextlib.closing(assistant)))

        yield started
    torch.set_num_threads(threads)


def test_saving_goes_on_when_the_trainer_is_dead(start):
    saved = start(sam=False).save(Save(name="a.png", revision=0, done=True, objects=[square()]))
    assert saved == {"revision": 1}


class StandInSam(torch.nn.Module):
    @classmethod
    def from_pretrained(cls, _, revision):
        assert len(bytes.fromhex(revision)) == 20  # a commit, and no branch
        return cls()

    def get_image_embeddings(self, pixels):
        return self(pixels)

    def forward(self, *_, **__):
        return SimpleNamespace(pred_masks=torch.ones(1, 1, 1, 16, 16))


@pytest.mark.parametrize("source", ["model", "sam"])
def test_models_are_called_from_one_thread(start, source, request, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", SimpleNamespace(Sam2Model=StandInSam, __spec__=mock.Mock()))
    routes = start(run=request.getfixturevalue("outline_run") if source == "model" else None)
    callers, together = set(), threading.Barrier(len(NAMES))

    def note(module, _):
        if source == "model" or isinstance(module, StandInSam):
            callers.add(threading.get_ident())

    def outline(name):
        together.wait()
        return routes.outline(Outline(name=name, box=[10, 10, 40, 40]))["source"]

    with torch.nn.modules.module.register_module_forward_pre_hook(note), ThreadPoolExecutor(len(NAMES)) as requests:
        assert list(requests.map(outline, NAMES)) == [source] * len(NAMES)
    assert len(callers) == 1


def test_a_model_that_never_learned_neither_predicts_nor_proposes(start, outline_run, tmp_path, capsys):
    model = shutil.copytree(outline_run, tmp_path / "earlier/model")
    index = json.loads(shutil.copy(STORED / "versions.json", model / "versions.json").read_text())
    (tmp_path / "boxes.json").write_text(json.dumps(BOXES))
    predict = ["predict", model, tmp_path / "photos", "--boxes", tmp_path / "boxes.json", "--out", tmp_path / "out"]
    code, _, said = cli_result(capsys, *predict)
    assert code == 2 and "is not trained" in " ".join(said.split())
    with pytest.raises(foveal.UsageError, match="is not trained"):
        start(run=model)
    kept = [*index["kept"], {"version": 1, "objects": 5, "ready": False}]
    (model / "versions.json").write_text(json.dumps(index | {"current": 1, "kept": kept}))
    assert cli_result(capsys, *predict)[0] == 0
    assert start(run=model).assistant.status()["proposer"] == "model"
