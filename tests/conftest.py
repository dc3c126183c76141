import contextlib
import tarfile
from pathlib import Path

import pytest
from hypothesis import settings

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def real_data(tmp_path_factory):
    """`real_data(name)` is the folder of an unpacked archive; the test is skipped without the archive."""
    root = tmp_path_factory.mktemp("real")

    def unpack(name):
        archive = SHARED_DATA / f"{name}.tar"
        if not archive.exists():
            pytest.skip(f"{archive.name} is not here")
        if not (root / name).exists():
            with tarfile.open(archive) as tar:
                tar.extractall(root, filter="data")
        return root / name

    return unpack


@pytest.fixture
def crash_at(monkeypatch):
    """In `with crash_at(step):`, a run dies once it has recorded that step, with no chance to save."""
    from toy import Crash

    from foveal.report.reporter import Reporter

    @contextlib.contextmanager
    def crashing(step, record=Reporter.record):
        def record_and_die(self, entry):
            record(self, entry)
            if entry["step"] == step:
                self.sync()
                raise Crash

        with monkeypatch.context() as patch, pytest.raises(Crash):
            patch.setattr(Reporter, "record", record_and_die)
            yield

    return crashing


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """Scenes of shapes, labelled as COCO."""
    from foveal.tasks.labelled.demo import write_data

    write_data(folder := tmp_path_factory.mktemp("shapes"), images=48, side=128)
    return folder


@pytest.fixture(scope="session")
def outline_run(shapes, tmp_path_factory):
    import foveal

    settings = {"model": "test_resnet", "pretrained": False, "size": 64, "precision": "fp32", "device": "cpu"}
    out = tmp_path_factory.mktemp("outline")
    return foveal.train("outline", shapes, out=out, steps=150, val_every=1000, replay=24, **settings).folder
