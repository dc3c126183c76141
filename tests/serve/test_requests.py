"""Bad input, the limits, the queue, and the server as a process."""

import contextlib
import dataclasses
import io
import os
import re
import signal
import socket
import struct
import subprocess
import sys
import urllib.error
import urllib.request
import zlib

import numpy as np
import pytest
import tifffile
from annotator import until
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from served import Client, Gate, answer_on, serving

import foveal

NOISE = Image.fromarray(np.random.default_rng(0).integers(256, size=(24, 32, 3), dtype=np.uint8))
FORM = {"Content-Type": 'multipart/form-data; boundary="a b"'}
LIMIT = 100_000


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def tiff_of(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, compression="zlib", **options)
    return file.getvalue()


def png_head(width, height, bits=8):
    """A PNG that ends after its header, so that decoding it would fail."""
    chunk = b"IHDR" + struct.pack(">IIBBBBB", width, height, bits, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + chunk + struct.pack(">I", zlib.crc32(chunk)) + b"\0\0\1\0IDAT"


def bmp_head(side):
    return (content := saved(NOISE, "BMP"))[:18] + struct.pack("<II", side, side) + content[26:54]


def form_of(*parts):
    head = b'--a b\r\nContent-Disposition: form-data; name="file"; filename="a.png"\r\n\r\n'
    return b"".join(head + part + b"\r\n" for part in parts) + b"--a b--\r\n"


PNG = saved(NOISE, "PNG")
MANY_BANDS = tiff_of(np.zeros((9, 600, 600), np.uint8), photometric="minisblack", planarconfig="separate")


@pytest.fixture(scope="module")
def gate(run_of):
    return Gate(run_of("classify"))


@pytest.fixture(scope="module")
def client(gate):
    with serving(gate.model, max_megabytes=LIMIT / 1e6, max_megapixels=1, queue=4) as client:
        yield client


@pytest.mark.parametrize(
    ("body", "query", "status", "words"),
    [
        (b"", "", 400, "empty"),
        (b"photo.jpg", "", 415, "--data-binary @"),
        (b'{"image": "aGk="}', "", 415, "no image in a known format"),
        (saved(NOISE, "EPS"), "", 415, "no image in a known format"),
        (PNG[:900], "", 422, "truncated"),
        (PNG[:18], "", 422, "cannot be read"),
        (tiff_of(np.zeros((8, 8, 2), np.uint16), planarconfig="contig"), "", 422, "2 bands"),
        (png_head(1001, 1000), "", 413, "1,001×1,000 pixels, and the limit is 1,000,000"),
        (png_head(1000, 1000), "", 422, "cannot be read"),
        (png_head(9000, 9000, bits=16), "", 413, "9,000×9,000"),
        (png_head(70_000, 1), "", 413, "65,535 pixels a side"),
        (bmp_head(2000), "", 413, "2,000×2,000"),
        (bmp_head(60_000), "", 413, "over 1,000,000 pixels"),
        (MANY_BANDS, "", 413, "of up to four bands"),
        (PNG, "min_score=0.5", 400, "This model takes page, draw"),
        (PNG, "drew=1", 400, "Did you mean draw?"),
        (PNG, "draw=perhaps", 400, "draw takes true or false"),
        (PNG, "page=0", 400, "page must be at least 1"),
        (PNG, "page=2", 422, "1 page"),
        (PNG, "%ff=%00", 400, "no parameter"),
    ],
    ids=lambda value: len(value) if isinstance(value, bytes) else value,
)
def test_bad_input_gets_a_4xx_with_its_cause(client, body, query, status, words):
    assert words in client.predict(body, query, status)["error"]


@given(st.sampled_from(["JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "PPM"]), st.data())
def test_a_damaged_file_is_answered_or_refused_and_never_fails_the_server(client, kind, data):
    content = bytearray(saved(NOISE, kind))
    assert client.predict(content)
    for place, value in data.draw(st.dictionaries(st.integers(0, 200), st.integers(0, 255), max_size=6)).items():
        content[place] = value
    status, _ = client.ask("POST", "/predict", content[: data.draw(st.none() | st.integers(1, len(content)))])
    assert status in (200, 413, 415, 422)


def test_a_body_may_be_raw_under_any_type_chunked_or_a_form(client):
    expected = client.predict(PNG)
    as_curl = {"Content-Type": "application/x-www-form-urlencoded"}
    assert client.predict(PNG, headers=as_curl) == expected
    stripped = saved(NOISE, "JPEG").translate(None, b"\0\r\n")
    assert "--data-binary" in client.predict(stripped, expect=422, headers=as_curl)["error"]
    assert client.predict(iter([PNG[:5], PNG[5:]])) == expected
    assert client.predict(form_of(PNG), headers=FORM) == expected
    for body in (form_of(), form_of(PNG, b"0.5"), form_of(PNG)[:-12], PNG):
        assert "just one part" in client.predict(body, expect=400, headers=FORM)["error"]


def test_a_large_body_is_refused_before_it_is_sent_and_also_when_chunked(client):
    assert client.predict(PNG.ljust(LIMIT))
    assert answer_on(client.begin(b"", LIMIT + 1, "Expect: 100-continue\r\n"))[0] == 413
    assert "0.1 MB" in client.predict(iter([PNG.ljust(LIMIT), b" "]), expect=413)["error"]


def test_a_client_that_sends_all_before_it_reads_still_gets_the_refusal(client):
    with pytest.raises(urllib.error.HTTPError, match="413") as refused:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(client.url + "predict", bytes(30 << 20))
    refused.value.close()


def test_other_sites_and_wrong_routes_are_refused(client):
    for headers in ({"Host": "other.example"}, {"Origin": "http://other.example"}, {"Sec-Fetch-Site": "cross-site"}):
        client.predict(PNG, expect=403, headers=headers)
    for method, path, status in (("GET", "/predict", 405), ("POST", "/", 405), ("GET", "/page/../routes.py", 404)):
        response, content = client.raw(method, path)
        assert response.status == status and b"POST /predict" in content


def test_what_waits_is_one_batch_and_what_finds_the_queue_full_gets_503(client, gate, scenes):
    bodies = [scenes[0].read_bytes(), PNG[:900], scenes[1].read_bytes(), scenes[2].read_bytes()]
    with gate.closed(client, PNG):
        queued = [client.begin(body) for body in bodies]
        until(lambda: client.waiting() == 4)
        assert "queue is full" in client.predict(PNG, expect=503)["error"]
    statuses, answers = zip(*map(answer_on, queued), strict=True)
    assert statuses == (200, 422, 200, 200) and gate.batches == [1, 3]
    expected = [each.confidence for each in gate.model.predict(scenes[:3])]
    assert [each["confidence"] for each in answers if "error" not in each] == pytest.approx(expected, abs=1e-5)


def test_a_client_that_leaves_frees_its_place_and_costs_no_work(client, gate):
    with gate.closed(client, PNG):
        leaving = [client.begin(PNG) for _ in range(4)]
        until(lambda: client.waiting() == 4)
        for each in leaving:
            each.close()
        until(lambda: client.waiting() == 0)
    assert client.predict(PNG) and gate.batches == [1, 1]


def test_unfinished_uploads_take_no_place_in_the_queue_and_only_so_much_memory(client):
    with contextlib.ExitStack() as stack:
        for _ in range(15):
            stack.enter_context(client.begin(bytes(LIMIT - 1), LIMIT))
        assert client.predict(PNG)
        stack.enter_context(client.begin(bytes(LIMIT - 1), LIMIT))
        until(lambda: client.ask("POST", "/predict", PNG)[0] == 503)
    until(lambda: client.ask("POST", "/predict", PNG.ljust(LIMIT))[0] == 200)


def test_an_upload_that_stalls_is_ended(gate):
    with serving(gate.model, upload_seconds=0.05) as client:
        status, answer = answer_on(client.begin(PNG[:9], len(PNG)))
    assert status == 408 and "0.05 s" in answer["error"]


def test_silent_connections_make_room_for_new_ones_and_a_waiting_one_stays(client, gate, monkeypatch):
    monkeypatch.setattr("foveal.serve.hosting.MOST_CONNECTIONS", 3)
    with gate.closed(client, PNG), contextlib.ExitStack() as stack:
        silent = [stack.enter_context(socket.create_connection(("127.0.0.1", client.port), 120)) for _ in range(3)]
        assert silent[0].recv(1) == b"" and client.waiting() == 0


def test_a_request_that_outlasts_the_time_to_stop_gets_503(gate, monkeypatch):
    monkeypatch.setattr("foveal.serve.hosting._STOPPING_SECONDS", 0.01)
    with serving(gate.model) as client:
        unfinished = client.begin(PNG[:9], len(PNG))
        assert client.waiting() == 0
        client.server.should_exit = True
        status, answer = answer_on(unfinished)
    assert status == 503 and "stopping" in answer["error"]


@pytest.mark.parametrize(
    ("quick_seconds", "threads", "workers"),
    [(0, "3", "1 worker"), (1000, "3", "3 workers"), (1000, "4,3", "4 workers"), (1000, "0", "2 workers")],
)
def test_only_a_quick_model_gets_a_worker_for_each_core(quick_seconds, threads, workers, gate, monkeypatch, capsys):
    monkeypatch.setattr("foveal.workflows.serve._QUICK_SECONDS", quick_seconds)
    monkeypatch.setattr("foveal.workflows.serve.usable_cores", lambda: 2)
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    with serving(gate.model, workers=None) as client:
        assert client.predict(PNG)
    assert workers in capsys.readouterr().err


def test_a_failure_of_the_model_is_a_500_and_the_server_goes_on(run_of):
    model, failures = foveal.load(run_of("classify")), []

    def network(images, real=model.predictor.network):
        if failures:
            raise failures.pop()
        return real(images)

    model.predictor = dataclasses.replace(model.predictor, network=network)
    with serving(model) as client:
        failures.append(MemoryError())
        assert "MemoryError" in client.predict(PNG, expect=500)["error"]
        assert client.predict(PNG)


WITHOUT_TORCH = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('foveal', None, '__main__')"


def test_an_exported_file_is_served_without_torch_behind_a_token_until_sigterm(run_of, scenes, tmp_path):
    foveal.export(run_of("classify"), file := tmp_path / "model.onnx")
    command = [sys.executable, "-c", WITHOUT_TORCH, "serve", file, "--port", "0", "--workers", "2"]
    token, log = "a-secret-of-mine", tmp_path / "log"
    with log.open("w") as stderr, contextlib.ExitStack() as stack:
        process = stack.enter_context(
            subprocess.Popen(command, stderr=stderr, env=os.environ | {"FOVEAL_TOKEN": token})
        )
        stack.callback(process.kill)
        until(lambda: "POST" in log.read_text() or process.poll() is not None)
        port = int(re.search(r"http://127.0.0.1:(\d+)/", log.read_text())[1])
        client = Client(port, {"Authorization": f"Bearer {token}"})
        assert client.api["security"] and client.predict(PNG, expect=401, headers={"Authorization": "Bearer wrong"})
        assert [client.raw("GET", path)[0].status for path in ("/", "/health", "/openapi.json")] == [401] * 3
        cookie = client.raw("GET", f"/?token={token}")[0].headers["Set-Cookie"].partition(";")[0]
        assert client.raw("POST", "/predict", PNG, {"Cookie": cookie})[0].status == 200

        content = scenes[0].read_bytes()
        begun = client.begin(content[:99], len(content))
        assert client.waiting() == 0
        process.send_signal(signal.SIGTERM)
        until(lambda: not is_listening(port))
        begun.sendall(content[99:])
        expected = foveal.load(file).predict(scenes[0])[0].probabilities
        assert answer_on(begun)[1]["probabilities"] == pytest.approx(expected, abs=1e-6)
        assert process.wait(120) == 0
    assert token not in log.read_text() and "Traceback" not in log.read_text()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
