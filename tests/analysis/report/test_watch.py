"""`report --watch`, on a copy of a real run whose later records arrive while the page is open."""

import http.client
import re
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import partial
from urllib.parse import urlsplit

import pytest
from analysis.report import made
from analysis.report.conftest import DEVICES
from analysis.report.reading import expect

from stridewise.analysis.report import watch
from stridewise.analysis.report.page import is_report
from stridewise.commands.report import _page
from stridewise.runs.folder import RunFolder


@contextmanager
def watched(folder, steps):
    watcher, stop = watch.Watcher(folder, lambda: _page(folder, steps, [])), threading.Event()
    thread = threading.Thread(target=watcher.follow, args=[stop])
    with watch.serving(watcher) as address:
        thread.start()
        try:
            yield address
        finally:
            stop.set()
            thread.join()


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(watch, "SHORTEST_PAUSE", 0.1)
    monkeypatch.setattr(watch, "PAUSE_FACTOR", 0)


@pytest.mark.parametrize("device", DEVICES)
def test_an_open_page_follows_the_run_and_keeps_the_readers_place(chromium, agent_run, tmp_path, quick, device):
    folder = shutil.copytree(agent_run, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints", "model"))
    RunFolder(folder).drop_records_after(1)
    page, faults, steps = chromium.new_page(**DEVICES[device]), [], []
    page.on("pageerror", lambda error: faults.append(error.stack))
    with watched(folder, steps) as address:
        page.goto(f"{address}#rollouts/1-1?colour=entropy")
        expect(page.locator("#subtitle")).to_contain_text("unfinished: step 1 of 2")
        page.keyboard.press("t")
        fold = page.locator(".repeat").last
        fold.locator("summary").click()
        expect(fold).to_contain_text("now so and")
        top = fold.bounding_box()["y"]
        assert page.evaluate("scrollY") > 0

        for records in ("rollouts", "evals"):
            shutil.copytree(agent_run / records, folder / records, dirs_exist_ok=True)
        shutil.copy(agent_run / "metrics.jsonl", folder)
        expect(page.locator("#subtitle")).to_contain_text("2 steps")
        expect(page.locator(".stepper b")).to_have_text("Step 1")
        expect(page.get_by_label("Entropy")).to_be_checked()
        expect(page.locator("html")).to_have_attribute("data-theme", "dark")
        expect(fold.locator("summary")).to_be_focused()
        expect(fold).to_contain_text("now so and")
        expect(fold).to_be_in_viewport()
        assert fold.bounding_box()["y"] == pytest.approx(top, abs=2)

        if device == "wide":  # The next edition lacks the group that is being read.
            steps.append(2)
            (folder / "metrics.jsonl").touch()
            expect(page.locator(".watching")).to_contain_text("newer steps")
            expect(page.locator(".stepper b")).to_have_text("Step 1")
            page.evaluate("location.hash = 'overview'")
            expect(page.locator("main")).to_contain_text("It is limited to step 2")
    expect(page.locator(".watching")).to_have_text("no longer watching")
    page.close()
    assert faults == []


def test_work_is_done_only_for_an_open_page_and_a_new_record_and_is_followed_by_a_long_pause(tmp_path, monkeypatch):
    run, builds, pauses = made.run(tmp_path, [made.plain_step()]), [], []
    monkeypatch.setattr(watch.time, "thread_time", lambda: 3.0 * len(builds))

    def build():
        builds.append(None)
        return _page(tmp_path, [], [])

    watcher = watch.Watcher(tmp_path, build)
    first = watcher.edition
    sound = run.metrics.read_text()
    events = iter([(True, None), (False, "damaged\n"), (True, None), (True, sound + sound)])
    editions = []

    class Script:
        def wait(self, seconds):
            pauses.append(seconds)
            editions.append(watcher.edition)
            is_open, metrics = next(events, (None, None))
            if is_open:
                watcher.asked.set()
            if metrics:
                run.metrics.write_text(metrics)
            return is_open is None

    watcher.follow(Script())
    assert [edition is first for edition in editions] == [True, True, True, True, False]
    assert len(builds) == 3 and pauses[:3] == [watch.SHORTEST_PAUSE] * 3
    assert all(3.0 / (3.0 + pause) < 0.02 for pause in pauses[3:])


def test_the_command_serves_only_its_secret_address_and_writes_the_page_at_ctrl_c(tmp_path):
    made.run(tmp_path, [made.plain_step()])
    command = [sys.executable, "-m", "stridewise", "report", tmp_path, "--watch", "--step", "1"]
    as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A background job ignores Ctrl-C.
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, preexec_fn=as_in_a_terminal, **pipes) as process:
        try:
            address = urlsplit(re.search(r"http://\S+", process.stderr.readline())[0])
            assert address.hostname == "127.0.0.1"
            for path, status in {address.path: 200, "/": 404, "/status": 404, f"{address.path}run.json": 404}.items():
                connection = http.client.HTTPConnection(address.netloc)
                connection.request("GET", path)
                assert connection.getresponse().status == status
                connection.close()
            process.send_signal(signal.SIGINT)
            out, error = process.communicate(timeout=60)
        finally:
            process.kill()
    page = tmp_path / "report.html"
    assert (process.returncode, out, error) == (0, f"The report is in {page}\n", "")
    assert is_report(page) and "connect-src 'none'" in page.read_text() and "limited to step 1" in page.read_text()
