"""Access control for the server: the token, its cookie, and the checks of the Host and Origin headers."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from fastapi import Request
from starlette.datastructures import MutableHeaders
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}
_REFUSED = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>lookalike</title><link rel="icon" href="data:,"><main><h1>lookalike</h1><p>{}</p>{}</main></html>"""
_ASKS_FOR_A_TOKEN = (
    "This gallery needs its token. Enter the token from the address that the server printed at its start, or the token "
    "that was set with LOOKALIKE_TOKEN."
)
_FORM = (
    '<form><label>Token <input name="token" type="password" required autofocus></label> <button>Open</button></form>'
)


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Guard:
    """Middleware that lets a request through only with the token, or with the cookie that a browser got for it.

    With `local_names_only`, or when there is no token, the Host header must also name this machine. That keeps out a
    web page that points its domain name at this server (DNS rebinding).
    """

    def __init__(self, app: ASGIApp, token: str | None, local_names_only: bool = False) -> None:
        self._app, self._token, self._local_names_only = app, token, local_names_only or not token
        # A browser sends a cookie to every port of a host. The cookie therefore holds a session secret that is valid
        # only until this server stops, and not the token.
        self._session = secrets.token_urlsafe(32)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        response = self._refusal_or_redirect(Request(scope)) if scope["type"] == "http" else None
        await (response or self._app)(scope, receive, send_with_headers)

    def _refusal_or_redirect(self, request: Request) -> Response | None:
        """Return a refusal or the redirect after a login, or None if the request may go on to the application."""
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        is_visit = request.scope["path"] == "/" and "text/html" in request.headers.get("accept", "")
        if self._local_names_only and not is_loopback(_host_name(host)):
            detail = "This server answers only to localhost. To reach it by another name, set LOOKALIKE_TOKEN."
            return HTMLResponse(_REFUSED.format(detail, ""), 400) if is_visit else _refusal(400, detail)
        if origin and origin.partition("://")[2] != host:
            return _refusal(403, "Requests from other web pages are refused.")
        if not self._token:
            return None
        # The cookie's name includes the port, so that servers on one machine do not replace each other's cookies.
        cookie = f"lookalike_{port if (port := host.rpartition(':')[2]).isdecimal() else 'session'}"
        if request.scope["path"] == "/" and _matches_secret(request.query_params.get("token", ""), self._token):
            # The redirect sets the cookie and removes the token from the browser's address bar.
            response = RedirectResponse("./", 303)
            response.set_cookie(cookie, self._session, httponly=True, samesite="lax")
            return response
        by_header = _matches_secret(request.headers.get("authorization", ""), f"Bearer {self._token}")
        if by_header or _matches_secret(request.cookies.get(cookie, ""), self._session):
            return None
        if is_visit:
            wrong = "That token is wrong. " * ("token" in request.query_params)
            return HTMLResponse(_REFUSED.format(wrong + _ASKS_FOR_A_TOKEN, _FORM), 401)
        return _refusal(401, "A token is needed: open /?token=…, or send the header Authorization: Bearer ….")


def _host_name(host: str) -> str:
    try:
        return "" if "@" in host else urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _matches_secret(shown: str, secret: str) -> bool:
    return secrets.compare_digest(shown.encode(), secret.encode())


def _refusal(status: int, detail: str) -> Response:
    return JSONResponse({"detail": detail}, status)
