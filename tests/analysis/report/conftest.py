import shutil

import pytest


@pytest.fixture(scope="module")
def chromium():
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if not executable:
        pytest.skip("there is no Chromium: on Debian, apt-get install chromium")
    api = pytest.importorskip("playwright.sync_api", reason="playwright comes with the dev extra")
    api.expect.set_options(timeout=20_000)
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable).new_context(offline=True)


@pytest.fixture
def visit(chromium):
    """Opens a report. The test fails if the page logs anything, throws, or asks for anything but itself."""
    tab, faults, files = chromium.new_page(), [], set()
    tab.on("console", lambda message: faults.append(message.text))
    tab.on("pageerror", lambda error: faults.append(error.stack))
    tab.on("request", lambda request: request.url.partition("#")[0] in files or faults.append(request.url))

    def open_page(file, view=""):
        files.add(file.as_uri())
        tab.goto(f"{file.as_uri()}#{view}")
        return tab

    yield open_page
    tab.close()
    assert faults == []


@pytest.fixture(params=[(1280, 800), (400, 700)], ids=["wide", "narrow"])
def show(request, visit):
    def open_page(file, view=""):
        page = visit(file, view)
        page.set_viewport_size(dict(zip(("width", "height"), request.param, strict=True)))
        page.reload()
        return page

    return open_page
