import shutil
from contextlib import contextmanager

import pytest
from analysis.report.trained import agent_run, critiqued, guided, taught_run, tool_run  # noqa: F401

WINDOWS = {"wide": {"width": 1280, "height": 800}, "narrow": {"width": 400, "height": 700}}
DEVICES = {
    **{name: {"viewport": size} for name, size in WINDOWS.items()},
    "touch": {"viewport": WINDOWS["narrow"], "has_touch": True, "is_mobile": True},
}


@pytest.fixture(scope="module")
def chromium():
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if not executable:
        pytest.skip("there is no Chromium: on Debian, apt-get install chromium")
    api = pytest.importorskip("playwright.sync_api", reason="playwright comes with the dev extra")
    api.expect.set_options(timeout=20_000)
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@contextmanager
def opener(chromium, **device):
    """Yield a function that opens a report. The test fails if the page logs, throws, or asks for anything else."""
    tab, faults, files = chromium.new_page(offline=True, **device), [], set()
    tab.on("console", lambda message: faults.append(message.text))
    tab.on("pageerror", lambda error: faults.append(error.stack))
    tab.on("request", lambda request: request.url.partition("#")[0] in files or faults.append(request.url))

    def open_page(file, view=""):
        files.add(file.as_uri())
        loaded = tab.url.partition("#")[0] == file.as_uri()
        tab.goto(f"{file.as_uri()}#{view}")
        if loaded:  # Only the part after the # has changed.
            tab.reload()
        return tab

    yield open_page
    tab.close()
    assert faults == []


@pytest.fixture
def visit(chromium):
    with opener(chromium) as open_page:
        yield open_page


@pytest.fixture(params=WINDOWS)
def show(request, chromium):
    with opener(chromium, **DEVICES[request.param]) as open_page:
        yield open_page


class Reader:
    """Someone at a wide window, a narrow one or a touch screen."""

    def __init__(self, open_page, touch):
        self.open = open_page
        self.touch = touch

    def press(self, locator, **where):
        (locator.tap if self.touch else locator.click)(**where)

    def press_last_step(self, figure):
        area = figure.locator(".u-over")
        area.scroll_into_view_if_needed()
        self.press(area, position={"x": area.bounding_box()["width"] - 4, "y": 20})


@pytest.fixture(params=DEVICES)
def reader(request, chromium):
    with opener(chromium, **DEVICES[request.param]) as open_page:
        yield Reader(open_page, touch=request.param == "touch")
