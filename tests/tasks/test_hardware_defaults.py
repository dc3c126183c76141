"""A large GPU gets larger models and sizes. Only the choice is tested here, so a CPU can claim to be one."""

import tomllib

import pytest
from safetensors.torch import load_file

import foveal
from foveal.datasets.generated import write_class_folders, write_scenes
from foveal.engine.hardware import Hardware
from foveal.nn.backbones import Backbone
from foveal.tasks import TASKS


class Planned(Exception):
    pass


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    write_class_folders(folder := tmp_path_factory.mktemp("photos"), images=24, side=200)
    return folder


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    write_scenes(folder := tmp_path_factory.mktemp("scenes"), images=8, side=128)
    return folder


@pytest.mark.parametrize(
    ("task", "small", "large"),
    [
        ("classify", 224, 336),
        ("detect", 217, 217),
        ("segment", 224, 224),
        ("instances", 224, 224),
        ("outline", 144, 224),
    ],
)
def test_the_default_model_grows_with_the_gpu(task, small, large, photos, scenes, tmp_path, monkeypatch):
    def planned(gigabytes, **settings):
        def build_model(self):
            raise Planned(self.architecture.backbone, self.architecture.size)

        monkeypatch.setattr(Hardware, "gpu_bytes", gigabytes << 30)
        monkeypatch.setattr(Backbone, "weights", lambda *_: None)
        monkeypatch.setattr(TASKS[task].task.load(), "build_model", build_model)
        with pytest.raises(Planned) as plan:
            foveal.train(task, photos if task == "classify" else scenes, out=tmp_path / "run", device="cpu", **settings)
        return plan.value.args

    assert planned(8) == ("facebook/dinov2-small", small)
    assert planned(24) == ("facebook/dinov2-base", large)
    assert planned(24, weights=tmp_path)[0] == "facebook/dinov2-small"


def test_data_that_is_held_whole_trains_as_data_that_streams_from_disk(photos, tmp_path):
    settings = {"model": "test_resnet", "pretrained": False, "size": 32, "steps": 4, "erase": 0.5, "device": "cpu"}
    held, streamed = (
        foveal.train("classify", photos, out=tmp_path / str(size), cache_mb=size, **settings) for size in (100, 0)
    )
    weights = [load_file(run.folder / "last.safetensors") for run in (held, streamed)]
    assert all((weights[0][name] == tensor).all() for name, tensor in weights[1].items())


def test_tokens_that_do_not_fit_the_cache_are_not_cached(shapes, tmp_path):
    settings = {"model": "dinov2-small", "pretrained": False, "blocks": 1, "tune_layers": 0, "steps": 1, "size": 64}
    for size, views in ((100, 2), (1, 1), (0, 0)):  # a view is 41 images of 16 tokens of 1,536 bytes: 0.96 MB
        run = foveal.train("segment", shapes, out=tmp_path / str(size), cache_mb=size, val_samples=1, **settings)
        assert tomllib.loads((run.folder / "config.toml").read_text())["views"] == views
