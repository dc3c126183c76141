"""`foveal compare` against the runs' own files, and against `foveal eval`."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from photos import TINY, cli_json, cli_result, write_photos
from toy import fit, records

import foveal
from foveal.datasets.splits import History
from foveal.predict import speed

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(autouse=True)
def quick_timing(monkeypatch):
    monkeypatch.setattr(speed.milliseconds, "__defaults__", (0.0,))


def train(data, out, **settings):
    return foveal.train("classify", data, out=out, **TINY | {"steps": 3, "workers": 0} | settings).folder


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"), {"train/a": 6, "train/b": 6, "val/a": 4, "val/b": 4})


@pytest.fixture(scope="module")
def runs(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return train(photos, folder / "slow", lr=0.001), train(photos, folder / "[red]fast", lr=0.02, cache_mb=5)


def test_like_runs_show_their_own_figures_and_only_the_settings_that_differ(runs, capsys):
    comparison = cli_json(capsys, "compare", *runs)
    assert (comparison["differing_settings"], comparison["warnings"]) == (["lr"], [])
    for row, run in zip(comparison["runs"], runs, strict=True):
        result = json.loads((run / "result.json").read_text())
        assert (row["metric"], row["scores"]["top1"]) == ("top1", result["metrics"]["top1"])
        assert (row["intervals"], row["steps"], row["samples"]) == (result["intervals"], 3, 8)
        assert row["train_seconds"] == records(run)[-1]["seconds"]
        assert row["megabytes"] == len((run / "model.safetensors").read_bytes()) / 1e6
        assert row["milliseconds"] > 0
    assert foveal.compare(runs, speed=False) == foveal.compare(*runs, speed=False)


def test_the_table_has_a_column_for_each_run_or_a_row_for_each_of_many(runs, tmp_path, capsys):
    code, text, _ = cli_result(capsys, "compare", *runs, "--no-speed")
    lines = {line.split()[0]: line.split()[1:] for line in text.splitlines() if line}
    assert code == 0 and lines["run"] == list(map(str, runs)) and lines["--lr"] == ["0.001", "0.02"]
    low, high = json.loads((runs[0] / "result.json").read_text())["intervals"]["top1"]
    assert lines["top1"][1:3] == [f"[{low:.4f},", f"{high:.4f}]"] and "ms" not in lines

    many = [shutil.copytree(runs[0], tmp_path / str(number)) for number in range(9)]
    _, text, _ = cli_result(capsys, "compare", *many, "--no-speed")
    assert [line.split()[0] for line in text.splitlines()[:10]] == ["run", *map(str, many)]


@pytest.mark.parametrize(
    ("change", "settings", "warning"),
    [
        (lambda data: None, {}, None),
        (lambda data: (data / "train/a/0.png").unlink(), {}, None),
        (lambda data: None, {"val_samples": 4}, "samples of different size: 8 samples"),
        (lambda data: (data / "val/a/0.png").unlink(), {}, "on different data"),
        (lambda data: (data / "val/a/0.png").rename(data / "val/b/9.png"), {}, "same files with different labels"),
    ],
)
def test_unlike_validations_are_named(change, settings, warning, photos, runs, tmp_path):
    change(data := shutil.copytree(photos, tmp_path / "data"))
    warnings = foveal.compare(runs[0], train(data, tmp_path / "run", **settings), speed=False)["warnings"]
    assert [warning in each and "--data" in each for each in warnings] == ([True] if warning else [])


def test_with_data_the_scores_are_those_of_eval(runs, tmp_path):
    data = write_photos(tmp_path, {"test/a": 7, "test/b": 5}, seed=1)
    comparison = foveal.compare(runs, data=data, split="test")
    for row, run in zip(comparison["runs"], runs, strict=True):
        wanted = foveal.load(run).evaluate(data, "test")
        assert row["scores"] == pytest.approx({name: wanted[name] for name in row["scores"]})
        low, high = row["intervals"]["top1"]
        assert row["samples"] == 12 and low <= wanted["top1"] <= high and low < high
    assert any(f"5 images of {data}" in note for note in comparison["notes"])


def test_unsplit_data_is_scored_where_no_run_has_trained(tmp_path):
    data = write_photos(tmp_path / "all", {"a": 20, "b": 20}, seed=2)
    few = shutil.copytree(data, tmp_path / "few", ignore=shutil.ignore_patterns("1*"))
    others = shutil.copytree(data, tmp_path / "others", ignore=shutil.ignore_patterns("[05-9].png"))
    both = [train(each, tmp_path / f"{each.name}-run") for each in (few, others)]
    items = [item for run in both for item in json.loads((run / "data.json").read_text())["items"].items()]
    unseen = 40 - len({name for name, entry in items if " train " in entry})
    assert [row["samples"] for row in foveal.compare(both, data=data, speed=False)["runs"]] == [unseen, unseen]


@given(
    st.lists(
        st.dictionaries(st.sampled_from("abc"), st.tuples(st.sampled_from("123"), st.sampled_from(["train", "val"])))
    )
)
def test_a_joined_history_has_trained_on_what_any_has(runs):
    joined = History.joined([History.of({name: f"{d} {split} x" for name, (d, split) in run.items()}) for run in runs])
    seen = [(name, *entry) for run in runs for name, entry in run.items()]
    trained = {digest for _, digest, split in seen if split == "train"}
    for name, digest, _ in seen:
        assert joined.split_of(name, digest) == ("train" if digest in trained else "val")


def test_a_run_whose_data_is_gone_keeps_all_but_its_speed(photos, tmp_path):
    run = train(data := shutil.copytree(photos, tmp_path / "data"), tmp_path / "run")
    shutil.rmtree(data)
    (row,) = foveal.compare(run)["runs"]
    assert row["scores"] and row["milliseconds"] is None and f"not in {data}" in row["notes"][0]


def test_every_kind_of_run_gets_a_row_and_its_reasons(runs, photos, stored_model, tmp_path):
    own = fit(tmp_path / "own", steps=2).folder
    finished_in_format_1 = shutil.copytree(STORED / "1/unfinished", tmp_path / "old")
    (finished_in_format_1 / "result.json").write_text(
        '{"format": 1, "steps": 20, "metrics": {"loss": 1.5, "samples": 11}}'
    )
    running = shutil.copytree(STORED / "1/unfinished", tmp_path / "running")
    with (running / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1')
    paths = [runs[0], own, finished_in_format_1, running, stored_model("classify")[0], stored_model("outline")[0]]
    comparison = foveal.compare(paths, photos)
    _, own, old, running, weights, outline = rows = comparison["runs"]
    assert [row["state"] for row in rows] == [*["finished"] * 3, "unfinished", *["weights only"] * 2]
    assert "not built in" in own["notes"][0] and own["intervals"]["loss"]
    assert old["scores"] == {"loss": 1.5} and "flatters" in old["notes"][0]
    latest = [record for record in records(STORED / "1/unfinished") if "val" in record][-1]
    assert running["scores"] == {"loss": latest["val"]["loss"]} and f"step {latest['step']}" in running["notes"][1]
    assert weights["settings"]["size"] == 56 and weights["milliseconds"] and not weights["scores"]
    assert "more than an image" in outline["notes"][1]
    for words, warning in zip(["Left out", "tasks differ", "no record of what"], comparison["warnings"], strict=True):
        assert words in warning

    scored, own = foveal.compare(paths[:2], data=photos, speed=False)["runs"]
    assert scored["scores"] and not own["scores"] and "not scored" in own["notes"][0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Name the runs"),
        ("RUN nowhere", "There is no nowhere"),
        ("DATA", "has no model.json"),
        ("RUNS", "is a folder of runs"),
        ("RUN --split test", "Pass --data too"),
        ("RUN --data nowhere", "--data nowhere does not exist"),
        ("RUN --data DATA --split tset", "--split is train, val, test or all"),
        ("RUN --device gpu", "--device is auto"),
    ],
)
def test_mistakes_exit_2(arguments, message, runs, photos, capsys):
    places = {"RUN": runs[0], "RUNS": runs[0].parent, "DATA": photos}
    code, text, error = cli_result(capsys, "compare", *(places.get(word, word) for word in arguments.split()))
    assert (code, text) == (2, "") and message in error


def test_the_time_is_the_median_over_whole_passes_without_the_first_call(monkeypatch):
    class Clocked:
        now, calls = 0.0, 0

        def results(self, images):
            self.now += float(images[0].name) + 100 * (not self.calls)
            self.calls += 1

    predictor = Clocked()
    monkeypatch.setattr(speed.time, "perf_counter", lambda: predictor.now)
    assert speed.milliseconds(predictor, [Path("1"), Path("2"), Path("9")], seconds=115) == 2000
    assert predictor.calls == 1 + 2 * 3
