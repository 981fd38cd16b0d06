"""`fewfed fleet up --dashboard`: a fleet's status as a page and as metrics. No route changes anything."""

import secrets
import shlex
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import HTMLResponse, Response
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import TypeAdapter

from fewfed.common.errors import InputError
from fewfed.common.files import write_atomically
from fewfed.common.web import page_app, serving
from fewfed.deploy.fleet.metrics import metrics_text
from fewfed.deploy.fleet.status import FleetStatus, status_of
from fewfed.server.fleet.folder import FleetFolder
from fewfed.server.report.page import report_of

_SHORTEST_TOKEN = 32
# A report's styles are inline, and it has no script.
_REPORT_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"


def dashboard(folder: FleetFolder, port: int) -> AbstractContextManager[str]:
    """Serves while it is held, and gives the page's URL."""
    return serving(dashboard_app(folder), port, token_of(folder), option="--dashboard")


def token_of(folder: FleetFolder) -> str:
    """It outlasts a restart, since Prometheus and bookmarks hold it. One that is cut or garbled does not."""
    with suppress(FileNotFoundError, UnicodeDecodeError):
        token = folder.token.read_text("ascii").strip()
        if len(token) >= _SHORTEST_TOKEN and token.isprintable():
            folder.token.chmod(0o600)
            return token
    write_atomically(folder.token, (token := secrets.token_hex(_SHORTEST_TOKEN)).encode(), 0o600)
    return token


def dashboard_app(folder: FleetFolder) -> FastAPI:
    files = ["dashboard.css", "plots.js", "dashboard.js"]
    app = page_app("dashboard.html", files=files, name=folder.path.name, path=shlex.quote(str(folder.path)))
    encoder = TypeAdapter(FleetStatus)

    @app.get("/status")
    def status() -> Response:
        return Response(encoder.dump_json(status_of(folder)), media_type="application/json")

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(metrics_text(status_of(folder)), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/report")
    def report(run: str) -> Response:
        """By its id, so that a request names no path."""
        paths = [each.path for each in status_of(folder).runs if each.id == run and each.path]
        if not paths:
            raise InputError("That run's folder is gone, or holds another run.")
        return HTMLResponse(report_of([Path(paths[0])]), headers={"content-security-policy": _REPORT_POLICY})

    return app
