"""Access control: a request must come from the page's own origin, and use a loopback host name or the token."""

import ipaddress
import secrets
from http import HTTPStatus
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 1 << 20
SECURITY_HEADERS = {
    # The page can load only this server's scripts, styles and images, and can send requests only to this server.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}


def is_loopback(host: str) -> bool:
    """Return whether `host` is "localhost" or a loopback IP address."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class AccessControlMiddleware:
    """ASGI middleware that rejects unauthorized and oversized requests, and adds SECURITY_HEADERS to responses."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        """With `token`, every request needs it. With None, every request needs a loopback host name."""
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(SECURITY_HEADERS)
                # The next server on this port may serve other recordings under the same URLs.
                headers.setdefault("Cache-Control", "no-store")
            await send(message)

        request = Request(scope)
        handler = _check_origin(request) or self._authenticate_request(request) or _check_size(request) or self._app
        await handler(scope, receive, send_with_headers)

    def _authenticate_request(self, request: Request) -> Response | None:
        """Return None to let `request` through, a rejection, or a redirect that moves the URL's token to a cookie."""
        if self._token is None:
            # With DNS rebinding, another site's host name resolves to this machine and passes the origin check.
            if is_loopback(_get_host_name(request)):
                return None
            return _build_rejection("Open the page as localhost or 127.0.0.1.")
        _, port = request.scope["server"]
        cookie_name = f"clapboard_{port}"
        if request.scope["path"] == "/" and self._matches_token(request.query_params.get("token", "")):
            response = RedirectResponse("/", HTTPStatus.SEE_OTHER)
            response.set_cookie(cookie_name, self._token, httponly=True, samesite="lax")
            return response
        if self._matches_token(request.cookies.get(cookie_name, "")):
            return None
        return _build_rejection("Open the URL that clapboard printed, including its token.")

    def _matches_token(self, candidate: str) -> bool:
        return secrets.compare_digest(candidate.encode(errors="replace"), (self._token or "").encode())


def _check_origin(request: Request) -> Response | None:
    """Return a rejection for a cross-origin request. Navigation to the page is allowed, since it changes nothing."""
    headers, is_read = request.headers, request.method in ("GET", "HEAD")
    if is_read and request.scope["path"] == "/" and headers.get("sec-fetch-mode") == "navigate":
        return None
    page_origins = [f"{scheme}://{headers.get('host')}" for scheme in ("http", "https")]
    is_same_origin = headers.get("origin") in page_origins or (is_read and "origin" not in headers)
    if is_same_origin and headers.get("sec-fetch-site", "none") in ("same-origin", "none"):
        return None
    return _build_rejection("Cross-origin requests are not allowed.")


def _check_size(request: Request) -> Response | None:
    """Return a rejection if the body has no declared length, or exceeds MAX_BODY_BYTES."""
    if "transfer-encoding" in request.headers or int(request.headers.get("content-length", "0")) > MAX_BODY_BYTES:
        message = f"A request body needs a Content-Length of at most {MAX_BODY_BYTES >> 20} MiB."
        return _build_rejection(message, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
    return None


def _get_host_name(request: Request) -> str:
    try:
        return urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
    except ValueError:
        return ""


def _build_rejection(message: str, status_code: int = HTTPStatus.FORBIDDEN) -> Response:
    return JSONResponse({"error": message}, status_code)
