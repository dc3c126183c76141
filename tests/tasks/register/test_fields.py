"""`--fields` reaches every command that reads clouds."""

import unicodedata

import numpy as np
import pytest

import foveal
from foveal.tasks.register.predict import read_pair_list


def test_train_eval_and_predict_read_by_fields(tmp_path):
    (scans := tmp_path / "scans").mkdir()
    east, north = np.random.default_rng(0).uniform(0, 10, (2, 600))
    points = np.column_stack([east, north, np.sin(east) * np.cos(north / 2)])
    np.savetxt(path := scans / "a.csv", np.column_stack([np.arange(600), points[:, [1, 0, 2]]]), delimiter=",")
    run = foveal.train("register", scans, out=tmp_path / "run", steps=1, cells=200, width=8, fields="pnez")
    model = foveal.load(run.folder)
    with pytest.raises(foveal.UsageError, match="--fields pnez"):
        model.register(path, points)
    np.savetxt(scans / "a.csv", np.column_stack([np.arange(600), points[:, [1, 0, 2]] * 2]), delimiter=",")
    assert model.evaluate(scans, "all", fields="pnez", poses=False)["samples"] > 0
    model.fields = "pnez"
    assert model.register(path, 2 * points) == model.register(2 * points, 2 * points)


def test_a_pair_list_finds_a_name_whose_accent_is_spelt_as_on_macos(tmp_path):
    (tmp_path / "é.ply").touch()
    (tmp_path / "pairs.txt").write_text(unicodedata.normalize("NFD", "é.ply\té.ply"), encoding="utf-8")
    assert read_pair_list(tmp_path / "pairs.txt")[0][0].exists()
