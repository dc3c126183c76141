"""Which requests reach a server. Any page that the user has open can send some to a local port."""

import hmac
import ipaddress
import re
import secrets
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from foveal.base.errors import UsageError
from foveal.serve.messages import refusal


def token_for(host: str, given: str | None, source: str = "--token") -> str | None:
    """The token of a server on `host`: the one that `source` has given, or off loopback a new one."""
    if given is not None and not re.fullmatch(r"[\w.~-]{8,}", given, re.ASCII):
        raise UsageError(f"{source} is 8 or more letters, digits and -_.~ so that it fits in an address.")
    return given or (None if _is_loopback(host) else secrets.token_urlsafe(24))


@dataclass(frozen=True)
class Guard:
    app: ASGIApp
    token: str | None
    cookie: str
    """The name of the cookie in which a browser keeps the token."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._answer(Request(scope)) or self.app)(scope, receive, send)

    def _answer(self, request: Request) -> Response | None:
        """Refuse or redirect a request, or return None to let it through."""
        host = request.headers.get("host", "")
        origin = request.headers.get("origin")
        # Another site's name can be made to resolve to this machine, but its requests still carry that name.
        if not self.token and not _is_loopback(_name_in(host)):
            return refusal(403, "The Host header is not a loopback address. Open the address that was printed.")
        is_foreign = request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        if (origin is not None and origin.partition("://")[2] != host) or (is_foreign and request.scope["path"] != "/"):
            return refusal(403, "Requests from other sites are refused.")
        if not self.token:
            return None
        response: Response
        if request.scope["path"] == "/" and self._is_token(request.query_params.get("token")):
            response = RedirectResponse("/", 303)  # which takes the token out of the address bar
            response.set_cookie(self.cookie, self.token, httponly=True, samesite="lax")
            return response
        bearer = re.sub(r"(?i)^bearer +", "", request.headers.get("authorization", ""))
        if self._is_token(bearer) or self._is_token(request.cookies.get(self.cookie)):
            return None
        ways = "Open /?token=TOKEN in a browser, or send the header Authorization: Bearer TOKEN."
        response = refusal(401, f"The token is missing or wrong. {ways}")
        response.headers["www-authenticate"] = "Bearer"
        return response

    def _is_token(self, given: str | None) -> bool:
        return hmac.compare_digest((given or "").encode(errors="replace"), (self.token or "").encode())


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _name_in(host: str) -> str:
    try:
        return "" if "@" in host or "/" in host else urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
