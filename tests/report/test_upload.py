"""Logging to MLflow and Weights & Biases, read back from their own stores."""

import json
import os
import struct
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from toy import Crash, Crashing, Toy, fit, last_bytes, records

import foveal
from foveal.report import upload
from foveal.report.reporter import Reporter

SETTINGS = {"steps": 20, "batch_size": 8, "checkpoint_every": 4, "val_every": 6}


class Server(ThreadingHTTPServer):
    """As much of an MLflow server as a run needs. While `is_down`, it answers 503."""

    def __init__(self, artifacts):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.info = {"run_id": "1" * 32, "start_time": 1, "lifecycle_stage": "active", "artifact_uri": str(artifacts)}
        self.requests, self.metrics, self.is_down = [], [], False
        self.may_answer = threading.Event()
        self.may_answer.set()


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        server.requests.append(self.path)
        server.may_answer.wait()
        if server.is_down or not self.path.startswith("/"):
            return self.send_error(503)
        server.metrics += body.get("metrics", [])
        server.info["status"] = body.get("status", server.info.get("status", "RUNNING"))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"run": {"info": server.info}, "run_info": server.info}).encode())

    do_GET = do_POST = do_CONNECT = answer

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """It is also the proxy for every other host, so a library that calls one reaches only it and fails the test."""
    server = Server(tmp_path / "artifacts")
    server.handle_error = lambda *_: None  # an uploader that was given up has hung up
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    for name in [name for name in os.environ if name.upper().startswith(("MLFLOW_", "WANDB_"))]:
        monkeypatch.delenv(name)
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "WANDB_ERROR_REPORTING": "false"}
    places = {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    proxies = {"http_proxy": server.url, "https_proxy": server.url, "no_proxy": "127.0.0.1"}
    proxies |= {name.upper(): value for name, value in proxies.items()}
    for name, value in (quiet | places | proxies | {"WANDB_MODE": "offline"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(upload, "PATIENCE_SECONDS", 200)  # for a busy machine
    yield server
    server.may_answer.set()
    server.shutdown()
    server.server_close()
    assert [path for path in server.requests if not path.startswith("/")] == []


def crash_and_resume(run, service):
    """Steps 13 and 14 are taken twice. The weights must be those of a run that was neither stopped nor logged."""
    with pytest.raises(Crash):
        fit(run, Crashing(hazards=True, crash_at=15), log_to=service, **SETTINGS)
    result = fit(run, Toy(hazards=True), log_to=service, threads=1, **SETTINGS)
    assert last_bytes(run) == last_bytes(fit(run.with_name("plain"), Toy(hazards=True), **SETTINGS).folder)
    return result


def curves(run):
    lines = records(run)
    return {
        "train/loss": [(line["step"], line["loss"]) for line in lines],
        "val/loss": [(line["step"], line["val"]["loss"]) for line in lines if "val" in line],
    }


def final_scores(result):
    low, high = result.intervals["loss"]
    return {"final/loss": result.metrics["loss"], "final/loss_low": low, "final/loss_high": high, "final/samples": 11}


def wait_for(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_resumed_run_is_one_mlflow_run_with_every_step_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "points")
    result = crash_and_resume(tmp_path / "run", "mlflow")
    assert "warning" not in capsys.readouterr().err

    import mlflow

    client = mlflow.MlflowClient(f"sqlite:///{tmp_path / 'mlflow.db'}")
    (run,) = client.search_runs([client.get_experiment_by_name("points").experiment_id])
    assert (run.info.run_name, run.info.status) == ("run", "FINISHED")
    assert run.data.params.items() >= {"task": "Toy", "steps": "20", "lr": "0.001"}.items()
    for name, points in curves(result.folder).items():
        assert sorted((each.step, each.value) for each in client.get_metric_history(run.info.run_id, name)) == points
    assert run.data.metrics.items() >= final_scores(result).items()
    (report,) = (tmp_path / "mlruns").rglob("report.html")
    assert [each.path for each in client.list_artifacts(run.info.run_id)] == [report.name]
    assert report.read_bytes() == result.report.read_bytes()


def wandb_records(path):
    """A .wandb file is a LevelDB log after a header of 7 bytes: blocks of 32 kB, with records in fragments."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, record = path.read_bytes(), 7, b""
    while at < len(content):
        if (left := -at % 32768) < 7:
            at += left
        _, length, kind = struct.unpack_from("<IHB", content, at)
        record += content[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # the whole, or the last fragment
            yield Record.FromString(record)
            record = b""


def values(items):
    return {each.key or ".".join(each.nested_key): json.loads(each.value_json) for each in items}


def test_a_resumed_run_is_one_wandb_run_with_every_step_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_PROJECT", "points")
    result = crash_and_resume(tmp_path / "run", "wandb")
    assert "warning" not in capsys.readouterr().err

    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns)
    stored = [record for path in files for record in wandb_records(path)]

    def of_kind(kind):
        return [getattr(record, kind) for record in stored if record.HasField(kind)]

    ((_, name, project),) = {(run.run_id, run.display_name, run.project) for run in of_kind("run")}
    assert (name, project) == ("run", "points")
    assert [each.exit_code for each in of_kind("exit")] == [255, 0]
    assert values(item for each in of_kind("config") for item in each.update).items() >= {"steps": 20}.items()
    rows = [values(each.item) for each in of_kind("history")]
    assert [row["_step"] for row in rows] == list(range(20))
    for name, points in curves(result.folder).items():
        assert [(row["step"], row[name]) for row in rows if name in row] == points
    assert values(item for each in of_kind("summary") for item in each.update).items() >= final_scores(result).items()
    ((report,),) = [each.manifest.contents for each in of_kind("artifact")]
    assert (report.path, report.size) == ("report.html", result.report.stat().st_size)


def test_a_server_that_fails_in_mid_run_warns_and_gets_the_rest_later(tmp_path, server, monkeypatch, capsys):
    class Outage(Toy):
        name = "Toy"

        def loss(self, model, batch):
            if self.calls == 10 and not server.is_down:
                wait_for(lambda: any(each["step"] == 8 for each in server.metrics))
                server.is_down = True
            return super().loss(model, batch)

        def score(self, counts):
            return super().score(counts) | {"ap@50": 0.5}

    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url.replace("//", "//me:my-password@"))
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    run = fit(tmp_path / "run", Outage(hazards=True), log_to="mlflow", **SETTINGS).folder
    assert last_bytes(run) == last_bytes(fit(tmp_path / "plain", Toy(hazards=True), **SETTINGS).folder)
    said = capsys.readouterr().err
    assert said.count("warning: Logging to MLflow failed") == 1 and "sends the rest" in said
    assert max(each["step"] for each in server.metrics) == 8

    server.is_down = False
    fit(run, Toy(hazards=True), log_to="mlflow", **SETTINGS)
    for name, points in curves(run).items():
        assert [(each["step"], each["value"]) for each in server.metrics if each["key"] == name] == points
    assert "val/ap_50" in {each["key"] for each in server.metrics}
    assert server.info["status"] == "FINISHED" and (tmp_path / "artifacts/report.html").exists()
    assert "my-password" not in said
    assert not [path for path in run.rglob("*") if path.is_file() and b"my-password" in path.read_bytes()]

    server.requests.clear()
    fit(run, Toy(hazards=True), log_to="mlflow", **SETTINGS)
    assert not server.requests and "warning" not in capsys.readouterr().err


def test_a_server_that_never_answers_holds_nothing_up(tmp_path, server, monkeypatch, capsys):
    class Waiting(Toy):
        def loss(self, model, batch):
            wait_for(lambda: server.requests)
            return super().loss(model, batch)

    server.may_answer.clear()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "3600")
    monkeypatch.setattr(upload, "PATIENCE_SECONDS", 0.2)
    assert fit(tmp_path / "run", Waiting(), log_to="mlflow", **SETTINGS).steps == 20
    assert "MLflow does not have all of this run" in capsys.readouterr().err


def test_training_goes_on_when_its_uploads_folder_is_taken_away(tmp_path, server, monkeypatch, capsys):
    class Tidying(Toy):
        def loss(self, model, batch):
            if (tmp_path / "run/uploads/mlflow.log").exists():
                (tmp_path / "run/uploads").rename(tmp_path / "bin")
            return super().loss(model, batch)

    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url)
    monkeypatch.setattr(upload, "PATIENCE_SECONDS", 0.2)
    assert fit(tmp_path / "run", Tidying(), log_to="mlflow", **SETTINGS).steps == 20
    assert capsys.readouterr().err.count("The messages of MLflow are lost") == 1


def test_only_the_main_process_logs(tmp_path):
    with Reporter(silent=True) as reporter:
        reporter.start_upload("mlflow", tmp_path, {})
        reporter.checkpointed()
        reporter.finish_upload({"loss": 1.0}, {})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("service", ["mlflow", "wandb"])
def test_a_missing_package_is_refused_before_anything_is_written(service, tmp_path, monkeypatch):
    (tmp_path / "wandb").mkdir()  # W&B's output folder is no package
    monkeypatch.delitem(sys.modules, service, raising=False)
    trainer = foveal.Trainer(Toy(), foveal.TrainConfig(out="run", log_to=service))
    with monkeypatch.context() as patch, pytest.raises(foveal.UsageError, match=rf"pip install 'foveal\[{service}\]'"):
        patch.setattr(sys, "path", [str(tmp_path)])
        trainer.fit()
    assert not (tmp_path / "run").exists()
