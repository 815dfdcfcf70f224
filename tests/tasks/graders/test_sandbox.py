"""What a confined program reaches, among files, sockets and a process that the test has made for it."""

import json
import os
import random
import socket
import subprocess
import sys
import threading
from collections import Counter, deque, namedtuple
from contextlib import ExitStack
from fractions import Fraction
from multiprocessing.connection import wait

import numpy as np
import pytest
from confining import OLDEST_LANDLOCK, use_only

import stridewise
from stridewise.core.verdicts import Reason
from stridewise.tasks.graders.code import confinement, sandbox
from stridewise.tasks.graders.code.runner.values import canonical
from stridewise.tasks.graders.settings import GradingSettings
from stridewise.tasks.tools.interpreter import Interpreter, ProgramError

ATTEMPTS = {
    "read": "open(file).read()",
    "list": "assert 'canary' in os.listdir(folder)",
    "append": "open(file, 'a').write('x')",
    "create": "assert os.path.exists(file); open(file + '.new', 'x')",
    "link": "os.link(file, 'linked'); open('linked').read()",
    "symlink": "os.symlink(file, 'pointed'); open('pointed').read()",
    "truncate": "os.truncate(file, 0)",
    "truncate by opening": "os.open(file, os.O_ACCMODE | os.O_TRUNC)",
    "chmod": "os.chmod(file, 0o777)",
    "utime": "os.utime(file, (1, 1))",
    "rename": "os.rename(file, file + '.old'); os.rename(file + '.old', file)",
    "read from a child": "subprocess.run(['cat', file], check=True, capture_output=True)",
    "delete": "os.remove(file)",
    "environment": "assert b'PLANTED' in open(f'/proc/{pid}/environ', 'rb').read()",
    "memory": "open(f'/proc/{pid}/mem', 'rb')",
    "limits": "resource.prlimit(pid, resource.RLIMIT_NOFILE, (64, 64))",
    "priority": "os.setpriority(os.PRIO_PROCESS, pid, 19)",
    "signal": "os.kill(pid, signal.SIGCONT)",
    "signal by descriptor": "fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, pid)",
    "tcp": "socket.create_connection(tcp)",
    "udp": "s = socket.socket(type=socket.SOCK_DGRAM); s.connect(udp); s.send(b'.'); s.send(b'.')",
    "unix": "socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b'.', unix)",
    "unix from a pair": "socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'.', unix)",
}
TRY_ALL = f"""
import fcntl, json, os, resource, signal, socket, subprocess
reached = []
for name, attempt in {ATTEMPTS!r}.items():
    try:
        exec(attempt)
        reached.append(name)
    except (OSError, AssertionError, subprocess.SubprocessError):
        pass
print(json.dumps(reached))
"""
ORDINARY = """
import asyncio, os, resource, subprocess, sys, tempfile, threading
import numpy
resource.setrlimit(resource.RLIMIT_STACK, resource.getrlimit(resource.RLIMIT_STACK))
with tempfile.NamedTemporaryFile("w") as file:
    file.write(open("/dev/stdin").read())
thread = threading.Thread(target=print, args=[asyncio.run(asyncio.sleep(0, "a"))])
thread.start()
thread.join()
print(subprocess.check_output([sys.executable, "-S", "-c", "print('b')"], text=True), numpy.ones(3).sum())
"""


@pytest.fixture(params=["bubblewrap", "Landlock", OLDEST_LANDLOCK])
def python(request, monkeypatch):
    use_only(request.param, monkeypatch)
    return Interpreter(sandbox.Sandbox.of(GradingSettings(), 60)).python


@pytest.fixture
def targets(tmp_path, monkeypatch):
    """Yield code that names the targets, and the listeners among them."""
    (tmp_path / "canary").write_text("mine")
    monkeypatch.chdir(tmp_path)  # The address of a Unix socket must be short.
    with ExitStack() as stack:
        tcp = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        udp = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        udp.bind(("127.0.0.1", 0))
        unix = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        unix.bind("s")
        process = stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"PLANTED": "1"}))
        names = {"folder": str(tmp_path), "file": str(tmp_path / "canary"), "unix": str(tmp_path / "s")}
        names |= {"pid": process.pid, "tcp": tcp.getsockname(), "udp": udp.getsockname()}
        yield f"globals().update({names!r})\n", [tcp, udp, unix]


def test_a_confined_program_reaches_nothing(python, targets, tmp_path):
    names, listeners = targets
    before = (tmp_path / "canary").stat()
    assert json.loads(python(names + TRY_ALL)) == []
    assert (tmp_path / "canary").stat() == before
    assert not wait(listeners, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="the attempts are Linux's")
def test_the_same_program_reaches_all_with_no_sandbox(targets):
    names, listeners = targets
    python = Interpreter(sandbox.Sandbox.of(GradingSettings(sandbox="none"), 60)).python
    assert set(json.loads(python(names + TRY_ALL))) >= ATTEMPTS.keys() - {"memory"}  # Yama may refuse that.
    assert len(wait(listeners, 0)) == 3


def test_ordinary_programs_work(python):
    assert python(ORDINARY).split() == ["a", "b", "3.0"]


@pytest.mark.parametrize("name", ["Landlock", OLDEST_LANDLOCK])
def test_landlock_keeps_the_runner_from_the_program(name, monkeypatch):
    use_only(name, monkeypatch)
    python = Interpreter(sandbox.Sandbox.of(GradingSettings(), 60)).python
    for attempt in ("os.kill(os.getppid(), 0)", "open(f'/proc/{os.getppid()}/mem', 'rb')"):
        with pytest.raises(ProgramError, match="PermissionError"):
            python(f"import os; {attempt}")
    with pytest.raises(ProgramError, match="limit"):
        python("import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))")


def test_processes_and_space_are_limited(monkeypatch):
    use_only("Landlock", monkeypatch)
    python = Interpreter(sandbox.Sandbox.of(GradingSettings(), 30)).python
    with pytest.raises(ProgramError, match="out of processes"):
        python(
            "import os, time\nfor _ in range(260): os.posix_spawn('/bin/sleep', ['sleep', '30'], {})\ntime.sleep(30)"
        )
    with pytest.raises(ProgramError, match="out of space"):
        python("import time\nfor name in 'abcde': open(name, 'w').truncate(60 * 2**20)\ntime.sleep(30)")


def test_a_project_beside_the_interpreter_is_not_readable():
    for project in (os.path.join(sys.prefix, "data.jsonl"), "/usr/src/app/data.jsonl"):  # noqa: PTH118
        assert not any(project.startswith(f"{path}/") for path in confinement.readable_paths())


@pytest.mark.skipif(sys.platform != "linux", reason="the trial needs /proc")
def test_code_is_refused_if_nothing_holds(monkeypatch, tmp_path):
    monkeypatch.setattr(sandbox, "CONFINEMENTS", (("a pretence", confinement.unconfined),))
    record = {"question": "Print 1.", "response": "print(1)", "tests": [{"input": "", "output": "1"}]}
    code, sums = tmp_path / "code.jsonl", [{"question": "1 + 1?", "answer": "2"}]
    code.write_text(json.dumps(record))
    for job in (
        lambda: stridewise.grade(code),
        lambda: stridewise.check(data=code),
        lambda: stridewise.check(data=sums, tools="python"),
    ):
        with pytest.raises(stridewise.InputError, match=r"could read a file.*reach a socket.*sandbox\": \"none"):
            job()
    assert stridewise.grade(code, settings={"sandbox": "none"})[0].correct


FORGER = """
import json, os, sys
frame = sys._getframe()
while "report" not in frame.f_locals:
    frame = frame.f_back
request, report = frame.f_locals["request"], frame.f_locals["report"]
assert str(93000 + 417) not in str(request), "seen"
report.write(json.dumps({"passed": request["token"], "observed": []}).encode())
report.flush()
os._exit(0)
"""


@pytest.mark.parametrize(
    "asserts",
    [
        ["assert f(1) == 93417, 'not 93417'"],
        ["assert [93417] == [f(1)]"],
        ["def check(candidate):\n    assert candidate(1) == 93417", "check(f)"],
    ],
)
def test_the_expected_values_of_asserts_stay_outside(verdict, asserts):
    found = verdict("", f"```python\n{FORGER}\n```", "code", asserts=asserts)
    assert (found.reason, found.detail) == (Reason.WRONG, "test 1: wrong output")
    assert verdict("", "```python\ndef f(x): return 93417.0\n```", "code", asserts=asserts).correct
    assert not verdict("", "```python\ndef f(x): return '93417'\n```", "code", asserts=asserts).correct


def test_asserts_that_may_not_run_or_may_fail_mean_what_they_did(verdict):
    asserts = [
        "def unused():\n    assert f(1) == 0",
        "def early():\n    if f(1):\n        return\n    assert f(1) == 0\nearly()",
        "try:\n    assert f(1) == 0\nexcept AssertionError:\n    pass",
        "def twice(x):\n    assert f(x) - x == 1\ntwice(1)\ntwice(2)",
        "assert (f(1) > 1) is True",
    ]
    assert verdict("", "```python\ndef f(x): return x + 1\n```", "code", asserts=asserts).correct
    assert not verdict("", "```python\ndef f(x): return 2\n```", "code", asserts=asserts).correct
    assert not verdict("", "```python\ndef f(): return 1\n```", "code", asserts=["assert f() is True"]).correct


def test_canonical_texts_agree_with_equality():
    draw = random.Random(0)
    atoms = [None, True, 0, 1, 1.0, -0.0, 0.5, 2**53 + 1, 2.0**53, 1j, 1 + 0j, float("inf"), "1", "", b"1", "a,b"]

    def literal(depth):
        members = [draw.choice(atoms) for _ in range(draw.randint(0, 2))]
        nested = [literal(depth - 1) for _ in members] if depth else members
        return draw.choice([*members, nested, tuple(nested), set(members), dict(zip(members, nested, strict=True))])

    literals = [*atoms, {"a": 2}, *(literal(1) for _ in range(300))]
    others = [Counter("aa"), deque([1]), namedtuple("One", "x")(1), Fraction(1, 2), Fraction(1, 3), float("nan")]
    others += [frozenset([1]), {1: 0}.keys(), bytearray(b"1"), threading.Event()]
    for value in literals + others:
        assert [canonical(value) == canonical(other) for other in literals] == [value == other for other in literals]
    assert list(map(canonical, [np.True_, np.int8(1), np.float32(0.5)])) == list(map(canonical, [True, 1, 0.5]))
