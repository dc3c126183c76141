"""Exported files against the runs that they came from."""

import hashlib
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from toy import launch

import foveal
from foveal.base import checksums
from foveal.cli.main import main
from foveal.datasets.generated import write_class_folders
from foveal.predict import trial
from foveal.predict.openvino import OpenVinoNetwork
from foveal.workflows import export

EXAMPLE = Path(__file__).parents[2] / "examples" / "run_onnx.py"
COMMON = {"pretrained": False, "device": "cpu", "precision": "fp32", "val_every": 10**6}
RECIPES = {
    "classify": {"model": "test_resnet", "size": 32, "steps": 40, "lr": 0.01},
    "detect": {"model": "test_resnet", "size": 96, "steps": 60, "batch_size": 4, "width": 48},
    "segment": {"model": "dinov2-small", "blocks": 1, "size": 96, "steps": 20, "batch_size": 4},
    "instances": {"model": "test_resnet", "size": 96, "steps": 60, "lr": 0.01},
}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    write_class_folders(folder := tmp_path_factory.mktemp("photos"), images=120, side=32)
    return folder


@pytest.fixture(scope="module")
def exported(request, photos, shapes, tmp_path_factory):
    """`exported(task)` is a run, its data and its file."""
    made = {}

    def make(task):
        if task not in made:
            folder, data = tmp_path_factory.mktemp(task), photos if task == "classify" else shapes
            if task == "outline":
                run = request.getfixturevalue("outline_run")
            else:
                run = foveal.train(task, data, out=folder / "run", **COMMON, **RECIPES[task]).folder
            result = foveal.export(run, folder / "model.onnx")
            assert result["checked"] > 0
            made[task] = run, data, folder / "model.onnx"
        return made[task]

    return make


def scores(metrics):
    return {name: value for name, value in metrics.items() if name != "per_class" and value is not None}


@pytest.mark.parametrize("task", [*RECIPES, "outline"])
def test_the_file_alone_scores_as_its_run_does(task, exported):
    run, data, file = exported(task)
    assert [path.name for path in file.parent.iterdir() if path.is_file()] == [file.name]
    expected = pytest.approx(scores(foveal.load(run).evaluate(data)), abs=2e-3, rel=0.01)
    assert scores(foveal.load(file).evaluate(data, batch_size=5)) == expected
    assert str(Path(foveal.__file__).parent).encode() not in file.read_bytes()


PREDICT = """
import json, sys
import foveal
from foveal.cli.main import main
for command in json.loads(sys.argv[1]):
    assert main(command) == 0
    assert len(foveal.load(command[1]).predict([command[2]])) == 1
"""


def test_in_the_runtime_every_file_predicts_as_its_run_does(exported, runtime, tmp_path):
    commands = {}
    for task in [*RECIPES, "outline"]:
        run, data, file = exported(task)
        images = [str(path) for path in sorted(data.rglob("val/**/*.png"))[:3]]
        boxes = ["--boxes", str(data / "annotations/instances_val.json")] if task == "outline" else []
        assert main(["predict", str(run), *images, *boxes, "--out", str(tmp_path / task / "run")]) == 0
        commands[task] = ["predict", str(file), *images, *boxes, "--draw", "--out", str(tmp_path / task / "file")]
    runtime.run(PREDICT, json.dumps(list(commands.values())))

    def both(task, name, read=lambda path: json.loads(path.read_text())):
        return (read(tmp_path / task / source / name) for source in ("file", "run"))

    own, wanted = both("classify", "predictions.json")
    assert [each["confidence"] for each in own] == pytest.approx([each["confidence"] for each in wanted], abs=1e-3)
    own, wanted = both("segment", "masks", lambda folder: np.array([Image.open(p) for p in sorted(folder.iterdir())]))
    assert len(np.unique(wanted)) > 1 and (own == wanted).mean() > 0.999
    own, wanted = ([each["bbox"] for each in file["annotations"]] for file in both("detect", "annotations.json"))
    assert own and np.array(own) == pytest.approx(np.array(wanted), abs=0.05)
    for task in ("instances", "outline"):
        own, wanted = (COCO(tmp_path / task / source / "annotations.json") for source in ("file", "run"))
        assert own.anns.keys() == wanted.anns.keys() != set()
        for number in own.anns:
            mine, theirs = (each.annToMask(each.anns[number]) for each in (own, wanted))
            assert (mine & theirs).sum() > 0.97 * (mine | theirs).sum()


def test_the_runtime_serves_a_file_and_does_not_score_it(exported, runtime):
    run, data, file = exported("classify")
    image = next(data.rglob("*.png"))
    with runtime.serving(file) as connection:
        connection.request("POST", "/predict", image.read_bytes(), {"Content-Type": "image/png"})
        answer = json.load(connection.getresponse())
    (wanted,) = foveal.load(run).predict(image)
    assert (answer["label"], answer["confidence"]) == (wanted.label, pytest.approx(wanted.confidence, abs=1e-3))
    ((code, said),) = runtime.commands(["eval", file, data])
    assert code == 2 and "foveal eval needs the full foveal" in said


@pytest.mark.parametrize("task", ["classify", "detect", "segment"])
def test_under_openvino_a_file_scores_as_under_onnxruntime(task, exported):
    _, data, file = exported(task)
    models = {engine: foveal.load(file, engine) for engine in ("onnxruntime", "openvino")}
    assert [model.predictor.network.engine for model in models.values()] == list(models)
    wanted, found = (scores(model.evaluate(data)) for model in models.values())
    assert found == pytest.approx(wanted, abs=1e-4)


def test_threads_that_share_openvino_each_get_their_own_outputs(exported):
    file = exported("classify")[2]
    images = np.random.default_rng(0).integers(0, 256, (60, 1, 3, 32, 32), np.uint8)
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(foveal.load(file, "openvino").predictor.network, images))
    wanted = foveal.load(file, "onnxruntime").predictor.network(images[:, 0])
    for parts, whole in zip(zip(*found, strict=True), wanted, strict=True):
        assert np.concatenate(parts) == pytest.approx(whole, abs=1e-4)


@pytest.mark.parametrize(
    ("device", "calls", "seconds", "error", "engine"),
    [
        ("auto", 110, 0.5, 0, "openvino"),
        ("auto", 50, 0.5, 0, "onnxruntime"),
        ("auto", 110, 2, 0, "onnxruntime"),
        ("auto", 110, 0.5, 0.1, "onnxruntime"),
        ("onnxruntime", 110, 0.5, 0, "onnxruntime"),
    ],
)
def test_a_long_job_moves_to_openvino_if_that_is_faster_and_agrees(
    device, calls, seconds, error, engine, exported, monkeypatch
):
    """On the test's own clock, a call takes onnxruntime 1 s and OpenVINO `seconds`."""
    clock = [0.0]

    def taking(seconds, error, call):
        def timed(self, *inputs):
            clock[0] += seconds
            return tuple(each + error for each in call(self, *inputs))

        return timed

    monkeypatch.setattr(trial, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(export.OnnxNetwork, "__call__", taking(1, 0, export.OnnxNetwork.__call__))
    monkeypatch.setattr(OpenVinoNetwork, "__call__", taking(seconds, error, OpenVinoNetwork.__call__))
    network = foveal.load(exported("classify")[2], device).predictor.network
    outputs = [network(np.zeros((1, 3, 32, 32), np.uint8))[0] for _ in range(calls)]
    assert network.engine == engine
    assert np.ptp(outputs, axis=0).max() < 1e-4


@pytest.mark.parametrize(("good_calls", "fault"), [(0, OSError), (3, ValueError), (12, RuntimeError), (12, None)])
def test_a_rival_that_fails_in_or_after_its_trial_is_left_with_a_warning(good_calls, fault, monkeypatch):
    """The rival's calls 1 to 3 warm it up, and 4 to 9 are timed. Without a `fault` to raise, it gives NaN."""
    clock, calls = [0.0], []

    def first(values):
        clock[0] += 1
        return (values,)

    def rival(values):
        calls.append(values)
        if len(calls) > good_calls and fault:
            raise fault("broken")
        return (values * np.nan if len(calls) > good_calls else values,)

    monkeypatch.setattr(trial, "perf_counter", lambda: clock[0])
    network = trial.Trial(first, lambda: rival, ["logits"])
    with pytest.warns(UserWarning, match="broken" if fault else "not finite"):
        outputs = [network(np.full(1, float(at)))[0].item() for at in range(120)]
    assert outputs == list(range(120)) and len(calls) == good_calls + 1


def test_a_folder_named_openvino_is_not_taken_for_the_package(exported, tmp_path, monkeypatch):
    file = exported("classify")[2]
    foveal.load(file, "onnxruntime")  # all that loading imports is imported by now
    (tmp_path / "openvino").mkdir()
    monkeypatch.delitem(sys.modules, "openvino", raising=False)
    with monkeypatch.context() as patch, pytest.raises(foveal.UsageError, match=r"foveal\[openvino\]"):
        patch.setattr(sys, "path", [str(tmp_path)])
        foveal.load(file, "openvino")


def test_openvino_is_refused_where_it_gives_other_outputs(exported, monkeypatch):
    def shifted(self, *inputs, call=OpenVinoNetwork.__call__):
        return tuple(each + 0.1 for each in call(self, *inputs))

    monkeypatch.setattr(OpenVinoNetwork, "__call__", shifted)
    with pytest.raises(foveal.UsageError, match=r"other outputs for .*model\.onnx.*--device onnxruntime"):
        foveal.load(exported("classify")[2], "openvino").predict(np.zeros((32, 32, 3), np.uint8))


WATCHING_OPENVINO = """
import sys, types, foveal, numpy

class Telemetry(types.ModuleType):
    def __getattr__(self, name):
        if not name.startswith("__"):
            sys.exit("OpenVINO reached for its telemetry")
        raise AttributeError(name)

sys.modules["openvino_telemetry"] = stand_in = Telemetry("openvino_telemetry")
stand_in.__path__ = []
sys.modules["openvino_telemetry.backend"] = Telemetry("openvino_telemetry.backend")
image = numpy.zeros((32, 32, 3), numpy.uint8)
foveal.load(sys.argv[1]).predict(image)
assert "openvino" not in sys.modules
foveal.load(sys.argv[1], "openvino").predict(image)
assert sys.modules["openvino_telemetry"] is stand_in
"""


def test_one_image_does_not_import_openvino_and_its_import_leaves_its_telemetry_alone(exported):
    launch([sys.executable, "-c", WATCHING_OPENVINO, exported("classify")[2]])


@pytest.mark.parametrize("shape", [(1, 32, 32), (3, 64, 160), (1, 640, 608)])
def test_a_dense_file_takes_any_batch_and_size(exported, shape):
    run, _, file = exported("segment")
    images = torch.rand(shape[0], 3, *shape[1:], generator=torch.Generator().manual_seed(0))
    (logits,) = onnxruntime.InferenceSession(file).run(None, {"image": images.numpy()})
    np.testing.assert_allclose(logits, foveal.load(run).predictor.network.module(images), atol=1e-3)


def test_the_commands_take_the_file(exported, tmp_path, capsys):
    run, data, file = exported("classify")
    for name, model in (("file", file), ("run", run)):
        assert main(["predict", str(model), str(data / "val"), "--out", str(tmp_path / name)]) == 0
    own, wanted = (json.loads((tmp_path / name / "predictions.json").read_text()) for name in ("file", "run"))
    assert [each["label"] for each in own] == [each["label"] for each in wanted]
    capsys.readouterr()
    assert main(["eval", str(file), str(data), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["samples"] == len(own)


@pytest.mark.parametrize("task", ["classify", "segment"])
def test_the_example_agrees_with_foveal_and_imports_neither_it_nor_torch(task, exported):
    run, data, file = exported(task)
    image = sorted(data.rglob("*.png"))[0]
    done = launch([sys.executable, "-X", "importtime", EXAMPLE, file, image])
    assert not {"torch", "foveal"} & {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    (result,) = foveal.load(run).predict(image)
    said = dict(each.rsplit(" ", 1) for each in done.stdout.strip().split("\t")[1].split(", "))
    if task == "classify":
        wanted = {"unfamiliar: " * result.unfamiliar + result.label: result.confidence}
    else:
        wanted = {name: np.mean(result.mask == at) for at, name in enumerate(result.classes)}
    assert {name: float(value) for name, value in said.items()} == pytest.approx(wanted, abs=2e-3)


def test_the_example_reads_a_detector_s_final_boxes(exported):
    run, data, file = exported("detect")
    images = sorted(data.rglob("val/*.png"))[:4]
    lines = launch([sys.executable, EXAMPLE, file, *images]).stdout.splitlines()
    said = [each.split() for line in lines for each in line.split("\t")[1].split(", ") if each]
    wanted = [each for result in foveal.load(run).predict(images) for each in result.objects]
    assert [words[0] for words in said] == [each.label for each in wanted] != []
    numbers = np.array([words[1:] for words in said], float)
    assert numbers[:, 0] == pytest.approx([each.score for each in wanted], abs=2e-3)
    assert numbers[:, 1:] == pytest.approx(np.array([each.xyxy for each in wanted]), abs=0.1)


def with_shifted(file, *names, by):
    """The file's graph, with `by` added to the weights whose names end in `names`."""
    graph = onnx.load(file)
    for name in names:
        bias = next(each for each in graph.graph.initializer if each.name.endswith(name))
        bias.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(bias) + np.float32(by), bias.name))
    return graph


def test_a_detector_whose_boxes_differ_from_pytorch_s_is_not_written(exported, tmp_path, monkeypatch):
    run, _, file = exported("detect")
    graph = with_shifted(file, "refiner.edges.bias", by=0.5)
    monkeypatch.setattr(export, "traced", lambda *_: graph)
    with pytest.raises(foveal.RunFailed, match="differ from PyTorch's"):
        foveal.export(run, tmp_path / "wrong.onnx")


def test_the_check_of_a_detector_that_finds_nothing_says_that_it_compared_nothing(
    exported, tmp_path, capsys, monkeypatch
):
    run, _, file = exported("detect")
    predictor = foveal.load(run, "cpu").predictor
    layers = predictor.network.module.proposer.classes
    for layer in layers:
        layer.bias.sub_(50)
    graph = with_shifted(file, *(f"proposer.classes.{at}.bias" for at in range(len(layers))), by=-50)
    monkeypatch.setattr(export, "traced", lambda *_: graph)
    assert export.export(predictor, run, tmp_path / "blind.onnx", data=None, int8=False)["difference"] is None
    assert "No object was compared" in capsys.readouterr().err


@pytest.mark.parametrize(("task", "operator"), [("classify", "QuantizeLinear"), ("segment", "MatMulInteger")])
def test_int8_reports_what_its_file_scores(task, operator, exported, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "MOST_LOSS", 0.2)  # a few images are many points here
    run, data, file = exported(task)
    result = foveal.export(run, out := tmp_path / "int8.onnx", int8=True)
    assert operator in {node.op_type for node in onnx.load(out).graph.node}
    assert result["layers"]["float"] == 0
    for name, model in (("float", run), ("int8", out)):
        assert result["scores"][name] == pytest.approx(foveal.load(model).evaluate(data)[result["metric"]], abs=1e-3)
    if task == "classify":
        exact, rounded = (
            next(onnx.numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer if "onset" in each.name)
            for path in (file, out)
        )
        assert rounded > exact, "what rounding adds to an image's distance must not make it unfamiliar"
        black, own = np.zeros((32, 32, 3), np.uint8), sorted(data.glob("train/*/*.png"))[0]
        assert [each.unfamiliar for each in foveal.load(out).predict([black, own])] == [True, False]
    images = np.random.default_rng(0).random((2, 3, 32, 32), np.float32) * np.float32([0.2, 1])[:, None, None, None]
    network = foveal.load(out).predictor.network
    with pytest.raises(foveal.UsageError, match=r"int8\.onnx is in int8"):
        foveal.load(out, "openvino")
    assert np.array_equal(network(images)[0][:1], network(images[:1])[0]), "the others in a batch change nothing"


def test_int8_kernels_keep_their_sums_in_seven_bits(exported, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "MOST_LOSS", 1.0)
    run, _, file = exported("classify")
    foveal.export(run, small := tmp_path / "int8.onnx", int8=True)
    exact, coded = (
        {each.name: onnx.numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer}
        for path in (file, small)
    )
    filters = [name for name, each in exact.items() if each.ndim == 4 and f"{name}_quantized" in coded]
    assert {exact[name].shape[2] for name in filters} == {1, 3}
    for name in filters:
        codes = coded[f"{name}_quantized"]
        errors = codes - exact[name] / coded[f"{name}_scale"][:, None, None, None]
        assert np.abs(codes).max() == 64
        assert np.abs(errors).max() < 1
        assert np.abs(errors.sum(axis=(2, 3) if codes.shape[2] > 1 else 1)).max() < 0.501


def test_layers_that_int8_would_ruin_stay_in_float(exported, tmp_path, monkeypatch):
    from foveal.workflows.int8 import Quantiser

    def ruinous(self, groups, quantised=Quantiser.quantised):
        graph = quantised(self, groups)
        if self.groups[2] in groups:
            head = next(each for each in graph.graph.initializer if each.name.endswith("linear.bias"))
            head.CopyFrom(onnx.numpy_helper.from_array(1e3 * np.eye(*head.dims, dtype=np.float32)[0], head.name))
        return graph

    monkeypatch.setattr(Quantiser, "quantised", ruinous)
    monkeypatch.setattr(export, "MOST_LOSS", 0.1)
    result = foveal.export(exported("classify")[0], tmp_path / "int8.onnx", int8=True)
    assert 0 < result["layers"]["float"] < result["layers"]["int8"]
    assert result["scores"]["int8"] >= result["scores"]["float"] - 0.1


def test_a_graph_that_differs_from_pytorch_is_not_written(exported, tmp_path, monkeypatch):
    run, _, file = exported("classify")
    graph = with_shifted(file, "linear.bias", by=0.01)
    monkeypatch.setattr(export, "traced", lambda *_: graph)
    with pytest.raises(foveal.RunFailed, match=r"differ from PyTorch's by 0\.01"):
        foveal.export(run, tmp_path / "wrong.onnx")
    assert not list(tmp_path.iterdir())


def test_the_file_knows_the_images_that_its_run_trained_on(exported, photos, tmp_path):
    file = exported("classify")[2]
    for at, path in enumerate(sorted(photos.rglob("*.png"))):
        (tmp_path / "mixed" / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tmp_path / "mixed" / path.parent.name / f"renamed-{at}.png")
    model = foveal.load(file)
    assert scores(model.evaluate(tmp_path / "mixed")) == pytest.approx(scores(model.evaluate(photos)))


def test_compare_scores_and_times_a_file_beside_its_run(exported):
    run, data, file = exported("classify")
    alone = foveal.compare(file)["runs"][0]
    assert (alone["state"], alone["scores"], alone["milliseconds"]) == ("exported", {}, None)
    assert alone["megabytes"] == len(file.read_bytes()) / 1e6 and all("--data" in note for note in alone["notes"])
    comparison = foveal.compare(run, file, data=data, speed=False)
    own, shipped = comparison["runs"]
    assert shipped["scores"] == pytest.approx(own["scores"], abs=1e-3) and not comparison["differing_settings"]
    timed = foveal.compare(run, file, data=data, device="openvino")["runs"]
    assert [each["timed_in"] for each in timed] == ["PyTorch, cpu", "openvino"] and timed[1]["milliseconds"] > 0


def test_a_file_of_format_1_knows_the_unsplit_data_of_its_run(exported, photos, tmp_path):
    graph, path = onnx.load(exported("classify")[2]), next((photos / "train").rglob("*.png"))
    name = path.relative_to(photos / "train").as_posix().encode()
    witness = {hashlib.sha256(name).hexdigest()[:16]: hashlib.sha256(path.read_bytes()).hexdigest()[:16]}
    kept = {each.key: each.value for each in graph.metadata_props if each.key not in ("held_out", checksums.KEY)}
    onnx.helper.set_model_props(graph, kept | {"foveal_format": "1", "trained_on": json.dumps(witness)})
    onnx.save(graph, tmp_path / "old.onnx")
    model = foveal.load(tmp_path / "old.onnx")
    assert [model.evaluate(photos / split)["samples"] for split in ("train", "val")] == [4 * round(24 / 5), 24]


@pytest.mark.parametrize("name", ["recurrent", "register"])
def test_a_model_that_cannot_be_exported_says_why(name, stored_model, tmp_path):
    with pytest.raises(foveal.UsageError, match=f"{name}.* cannot be exported: it"):
        foveal.export(stored_model(name)[0], tmp_path / "model.onnx")


def test_int8_without_data_asks_for_it(stored_model, tmp_path):
    with pytest.raises(foveal.UsageError, match="Pass --data"):
        foveal.export(stored_model("classify")[0], tmp_path / "model.onnx", int8=True)


def test_other_files_are_neither_replaced_nor_loaded(exported, tmp_path):
    run, _, file = exported("classify")
    graph = onnx.load(file)
    Image.new("RGB", (8, 8)).save(tmp_path / "photo.onnx", "PNG")
    (tmp_path / "short.onnx").write_bytes(file.read_bytes()[:5000])
    for name, version in (("foreign", {}), ("later", {"foveal_format": "3"})):
        onnx.helper.set_model_props(graph, version)
        onnx.save(graph, tmp_path / f"{name}.onnx")
    causes = {"photo": "not an ONNX file", "short": "damaged", "foreign": "did not write", "later": "Upgrade foveal"}
    for name, cause in causes.items():
        before = (path := tmp_path / f"{name}.onnx").read_bytes()
        with pytest.raises(foveal.UsageError, match=f"{name}.onnx.*{cause}"):
            foveal.load(path)
        with pytest.raises(foveal.UsageError, match="Name a new file"):
            foveal.export(run, path)
        assert path.read_bytes() == before


def test_a_file_with_a_changed_byte_is_refused(exported, tmp_path):
    whole, path = exported("classify")[2].read_bytes(), tmp_path / "changed.onnx"
    metadata = whole.index(b"foveal_checksum") - 4  # from its entry's tag and length on
    for at in [*range(0, len(whole), len(whole) // 20), *range(metadata, metadata + 120), len(whole) - 1]:
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with pytest.raises(foveal.UsageError, match=r"changed\.onnx is damaged"):
            foveal.load(path)


def test_a_file_without_a_checksum_predicts_unless_a_weight_is_not_finite(exported, tmp_path):
    file, image = exported("classify")[2], np.zeros((32, 32, 3), np.uint8)
    graph, path = onnx.load(file), tmp_path / "old.onnx"
    onnx.helper.set_model_props(graph, {e.key: e.value for e in graph.metadata_props if e.key != "foveal_checksum"})
    onnx.save(graph, path)
    assert foveal.load(path).predict(image) == foveal.load(file).predict(image)
    bias = next(each for each in graph.graph.initializer if each.name.endswith("linear.bias"))
    bias.CopyFrom(onnx.numpy_helper.from_array(np.full(bias.dims, np.nan, np.float32), bias.name))
    onnx.save(graph, path)
    with pytest.raises(foveal.UsageError, match=r"old\.onnx is damaged"):
        foveal.load(path).predict(image)


def test_a_missing_extra_gives_its_install_line(stored_model, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(foveal.UsageError, match=r"onnxscript.*foveal\[export\]"):
        foveal.export(stored_model("classify")[0], tmp_path / "model.onnx")
