"""The page's server. It listens on loopback, and answers only a page of its own."""

import logging
import re
import socket
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from dash import Dash
from flask import Response, request
from werkzeug.serving import BaseWSGIServer, make_server

from traincast.errors import InputError
from traincast.serve.app import LivePage
from traincast.serve.uploads import MAX_DROP_BYTES

LOOPBACK = "127.0.0.1"
USUAL_PORT = 8050
MAX_REQUEST_BYTES = MAX_DROP_BYTES * 4 // 3 + 1_000_000  # files travel in base64
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d{1,5})?")  # at any port, since ssh may forward another


@contextmanager
def serving(port: int | None) -> Iterator[BaseWSGIServer]:
    """Yield a server that is listening. Its dropped files and its search end with it. Raises InputError."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with (
        _listen(port) as listener,
        tempfile.TemporaryDirectory(prefix="traincast-") as folder,
        closing(LivePage(Path(folder))) as page,
    ):
        app = _guarded(page.dash())
        with make_server(
            LOOPBACK, listener.getsockname()[1], app.server, threaded=True, fd=listener.fileno()
        ) as server:
            yield server


def _listen(port: int | None) -> socket.socket:
    """Without a port, take the usual one if it is free, or else any."""
    try:
        return socket.create_server((LOOPBACK, USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return _listen(0)
        cause = str(error.strerror).partition(" (")[0].lower()
        raise InputError(f"--port: cannot listen on {port}: {cause}; choose another") from None


def _guarded(app: Dash) -> Dash:
    scripts = " ".join(app.csp_hashes())
    policy = f"default-src 'self'; script-src 'self' {scripts}; style-src 'self' 'unsafe-inline'; "
    policy += "img-src 'self' data: blob:; frame-ancestors 'none'; base-uri 'none'; form-action 'none'"

    def refuse_others() -> Response | None:
        """Another site's page names its own Origin; one whose name was pointed at loopback, its own Host."""
        host = request.headers.get("Host", "")
        if _OWN_HOST.fullmatch(host) and request.headers.get("Origin") in (None, f"http://{host}"):
            return None
        return Response("traincast answers only its own page, on this machine.\n", 403, mimetype="text/plain")

    def add_policy(response: Response) -> Response:
        response.headers.update({"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff"})
        return response

    app.server.config["MAX_CONTENT_LENGTH"] = MAX_REQUEST_BYTES
    app.server.before_request(refuse_others)
    app.server.after_request(add_policy)
    return app
