"""What an earlier foveal stored still opens. Each folder of `stored/` was written in the format version of its name."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from toy import Toy, fit, records

import foveal
from foveal.datasets.generated import draw_scene
from foveal.predict.scale import ScaleGauge

STORED = Path(__file__).with_name("stored") / "1"
MODELS = json.loads((STORED / "models.json").read_text())
WITH_A_RUN = sorted(run.parent for run in STORED.parent.glob("*/unfinished"))


@pytest.mark.parametrize("stored", WITH_A_RUN, ids=lambda path: path.name)
def test_an_unfinished_run_ends_where_it_would_have(tmp_path, stored):
    shutil.copytree(stored / "unfinished", run := tmp_path / "run")
    fit(run, Toy(hazards=True), steps=20, batch_size=8, checkpoint_every=4, val_every=6, ema=0.9)
    assert [record["step"] for record in records(run)] == list(range(1, 21))
    assert records(run)[:12] == records(stored / "unfinished")[:12]
    # The bias before a batch norm has only rounding errors for a gradient, which Adam makes full steps of.
    now, then = load_file(run / "last.safetensors"), load_file(stored / "finished.safetensors")
    drifting = ("0.bias", "1.running_mean")
    torch.testing.assert_close(*({k: v for k, v in each.items() if k not in drifting} for each in (now, then)))


def test_an_unfinished_run_resumes_though_its_description_lacks_later_keys(tmp_path):
    def described(**description):
        return type("Toy", (Toy,), {"describe": lambda self: description})(hazards=True)

    settings = {"steps": 20, "batch_size": 8, "checkpoint_every": 4, "val_every": 6, "ema": 0.9}
    shutil.copytree(STORED / "unfinished", run := tmp_path / "run")
    (run / "model.json").write_text(stored := json.dumps({"format": 1, "task": "Toy", "architecture": {"size": 8}}))
    with pytest.raises(foveal.UsageError, match="architecture would not be"):
        fit(run, described(architecture={"size": 9}), **settings)
    assert fit(run, described(architecture={"size": 8, "depth": 2}, mirrors=False), **settings).steps == 20
    assert (run / "model.json").read_text() == stored
    assert json.loads((fit(tmp_path / "new", steps=1).folder / "model.json").read_text())["format"] == 2


@pytest.mark.parametrize("name", MODELS)
def test_a_model_loads_with_every_tensor(name, stored_model):
    run, weights = stored_model(name)
    loaded = foveal.load(run, "cpu").predictor.network.module.state_dict()
    assert loaded.keys() == weights.keys()
    assert all((tensor == 2).all() for tensor in loaded.values())


def test_a_model_loads_and_predicts_in_inference_mode(stored_model):
    run, image = stored_model("classify")[0], torch.zeros(20, 20, 3, dtype=torch.uint8).numpy()
    with torch.inference_mode():
        inside = foveal.load(run, "cpu").predict(image)
    assert inside == foveal.load(run, "cpu").predict(image)


def test_a_finished_run_of_format_2_gives_its_scores(tmp_path):
    run = shutil.copytree(STORED.with_name("2") / "unfinished", tmp_path / "run")
    stored = json.loads(Path(shutil.copy(STORED.with_name("2") / "result.json", run)).read_text())
    result = fit(run, Toy(hazards=True), steps=20, batch_size=8, checkpoint_every=4, val_every=6, ema=0.9)
    assert (result.metrics, result.intervals) == (stored["metrics"], stored["intervals"])


@pytest.mark.parametrize("zoom", [0.5, 1, 2])
def test_a_stored_scale_gauge_still_reads_the_zoom(zoom):
    """Its weights are of the statistics in `scale.py`, which therefore belong to the format."""
    gauge = ScaleGauge(**json.loads((STORED.with_name("2") / "segment.json").read_text())["scale_gauge"])
    generator = np.random.default_rng(1)
    scenes = [draw_scene(generator, 96, ["star"] * 3, radii=(0.13, 0.24))[0] for _ in range(20)]
    assert np.mean([gauge.log_zoom(scene, zoom) for scene in scenes]) == pytest.approx(np.log(zoom), abs=0.2)
