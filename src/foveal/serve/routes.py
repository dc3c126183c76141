"""The routes of `foveal serve`. They run on the event loop, so they only move bytes and leave images to the workers."""

import asyncio
import contextlib
import functools
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from foveal.base.errors import UsageError
from foveal.predict.predictor import ImagePredictor, Predictor
from foveal.serve.answers import Health
from foveal.serve.batching import Batcher
from foveal.serve.config import ServeConfig
from foveal.serve.messages import as_refusal, chunks_of, json_response, page_routes, refusal
from foveal.serve.openapi import describe
from foveal.serve.query import Query
from foveal.serve.work import Job, answer_all

_PAGE = Path(__file__).with_name("page")
_BODIES_HELD = 16
"""All open requests together may hold as many bytes as this many of the largest body."""
_QUERIES_KEPT = 64
"""Checking a query takes as long as the rest of a request's handling, and clients repeat theirs."""
_PIXELS_IN_A_BATCH = 4 * 224**2
"""A larger batch falls out of a core's cache. At 224 px, MobileNetV4 takes longer for each of 16 images than of 4."""


class Routes:
    def __init__(self, predictor: Predictor[Any, Any], config: ServeConfig, workers: int, has_token: bool) -> None:
        self._predictor = predictor
        self._config = config
        self._has_token = has_token
        self._held_bytes = 0
        self._query = functools.lru_cache(_QUERIES_KEPT)(functools.partial(Query.parse, predictor=predictor))
        work = functools.partial(answer_all, most_pixels=config.most_pixels)
        self._batcher = Batcher[Job, str](work, _batch_size(predictor), workers, config.queue)

    def close(self) -> None:
        self._batcher.close()

    def application(self) -> Starlette:
        routes = [
            Route("/predict", self.predict, methods=["POST"]),
            Route("/health", self.health),
            Route("/openapi.json", self.openapi),
        ]
        handlers = {404: _wrong_route, 405: _wrong_route, HTTPException: as_refusal, Exception: _failure}
        return Starlette(routes=routes + page_routes(_PAGE), exception_handlers=handlers)

    async def health(self, _: Request) -> Response:
        description = self._predictor.description
        health = Health(status="ok", task=description.task, classes=description.classes, waiting=self._batcher.waiting)
        return json_response(health.model_dump())

    async def openapi(self, _: Request) -> Response:
        return json_response(describe(self._predictor, self._config, self._has_token))

    async def predict(self, request: Request) -> Response:
        try:
            query = self._query(request.scope["query_string"])
        except UsageError as error:
            return refusal(400, str(error))
        try:
            with contextlib.ExitStack() as held:
                job = Job(await self._body(request, held), request.headers.get("content-type", ""), query)
                outcome = await self._outcome(job, request)
        except asyncio.CancelledError:  # by a client that has left, or by a server whose time to stop is up
            raise _busy("The server is stopping.") from None
        if isinstance(outcome, HTTPException):  # raising it would tie the body into a cycle, to be freed only later
            return await as_refusal(request, outcome)
        if isinstance(outcome, Exception):
            raise outcome
        return Response(outcome, media_type="application/json")

    async def _body(self, request: Request, held: contextlib.ExitStack) -> bytes:
        """The whole body, which counts as held until `held` closes. A slow one takes no place in the queue."""
        config = self._config
        self._require_room()
        too_large = f"The body is over {config.max_megabytes:g} MB, which is the limit. Send a smaller file."
        body = bytearray()
        size = 0
        held.callback(lambda: self._hold(-size))
        try:
            async with asyncio.timeout(config.upload_seconds):
                async for chunk in chunks_of(request, config.most_bytes, too_large):
                    if self._held_bytes + len(chunk) > _BODIES_HELD * config.most_bytes:
                        raise _busy("The server holds as many uploads as it has room for.")
                    self._hold(len(chunk))
                    size += len(chunk)
                    body += chunk
            return bytes(body)
        except TimeoutError:
            message = f"The body did not arrive within {config.upload_seconds:g} s. Send it faster, or a smaller file."
            raise HTTPException(408, message, {"connection": "close"}) from None
        finally:
            body.clear()  # a refusal's traceback keeps this frame

    def _hold(self, count: int) -> None:
        self._held_bytes += count

    async def _outcome(self, job: Job, request: Request) -> str | Exception:
        """Wait for a worker. If the client leaves first, its job leaves the queue."""
        self._require_room()
        future = self._batcher.submit(job)
        leaving = asyncio.ensure_future(_until_gone(request))
        leaving.add_done_callback(lambda _: future.cancel())
        try:
            return await future
        finally:
            leaving.cancel()
            self._batcher.withdraw(future)

    def _require_room(self) -> None:
        if self._batcher.is_full:
            raise _busy(f"The queue is full, with {self._config.queue} waiting.")


def _batch_size(predictor: Predictor[Any, Any]) -> int:
    most = predictor.batch_size if isinstance(predictor, ImagePredictor) else 1
    return max(1, min(most, _PIXELS_IN_A_BATCH // predictor.architecture.size**2))


async def _until_gone(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def _busy(cause: str) -> HTTPException:
    return HTTPException(503, f"{cause} Try again in a moment.", {"retry-after": "1"})


async def _wrong_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail}. The routes are POST /predict, GET /health, GET /openapi.json and GET /."
    return await as_refusal(request, HTTPException(error.status_code, message, error.headers))


async def _failure(_: Request, error: Exception) -> Response:
    """Starlette raises the error again after this answer, and uvicorn prints its traceback."""
    return refusal(500, f"The server failed with {type(error).__name__}. Its standard error has the cause.")
