import functools

import pytest

import foveal
from foveal.datasets.generated import write_class_folders


@pytest.fixture(scope="session")
def run_of(shapes, tmp_path_factory):
    """`run_of(task)` is a run that has trained just long enough for its answers to depend on the image."""
    settings = {"model": "test_resnet", "pretrained": False, "device": "cpu", "precision": "fp32", "val_every": 10**6}
    recipes = {
        "classify": {"size": 32, "steps": 20, "lr": 0.01},
        "detect": {"size": 64, "steps": 12, "batch_size": 4, "width": 48},
        "segment": {"size": 64, "steps": 20, "batch_size": 4, "lr": 0.01},
        "instances": {"size": 64, "steps": 30, "batch_size": 4, "lr": 0.01},
    }

    @functools.cache
    def train(task):
        folder, data = tmp_path_factory.mktemp(task), shapes
        if task == "classify":
            write_class_folders(data := folder / "data", images=60, side=32)
        return foveal.train(task, data, out=folder / "run", **settings, **recipes[task]).folder

    return train


@pytest.fixture(scope="session")
def scenes(shapes):
    return sorted((shapes / "images/val").iterdir())
