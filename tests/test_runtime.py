"""The distribution that `pip install ./runtime` builds. `workflows/test_export.py` predicts and serves with it."""

import re
import shutil
import zipfile

from installed import PROJECT, build, project_of

import foveal
from foveal.cli.main import _app

FULL, OWN = project_of(PROJECT), project_of(PROJECT / "runtime")
NEED_PYTORCH = {
    "adapt": "RUN DATA --out OUT",
    "align": "DATA --out OUT",
    "annotate": "DATA",
    "audit": "classify DATA --out OUT",
    "check": "classify DATA",
    "compare": "RUN",
    "convert": "DATA --to coco --out OUT",
    "demo": "--out OUT",
    "distill": "RUN --out OUT",
    "eval": "RUN DATA",
    "export": "RUN --out OUT",
    "predict": "RUN DATA --out OUT",
    "resume": "RUN",
    "serve": "RUN",
    "suggest": "DATA --count 1 --out OUT",
    "train": "classify DATA --out OUT",
}
"""Arguments with which each command needs the full foveal."""


def package_in(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist() if name.startswith("foveal/")}


def test_it_declares_what_the_full_foveal_does(runtime):
    assert set(OWN["dependencies"]) < set(FULL["dependencies"])
    assert OWN["optional-dependencies"].items() < FULL["optional-dependencies"].items()
    assert OWN["version"] == foveal.__version__
    assert all(OWN[key] == FULL[key] for key in ("license", "requires-python", "scripts"))
    assert not {"torch", "scipy"} & runtime.distributions.keys()


def test_it_offers_each_extra_that_prediction_asks_for(runtime):
    layers = (runtime.site / "foveal" / name for name in ("base", "predict", "serve"))
    source = "".join(path.read_text() for layer in layers for path in layer.glob("*.py"))
    assert set(re.findall(r'import_extra\(\s*"[\w.]+",\s*"(\w+)"', source)) == OWN["optional-dependencies"].keys()


def test_a_clone_and_the_sdist_give_one_wheel_of_the_source_s_own_files(runtime, tmp_path):
    build("wheel", PROJECT / "runtime", tmp_path).check_returncode()
    files, of_clone = (package_in(wheel) for wheel in (runtime.wheel, tmp_path / runtime.wheel.name))
    assert files == of_clone
    assert {"foveal/__init__.pyi", "foveal/py.typed", "foveal/predict/pyramids.py"} < files.keys()
    for name, content in files.items():
        assert content == (PROJECT / "src" / name).read_bytes()
        assert not re.search(rb"^(import|from) (torch|timm)", content, re.MULTILINE)


def test_away_from_the_source_the_build_fails_and_says_why(tmp_path):
    done = build("wheel", shutil.copytree(PROJECT / "runtime", tmp_path / "runtime"), tmp_path)
    assert done.returncode and "in a whole clone of foveal" in done.stderr


def test_what_needs_pytorch_gives_the_install_line_and_writes_nothing(runtime, stored_model, tmp_path):
    assert NEED_PYTORCH.keys() == {name for name in _app() if not name.startswith("-")}
    paths = {"RUN": stored_model("classify")[0], "DATA": tmp_path / "data", "OUT": tmp_path / "out"}
    paths["DATA"].mkdir()
    before = set(tmp_path.rglob("*"))
    lines = [*(f"{name} {rest}" for name, rest in NEED_PYTORCH.items()), "predict DATA --boxes DATA --out OUT"]
    answers = runtime.commands(*([paths.get(word, word) for word in line.split()] for line in lines))
    for line, (code, said) in zip(lines, answers, strict=True):
        assert code == 2 and "needs the full foveal" in said and "pip install ." in said, line
    assert set(tmp_path.rglob("*")) == before


def test_a_missing_extra_is_asked_for_as_the_runtime_s(runtime):
    code = (
        "from foveal.base.errors import *\ntry: import_extra('av', 'video', 'Video')\nexcept UsageError as e: print(e)"
    )
    assert "pip install 'foveal-runtime[video]'" in runtime.run(code)
