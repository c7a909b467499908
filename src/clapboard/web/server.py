"""Run the web server in a background thread, and open a browser."""

import os
import secrets
import socket
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from clapboard.errors import ClapboardError
from clapboard.web.access_control import AccessControlMiddleware, is_loopback

LOOPBACK_ADDRESS = "127.0.0.1"
TOKEN_BYTES = 24
SHUTDOWN_TIMEOUT_S = 5


@contextmanager
def serve_app(app: ASGIApp, host: str = LOOPBACK_ADDRESS, port: int = 0, require_token: bool = False) -> Iterator[str]:
    """Serve `app` for the duration of the block, and yield its URL. A `port` of 0 selects a free one.

    The URL has an access token if `require_token` is set or `host` is not a loopback address.
    """
    is_ipv6 = ":" in host
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    except OSError as error:
        raise ClapboardError(
            f"Cannot listen on {host}, port {port}: {error.strerror}.", "Choose another --host or --port."
        ) from None
    # Connections inherit this option. Without it, a small response waits 40 ms for the delayed ACK of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    address, port = listener.getsockname()[:2]
    token = secrets.token_urlsafe(TOKEN_BYTES) if require_token or not is_loopback(address) else None
    config = uvicorn.Config(
        AccessControlMiddleware(app, token),
        log_level="error",
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    url_host = socket.gethostname() if address in ("0.0.0.0", "::") else f"[{address}]" if is_ipv6 else address
    try:
        yield f"http://{url_host}:{port}/" + (f"?token={token}" if token else "")
    finally:
        server.should_exit = True
        thread.join(timeout=SHUTDOWN_TIMEOUT_S)


def open_browser(url: str) -> None:
    """Open `url` in a graphical browser if there is one, unless the URL has a token."""
    # Other users could read the token from the browser's command line.
    if "token=" in url:
        return
    try:
        browser = webbrowser.get()
    except webbrowser.Error:
        return
    # A text browser would take over the terminal, and cannot show the page.
    if "BROWSER" in os.environ or type(browser) not in (webbrowser.GenericBrowser, webbrowser.Elinks):
        threading.Thread(target=browser.open, args=(url,), daemon=True).start()
