"""The web server of `harness serve`. It listens on loopback, and accepts only same-origin requests."""

import os
import re
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from harness.core.errors import HarnessError, InputError

_LOOPBACK_ADDRESS = "127.0.0.1"
_MAX_BODY_BYTES = 2_000_000
_STARTUP_POLL_INTERVAL_SECONDS = 0.01
# Any port is allowed, since an SSH tunnel can change it.
_ALLOWED_HOST_PATTERN = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")
# The page needs only these routes. Gradio's others serve files, accept uploads, fetch URLs and edit code.
_ALLOWED_PATH_PATTERN = re.compile(
    r"/(|config|theme\.css|favicon\.ico|(assets|static|svelte)/.+)|/gradio_api/(info|queue/(join|data))"
)
# The page can load nothing from another origin, and no other site can embed it in a frame.
_CONTENT_SECURITY_POLICY = (
    "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'none'"
)


def open_listening_socket(port: int | None, default_port: int) -> socket.socket:
    """Return a loopback socket on `port`. For None, it is on `default_port` or, if that fails, any port."""
    if port is None:
        with suppress(OSError):
            return socket.create_server((_LOOPBACK_ADDRESS, default_port))
    try:
        return socket.create_server((_LOOPBACK_ADDRESS, port or 0))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise InputError(f"Cannot use port {port}: {cause}. Give another --port, or omit it.") from None


@contextmanager
def run_web_server(app: ASGIApp, listening_socket: socket.socket) -> Iterator[str]:
    """Serve `app` on a background thread, and yield its URL once the server has started."""
    # The page keeps an event stream open, so a graceful shutdown would never finish. Logging is off, since
    # uvicorn would report the aborted stream as an error.
    config = uvicorn.Config(
        _RequestGuardMiddleware(app),
        log_config=None,
        log_level="critical",
        ws="none",
        timeout_graceful_shutdown=0,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=[[listening_socket]], daemon=True)
    thread.start()
    try:
        while not server.started:
            thread.join(_STARTUP_POLL_INTERVAL_SECONDS)
            if not thread.is_alive():
                raise HarnessError('The web server did not start. Reinstall Gradio: pip install ".[serve]"')
        yield f"http://{_LOOPBACK_ADDRESS}:{listening_socket.getsockname()[1]}/"
    finally:
        server.should_exit = True
        thread.join()


class _RequestGuardMiddleware:
    """Rejects disallowed requests, and adds the Content-Security-Policy header to every response."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["Content-Security-Policy"] = _CONTENT_SECURITY_POLICY
            await send(message)

        rejection = _build_rejection(scope["path"], Headers(scope=scope)) if scope["type"] == "http" else None
        handler = rejection or self._app
        await handler(scope, receive, send_with_policy)


def _build_rejection(path: str, headers: Headers) -> PlainTextResponse | None:
    """Return the error response for a disallowed request, or None if the request is allowed."""
    # The Host check prevents DNS rebinding, and the Origin check prevents cross-site request forgery.
    host = headers.get("host", "")
    if not _ALLOWED_HOST_PATTERN.fullmatch(host) or headers.get("origin") not in (None, f"http://{host}"):
        return PlainTextResponse(
            "This server accepts only same-origin requests to 127.0.0.1 or localhost.", 403
        )
    if not _ALLOWED_PATH_PATTERN.fullmatch(path):
        return PlainTextResponse("Not found.", 404)
    if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > _MAX_BODY_BYTES:
        return PlainTextResponse(
            f"A request body needs a Content-Length of at most {_MAX_BODY_BYTES:,}.", 413
        )
    return None
