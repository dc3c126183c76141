import pytest
from places import TINY

import foveal
from foveal.tasks.register.demo import write_data


@pytest.fixture(scope="session")
def rooms(tmp_path_factory):
    write_data(folder := tmp_path_factory.mktemp("rooms"), rooms=4, scans=4, points=8000)
    return folder


@pytest.fixture(scope="session")
def run(rooms, tmp_path_factory):
    return foveal.train("register", rooms, out=tmp_path_factory.mktemp("run"), steps=150, val_every=50, **TINY).folder


@pytest.fixture(scope="session")
def model(run):
    return foveal.load(run)
