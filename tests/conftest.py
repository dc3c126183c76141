import contextlib
import json
import os
import tarfile
from pathlib import Path

import pytest
from hypothesis import settings

from foveal.base.process import set_up_own_process

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"
LONGEST_FILES = [
    "tasks/test_contract.py",
    "workflows/test_export.py",
    "annotate/",
    "tasks/",
    "workflows/",
    "engine/test_processes.py",
    "report/test_upload.py",
    "cli/",
]
"""These run first, in this order, so that no worker is left with a long file when the others have finished."""

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
set_up_own_process()
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # some tests import onnxruntime themselves


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    def turn(item):
        starts = (item.nodeid.startswith(f"tests/{each}") for each in LONGEST_FILES)
        return [*starts, True].index(True)

    items.sort(key=turn)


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


@pytest.fixture
def brief_timing(monkeypatch):
    """A teacher and its student are each timed for a moment, and not for a second."""
    monkeypatch.setattr("foveal.recipe.side_by_side._TIMING_SHARE", 1e-3)


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """Scenes of shapes, labelled as COCO."""
    from foveal.datasets.generated import write_scenes

    write_scenes(folder := tmp_path_factory.mktemp("shapes"), images=48, side=128)
    return folder


@pytest.fixture(scope="session")
def outline_run(shapes, tmp_path_factory):
    import foveal

    settings = {"model": "test_resnet", "pretrained": False, "size": 64, "precision": "fp32", "device": "cpu"}
    out = tmp_path_factory.mktemp("outline")
    return foveal.train("outline", shapes, out=out, steps=150, val_every=1000, replay=24, **settings).folder


@pytest.fixture(scope="session")
def runtime(tmp_path_factory):
    from installed import Runtime

    return Runtime(tmp_path_factory.mktemp("runtime"))


@pytest.fixture
def stored_model(tmp_path):
    """`stored_model(name)` is a run of format 1 and its weights. Only their names and shapes are kept in `stored/`."""
    import torch
    from safetensors.torch import save_file

    def write(name):
        stored = json.loads((Path(__file__).parent / "stored/1/models.json").read_text())[name]
        weights = {key: torch.full(shape, 2.0) for key, shape in stored["shapes"].items()}
        (run := tmp_path / name).mkdir()
        save_file(weights, run / "model.safetensors", {"foveal_format": "1"})
        (run / "model.json").write_text(json.dumps(stored["description"]))
        return run, weights

    return write


@pytest.fixture
def camera(tmp_path, monkeypatch):
    """Every camera and URL is a file that plays in a loop. `camera.sent` counts its frames."""
    import time
    from types import SimpleNamespace

    import av
    from films import moving_square, write_video

    path, open_file = write_video(tmp_path / ".camera.mp4", moving_square(30)), av.open
    state = SimpleNamespace(sent=0)

    class Camera:
        duration = None

        def __init__(self):
            self.file = open_file(path)
            self.streams, self.close = self.file.streams, self.file.close

        def demux(self):
            while True:
                for packet in self.file.demux():
                    time.sleep(0.002)
                    state.sent += 1
                    yield packet
                self.file.seek(0)

    def open_any(address, *arguments, **options):
        is_file = not isinstance(address, str) or address.startswith("file:")
        return open_file(address, *arguments, **options) if is_file else Camera()

    monkeypatch.setattr(av, "open", open_any)
    return state


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """`runs[task]` is the folder of a tiny run that has learnt nothing."""
    from untrained import TINY

    import foveal
    from foveal.tasks import TASKS

    class Runs(dict):
        def __missing__(self, task):
            folder, (data, settings) = tmp_path_factory.mktemp(task), TINY[task]
            TASKS[task].demo_data.load()(folder / "data", **data)
            self[task] = foveal.train(
                task, folder / "data", out=folder / "run", steps=1, device="cpu", **settings
            ).folder
            return self[task]

    return Runs()


@pytest.fixture
def dinov2():
    """The test is skipped without the default backbone's weights."""
    import foveal
    from foveal.nn.backbones import backbone_named

    try:
        backbone_named("dinov2-small").weights(None)
    except foveal.UsageError as error:
        pytest.skip(str(error))
