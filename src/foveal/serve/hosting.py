"""Taking a port, and running an application on it behind the guard until a signal stops it."""

import asyncio
import contextlib
import signal
import socket
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from foveal.base.errors import UsageError
from foveal.serve.config import MOST_CONNECTIONS
from foveal.serve.guard import Guard

_HEADERS = [
    ("content-security-policy", "default-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'"),
    ("x-content-type-options", "nosniff"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "same-origin"),
    ("cache-control", "no-cache"),
]
_STOPPING_SECONDS = 5
"""How long open requests get after a signal. Docker kills a container 10 s after its SIGTERM."""
_LINGERING_SECONDS = 5


def listening(host: str, ports: Sequence[int]) -> socket.socket:
    """Take the first of `ports` that is free."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in ports:
        try:
            listener = socket.create_server((host, port), family=family)
        except OSError as error:
            failure = error
        else:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or small replies wait 40 ms for an ACK
            return listener
    raise UsageError(f"{host}, port {port}, cannot be listened on: {failure.strerror}. Pass another --port or --host.")


def address_of(listener: socket.socket, host: str, token: str | None) -> str:
    """What a browser opens."""
    name = socket.gethostname() if host in ("0.0.0.0", "::") else host
    query = f"?token={token}" if token else ""
    return f"http://{f'[{name}]' if ':' in name else name}:{listener.getsockname()[1]}/{query}"


@contextlib.contextmanager
def stopping_on_sigterm() -> Iterator[None]:
    """Within the block, SIGTERM does what Ctrl-C does. uvicorn raises either again once it has stopped."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        yield


def run(application: ASGIApp, listener: socket.socket, token: str | None) -> None:
    """Answer requests until a signal. Call it within `stopping_on_sigterm`, and it then returns."""
    guarded = Guard(application, token, cookie=f"foveal-{listener.getsockname()[1]}")
    settings = uvicorn.Config(
        _Lingering(guarded),
        http=_Connection,
        headers=_HEADERS,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=_STOPPING_SECONDS,
    )
    with contextlib.suppress(KeyboardInterrupt):
        uvicorn.Server(settings).run([listener])


class _Connection(H11Protocol):
    """uvicorn keeps a client that sends no request, or reads no answer, for ever. Here it makes room for a new one."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.heard_at = self.loop.time()
        if len(self.connections) > MOST_CONNECTIONS:
            idle = (each for each in self.connections if isinstance(each, _Connection) and each.is_idle())
            idlest = min(idle, key=lambda each: each.heard_at)
            self.connections.discard(idlest)
            idlest.transport.abort()

    def data_received(self, data: bytes) -> None:
        self.heard_at = self.loop.time()
        super().data_received(data)

    def is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete or self.transport.get_write_buffer_size() > 0


@dataclass(frozen=True)
class _Lingering:
    """After an early refusal, it drops the rest of the body before the connection may close.

    Most clients send all of a body before they read, and would get a reset in place of the refusal.
    """

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_more = scope["method"] in ("POST", "PUT")

        async def receiving() -> Message:
            nonlocal has_more
            message = await receive()
            has_more = message.get("more_body", False)
            return message

        async def sending(message: Message) -> None:
            if has_more and message["type"] == "http.response.body" and not message.get("more_body"):
                await send({**message, "more_body": True})
                with contextlib.suppress(TimeoutError, asyncio.CancelledError):  # the server cancels it as it stops
                    async with asyncio.timeout(_LINGERING_SECONDS):
                        while has_more:
                            await receiving()
                message = {"type": "http.response.body"}
            await send(message)

        await self.app(scope, receiving, sending)
