"""`traincast serve`: a live page for exploring."""

import os
import signal
import sys
from typing import Annotated

import typer


def serve(
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="By default 8050, or a free one if that is taken.")
    ] = None,
    open_: Annotated[bool, typer.Option("--open/--no-open", help="Open the page in a browser.")] = True,
) -> None:
    """Open a live page, on this machine only, to try models, clusters and layouts.

    Example: traincast serve --port 8050
    """
    import webbrowser

    from traincast.serve.server import LOOPBACK, serving

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the dropped files are removed
    with serving(port) as server:
        address = f"http://{LOOPBACK}:{server.port}/"
        print(f"The page is at {address} until you press Ctrl-C.", flush=True)
        has_screen = sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
        if open_ and has_screen and sys.stdout.isatty():
            webbrowser.open(address)
        server.serve_forever()
