"""The real command on loopback, a client that speaks as its page does, and the page in Chromium."""

import base64
import http.client
import itertools
import json
import os
import re
import subprocess
import sys
from contextlib import closing, contextmanager
from urllib.parse import urlencode

import pytest
from typer.testing import CliRunner

from traincast.cli.main import app

SCREENS = {"desktop": {"viewport": {"width": 1440, "height": 900}}}
SCREENS["phone"] = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}


class Served:
    def __init__(self, process, folder):
        self.process, self.folder, self.numbers = process, folder, itertools.count(1)
        self.port = int(re.search(r"http://127\.0\.0\.1:(\d+)/", process.stdout.readline())[1])
        self.address = f"http://127.0.0.1:{self.port}/"
        self.callbacks = json.loads(self.request("GET", "/_dash-dependencies")[1])

    def request(self, method, path, body=None, **headers):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request(method, path, body, {name.replace("_", "-"): one for name, one in headers.items()})
            return (response := connection.getresponse()), response.read().decode()

    def call(self, output, **values):
        """Make the call that has this output, with its inputs by their names. Return the outputs by their names."""
        (callback,) = (one for one in self.callbacks if f"..{output}." in one["output"])
        outputs = [
            dict(zip(("id", "property"), one.split("."), strict=True)) for one in callback["output"][2:-2].split("...")
        ]
        body = {
            part: [one | {"value": values.get(one["id"])} for one in callback[part]] for part in ("inputs", "state")
        }
        body |= {"output": callback["output"], "outputs": outputs}
        body["changedPropIds"] = [f"{one['id']}.{one['property']}" for one in callback["inputs"] if one["id"] in values]
        response, text = self.request(
            "POST", "/_dash-update-component", json.dumps(body), Content_Type="application/json"
        )
        assert response.status in (200, 204), text
        return {name: next(iter(one.values())) for name, one in json.loads(text or "{}").get("response", {}).items()}

    def question(self, typed):
        return {
            "page": "test",
            "number": next(self.numbers),
            "query": typed if isinstance(typed, str) else urlencode(typed),
        }

    def ask(self, typed):
        return self.call("refusal", question=self.question(typed))

    def drop(self, files, typed="model=llama-3-8b&topology=aws-p5"):
        """Return the query that the page would load, or the message that it would show."""
        urls = {name: f"data:;base64,{base64.b64encode(text.encode()).decode()}" for name, text in files.items()}
        shown = self.call("drop-fault", dropped=urls, question=self.question(typed))
        return shown["drop-fault"] or shown["load"]["query"]


@pytest.fixture(scope="session")
def start_server(tmp_path_factory):
    @contextmanager
    def start():
        folder = tmp_path_factory.mktemp("served")
        command = [sys.executable, "-m", "traincast", "serve", "--port", "0", "--no-open"]
        environment = os.environ | {"TMPDIR": str(folder), "XDG_CACHE_HOME": str(folder / "cache")}
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=folder, env=environment) as process:
            try:
                yield Served(process, folder)
            finally:
                process.terminate()

    return start


@pytest.fixture(scope="session")
def served(start_server):
    with start_server() as server:
        yield server


@pytest.fixture
def command_line():
    """Run a command that the page shows, and return its rows; or else its message."""

    def run(words):
        done = CliRunner().invoke(app, [*words, "--json"])
        return str(done.exception) if done.exception else json.loads(done.stdout)

    return run


@pytest.fixture
def live_page(served, browser, request):
    """Open the page; the test fails if it asks another host for anything or logs an error.

    With TRAINCAST_SCREENSHOTS set to a folder, each page's last state is saved there.
    """
    faults, pages = [], []

    def block(route):
        faults.append(f"request for {route.request.url}")
        route.abort()

    def open_(query="", screen="desktop"):
        page = browser.new_page(**SCREENS[screen])
        page.set_default_timeout(120_000)  # a busy machine is slow to load plotly
        page.route(lambda url: not url.startswith((served.address, "data:", "blob:")), block)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.goto(f"{served.address}{query and '?'}{query}")
        page.wait_for_selector("#glance:not(:empty)", state="attached")
        pages.append(page)
        return page

    yield open_
    for at, page in enumerate(pages):
        if folder := os.environ.get("TRAINCAST_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{request.node.name}-{at}.png", full_page=True)
        page.close()
    assert not faults
