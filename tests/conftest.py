"""Fixtures for what a machine may lack, and the rule that CI skips nothing but GPU tests and absent public data."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from benchmarks.public_data import PUBLIC_DATA
from hypothesis import settings

NO_DATA = "needs the public measurements: set TRAINCAST_DATA (benchmarks/data.md lists them)"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# Tests that start real software. Any other such test carries the mark itself.
FRAMEWORKS = ("tracers/", "testbed/", "test_trace_to_report", "test_install", "studies/test_memory", "against_others")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if any(part in item.nodeid.partition("::")[0] for part in FRAMEWORKS):
            item.add_marker("frameworks")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    excused = item.get_closest_marker("gpu") or hasattr(report, "wasxfail")
    excused = excused or (report.skipped and NO_DATA in str(report.longrepr))
    if report.skipped and os.environ.get("TRAINCAST_NO_SKIPS") and not excused:
        report.outcome, report.longrepr = "failed", f"only GPU tests may skip here: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    if report.skipped and os.environ.get("TRAINCAST_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"only GPU tests may skip here: {report.longrepr}"
    return report


def pytest_terminal_summary(terminalreporter):
    if count := sum(NO_DATA in str(report.longrepr) for report in terminalreporter.stats.get("skipped", ())):
        terminalreporter.write_line(
            f"{PUBLIC_DATA} is missing, so {count} tests against real measurements were skipped."
        )


@pytest.fixture(scope="session")
def data():
    """The folder of real traces, logs and measurements."""
    if not PUBLIC_DATA.is_dir():
        pytest.skip(NO_DATA)
    return PUBLIC_DATA.resolve()


@pytest.fixture(scope="session")
def mpirun():
    """The start of an mpirun command line."""
    if not shutil.which("mpirun"):
        pytest.skip("mpirun is not installed")
    return ["mpirun", "--oversubscribe", "--bind-to", "none", *(["--allow-run-as-root"] if os.geteuid() == 0 else [])]


@pytest.fixture(scope="session")
def traincast():
    """Run the real command; it must exit with `status`."""

    def run(*arguments, status=0, **options):
        command = [sys.executable, "-m", "traincast", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
        assert done.returncode == status, done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def browser():
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def open_page(browser):
    """Open an HTML file; the test fails if the page asks the network for anything or logs an error."""
    faults, pages = [], []

    def block(route):
        faults.append(f"request for {route.request.url}")
        route.abort()

    def open_(path, width=1200, touch=False):
        page = browser.new_page(viewport={"width": width, "height": 900}, has_touch=touch, is_mobile=touch)
        page.set_default_timeout(180_000)  # plotly takes seconds to load, and a busy machine multiplies that
        page.route(lambda url: not url.startswith(("file:", "data:", "blob:")), block)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.goto(Path(path).resolve().as_uri())
        pages.append(page)
        return page

    yield open_
    for page in pages:
        page.close()
    assert not faults
