"""`foveal serve` under many clients, against `predict` on the same files: rate, right answers and memory. For Linux.

python benchmarks/serve.py MODEL IMAGES [--seconds 300] [--clients 32] [-- FLAGS OF SERVE]

The clients share the server's cores, so they are bare sockets on one thread, and check each distinct answer afterwards.
"""

import argparse
import collections
import itertools
import json
import re
import selectors
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import launch
import machine
import numpy as np
from pycocotools import mask as coco

import foveal
from foveal.base.folders import find_images
from foveal.base.process import set_up_own_process

HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
SECONDS_BETWEEN_SAMPLES = 0.25
TOLERANCE = 1e-4
"""Another batch size or number of threads adds floats in another order. A score is also rounded to this.

It is also the share of an image's pixels that may change their class, since some all but tie.
"""


def rates_of_predict(model: foveal.Model, paths: list[Path], seconds: float) -> tuple[float, float]:
    """Images a second of `Model.predict`, and of the work of `foveal predict` without its start."""

    def write() -> None:
        with tempfile.TemporaryDirectory() as out:
            model.write_predictions(paths, out)

    def rate(work) -> float:
        start, count = time.perf_counter(), 0
        while (spent := time.perf_counter() - start) < seconds / 2:
            work()
            count += len(paths)
        return count / spent

    return rate(lambda: model.predict(paths)), rate(write)


@dataclass
class Client:
    """A kept-alive connection with one request at a time. `image` is None for one that asks for /health."""

    connection: socket.socket
    image: int | None = None
    sent_at: float = 0.0
    received: bytes = b""

    def send(self, request: bytes, image: int | None) -> None:
        self.image, self.sent_at, self.received = image, time.perf_counter(), b""
        self.connection.sendall(request)

    def answer(self) -> bytes | None:
        """Read what has come, and return the body once it is whole."""
        if not (chunk := self.connection.recv(1 << 16)):
            raise ConnectionError("the server closed a connection")
        self.received += chunk
        head, has_ended, body = self.received.partition(b"\r\n\r\n")
        return body if has_ended and len(body) == int(re.search(rb"content-length: (\d+)", head)[1]) else None


@dataclass
class Load:
    seconds: float = 0.0
    answers: collections.Counter = field(default_factory=collections.Counter)
    """How often each pair of an image's number and a body came."""
    latencies: list[float] = field(default_factory=list)
    health_latencies: list[float] = field(default_factory=list)
    megabytes: list[float] = field(default_factory=list)


def resident_megabytes(pid: int) -> float:
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6


def put_under_load(port: int, pid: int, paths: list[Path], clients: int, seconds: float) -> Load:
    head = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    requests = [head % len(content) + content for content in map(Path.read_bytes, paths)]
    turns = itertools.cycle(zip(requests, itertools.count()))
    selector, load = selectors.DefaultSelector(), Load()
    prober, *others = [Client(socket.create_connection(("127.0.0.1", port))) for _ in range(clients + 1)]
    for client in (prober, *others):
        selector.register(client.connection, selectors.EVENT_READ, client)
    start = time.perf_counter()
    for client in others:
        client.send(*next(turns))
    is_probing = False
    while clients:
        if not is_probing and time.perf_counter() > prober.sent_at + SECONDS_BETWEEN_SAMPLES:
            load.megabytes.append(resident_megabytes(pid))
            prober.send(HEALTH, None)
            is_probing = True
        for key, _ in selector.select(SECONDS_BETWEEN_SAMPLES):
            if (body := (client := key.data).answer()) is None:
                continue
            now = time.perf_counter()
            if client is prober:
                load.health_latencies.append(now - client.sent_at)
                is_probing = False
                continue
            load.latencies.append(now - client.sent_at)
            load.answers[client.image, body] += 1
            if now < start + seconds:
                client.send(*next(turns))
            else:
                selector.unregister(client.connection)
                clients -= 1
    load.seconds = time.perf_counter() - start
    return load


def is_right(answer: dict, own) -> bool:
    """Whether an answer says what the result of `Model.predict` does."""
    if "error" in answer:
        return False
    if "probabilities" in answer:
        errors = [abs(answer["probabilities"][name] - value) for name, value in own.probabilities.items()]
        return answer["label"] == own.label and max(errors) <= TOLERANCE
    if "masks" in answer:
        painted = sum(coco.decode(rle) * own.classes.index(name) for name, rle in answer["masks"].items())
        return painted.shape == own.mask.shape and (painted != own.mask).mean() <= TOLERANCE
    return len(answer["objects"]) == len(own.objects) and all(
        one["label"] == other.label and abs(one["score"] - other.score) <= 1.5 * TOLERANCE and has_shape(one, other)
        for one, other in zip(answer["objects"], own.objects, strict=True)
    )


def has_shape(item: dict, own) -> bool:
    if "segmentation" in item:
        return item["segmentation"] == own.rle or (coco.decode(item["segmentation"]) != own.mask).mean() <= TOLERANCE
    return np.allclose(item["bbox"], own.box_xywh, rtol=0, atol=0.025)  # corners are rounded to 0.01


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a run or an exported file")
    parser.add_argument("images", type=Path, help="a folder")
    parser.add_argument("flags", nargs="*", help="flags of foveal serve, after --")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--most-images", type=int, default=256)
    arguments = parser.parse_intermixed_args()
    set_up_own_process()
    paths = list(find_images(arguments.images))
    paths = paths[:: max(1, len(paths) // arguments.most_images)][: arguments.most_images]
    model = foveal.load(arguments.model)
    expected = model.predict(paths)
    timed_seconds = min(20, arguments.seconds / 3)
    before = rates_of_predict(model, paths, timed_seconds)

    command = [sys.executable, "-m", "foveal", "serve", arguments.model, "--port", "0", *arguments.flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(int(found[1]) for line in server.stderr if (found := re.search(r"http://\S+:(\d+)/", line)))
            load = put_under_load(port, server.pid, paths, arguments.clients, arguments.seconds)
        finally:
            server.terminate()
            print(server.stderr.read(), end="", file=sys.stderr)
    # A shared machine's speed drifts, so predict is timed on both sides of the server.
    in_python, as_command = np.mean([before, rates_of_predict(model, paths, timed_seconds)], axis=0)

    total = load.answers.total()
    wrong = sum(count for (at, body), count in load.answers.items() if not is_right(json.loads(body), expected[at]))
    fifths = np.array_split(load.megabytes, 5)
    print(f"{machine.describe()}; {arguments.clients} clients for {load.seconds:.0f} s, on {len(paths)} images\n")
    rates = "images/s: `Model.predict`", "`foveal predict`", "server", "of the faster"
    launch.header("model", *rates, "wrong answers", "median ms", "`/health` ms, 99%", "MB in each fifth")
    launch.row(
        arguments.model.name,
        *(f"{rate:.1f}" for rate in (in_python, as_command, total / load.seconds)),
        f"{total / load.seconds / max(in_python, as_command):.0%}",
        f"{wrong:,} of {total:,}",
        f"{1000 * statistics.median(load.latencies):.0f}",
        f"{1000 * np.percentile(load.health_latencies, 99):.0f}",
        ", ".join(f"{each.max():.0f}" for each in fifths),
    )
    sys.exit(bool(wrong or server.returncode))


if __name__ == "__main__":
    main()
