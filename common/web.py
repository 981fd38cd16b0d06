"""The frame of fewfed's live pages: FastAPI on loopback, behind a token.

Every request carries the token, as `?token=` or as a bearer's. No cookie is set, since a browser would send
it to every other port of this host too.
"""

import hmac
import os
import re
import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from fastapi.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fewfed.common.errors import InputError
from fewfed.common.pages import render

_ADDRESS = "127.0.0.1"
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")  # a tunnel may end at any port
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "cache-control": "no-store",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}


def page_app(template: str, **values: Any) -> FastAPI:
    """An app with a template that extends `frame.html` at `/`, and common/static at `/static`.

    An `InputError` in a route becomes status 400 with `{"error": message}`.
    """
    app = FastAPI(openapi_url=None)
    app.mount("/static", StaticFiles(packages=[("fewfed.common", "static")]))

    @app.get("/")
    def page(request: Request) -> Response:
        return HTMLResponse(render(template, token=_token_of(request), **values))

    @app.exception_handler(InputError)
    def refuse(_: Request, error: InputError) -> Response:
        return JSONResponse({"error": str(error)}, 400)

    return app


@contextmanager
def serving(app: ASGIApp, port: int = 0, token: str | None = None, option: str = "--port") -> Iterator[str]:
    """Serve from a thread while the block runs, and give the URL with its token. Port 0 is any free one."""
    token = token or secrets.token_urlsafe(24)
    try:
        listener = socket.create_server((_ADDRESS, port))
    except OSError as error:
        cause = os.strerror(error.errno or 0).lower()
        raise InputError(f"Cannot listen on port {port}: {cause}. Give {option} another number.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply's body waits 40 ms
    config = uvicorn.Config(
        _guarded(app, token),
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        access_log=False,  # it would hold the token
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=2,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="page", daemon=True)
    with listener:
        thread.start()
        try:
            yield f"http://{_ADDRESS}:{listener.getsockname()[1]}/?token={quote(token, safe='')}"
        finally:
            server.should_exit = True
            thread.join(10)


def _guarded(app: ASGIApp, token: str) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                own = dict(message.get("headers", []))  # a route may have a policy of its own
                usual = {name.encode(): value.encode() for name, value in _HEADERS.items()}
                message["headers"] = [*(usual | own).items()]
            await send(message)

        await (_refusal(Request(scope), token) or app)(scope, receive, send_with_headers)

    return guard


def _refusal(request: Request, token: str) -> Response | None:
    host = request.headers.get("host", "").lower()
    if not _LOOPBACK.fullmatch(host):
        return PlainTextResponse("This page answers only at 127.0.0.1 or localhost.\n", 403)
    if request.headers.get("origin", f"http://{host}") != f"http://{host}":
        return PlainTextResponse("This page takes no requests from other pages.\n", 403)
    if not hmac.compare_digest(_token_of(request).encode(), token.encode()):
        advice = "The token is missing or wrong. Open the whole address that fewfed printed.\n"
        return PlainTextResponse(advice, 401, {"www-authenticate": "Bearer"})
    return None


def _token_of(request: Request) -> str:
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    return bearer.strip() if scheme.lower() == "bearer" else request.query_params.get("token", "")
