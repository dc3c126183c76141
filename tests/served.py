"""A model's server on a thread of this process, and requests to it. Each answer is checked against its OpenAPI."""

import contextlib
import dataclasses
import http.client
import json
import socket
import threading
from unittest import mock

import jsonschema
import uvicorn
from annotator import until

import foveal


class Client:
    def __init__(self, port, headers=None):
        self.port, self.headers = port, headers or {}
        self.url = f"http://127.0.0.1:{port}/"
        self.api = json.loads(self.raw("GET", "/openapi.json", headers=self.headers)[1])

    def raw(self, method, path, body=None, headers=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request(method, path, body, headers or {})
            return (response := connection.getresponse()), response.read()

    def ask(self, method, path, body=None, headers=None):
        """The status and the JSON of an answer, which must be as the server describes it."""
        response, content = self.raw(method, path, body, self.headers | (headers or {}))
        described = self.api["paths"][path.partition("?")[0]][method.lower()]["responses"][str(response.status)]
        schema = described["content"][response.headers["Content-Type"]]["schema"]
        jsonschema.Draft202012Validator(self.api | schema).validate(answer := json.loads(content))
        assert all(name in response.headers for name in described.get("headers", ()))
        return response.status, answer

    def predict(self, body, query="", expect=200, headers=None):
        status, answer = self.ask("POST", f"/predict?{query}", body, headers)
        assert status == expect, answer
        return answer

    def waiting(self):
        return self.ask("GET", "/health")[1]["waiting"]

    def begin(self, body, length=None, more=""):
        """A connection on which a request's head and `body` have been sent. The head promises `length` bytes."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=120)
        fields = {"Host": "localhost", "Content-Length": length or len(body)} | self.headers
        head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        connection.sendall(f"POST /predict HTTP/1.1\r\n{head}{more}\r\n".encode() + body)
        return connection


def answer_on(connection):
    with connection, http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.loads(response.read())


@contextlib.contextmanager
def serving(model, **settings):
    servers = []

    class Noted(uvicorn.Server):
        def run(self, sockets):
            servers.append((self, sockets[0].getsockname()[1]))
            super().run(sockets)

    thread = threading.Thread(target=model.serve, kwargs={"port": 0, "workers": 1} | settings, daemon=True)
    with mock.patch("uvicorn.Server", Noted):
        thread.start()
        until(lambda: servers or not thread.is_alive())
    ((server, port),) = servers
    try:
        client = Client(port)
        client.server = server
        yield client
    finally:
        server.should_exit = True
        thread.join(120)


class Gate:
    """A run's model whose network can be held up, and which notes the size of each batch."""

    def __init__(self, run):
        self.model = foveal.load(run, "cpu")
        self.batches, self.is_open, self._network = [], threading.Event(), self.model.predictor.network
        self.model.predictor = dataclasses.replace(self.model.predictor, network=self)
        self.is_open.set()

    def __call__(self, images):
        self.batches.append(len(images))
        assert self.is_open.wait(120)
        return self._network(images)

    @contextlib.contextmanager
    def closed(self, client, image):
        """Within the block, the one worker is busy with a request for `image`."""
        self.is_open.clear()
        self.batches.clear()
        first = client.begin(image)
        until(lambda: self.batches)
        try:
            yield
        finally:
            self.is_open.set()
        assert answer_on(first)[0] == 200
