"""Which requests reach the annotator. Any page that the user has open can send some to a local port."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADERS = [
    (b"content-security-policy", b"default-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'"),
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
    (b"cache-control", b"no-cache"),
]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Guard:
    def __init__(self, app: ASGIApp, token: str | None, cookie: str) -> None:
        self.app, self.token, self.cookie = app, token, cookie

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        await (self._answer(Request(scope)) or self.app)(scope, receive, with_headers)

    def _answer(self, request: Request) -> Response | None:
        """Refuse or redirect a request, or return None to let it through."""
        host = request.headers.get("host", "")
        origin = request.headers.get("origin")
        # Another site's name can be made to resolve to this machine, but its requests still carry that name.
        if not self.token and not is_loopback(_name_in(host)):
            return _refusal(403, "The Host header is not a loopback address. Open the address that was printed.")
        is_foreign = request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        if (origin is not None and origin.partition("://")[2] != host) or (is_foreign and request.scope["path"] != "/"):
            return _refusal(403, "Requests from other sites are refused.")
        if not self.token:
            return None
        if request.scope["path"] == "/" and self._is_token(request.query_params.get("token")):
            response = RedirectResponse("/", 303)  # which takes the token out of the address bar
            response.set_cookie(self.cookie, self.token, httponly=True, samesite="lax")
            return response
        brought = request.cookies.get(self.cookie), request.headers.get("authorization", "").removeprefix("Bearer ")
        if not any(map(self._is_token, brought)):
            return _refusal(401, "The token is missing or wrong. Open the address that was printed.")
        return None

    def _is_token(self, given: str | None) -> bool:
        return hmac.compare_digest((given or "").encode(errors="replace"), (self.token or "").encode())


def _name_in(host: str) -> str:
    try:
        return "" if "@" in host or "/" in host else urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _refusal(status: int, message: str) -> Response:
    return JSONResponse({"error": message}, status)
