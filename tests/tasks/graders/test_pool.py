"""Limits, threads, interrupts, and what is left running."""

import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from stridewise.core.problems import Problem
from stridewise.core.verdicts import Reason
from stridewise.tasks.graders import pool
from stridewise.tasks.graders.manager import Completion, RewardManager
from stridewise.tasks.graders.settings import GradingSettings

ENDLESS = "\\binom{10^{9}}{5 \\cdot 10^{8}}"
LOOP = Completion(Problem("p", (), "", "code", {"asserts": ["assert True"]}), "```\nwhile True: pass\n```")


def boxed(gold, answer):
    return Completion(Problem("p", (), gold), f"\\boxed{{{answer}}}")


@pytest.fixture
def started():
    before = set(psutil.Process().children(recursive=True))
    return lambda: set(psutil.Process().children(recursive=True)) - before


def test_plain_numbers_start_no_process(started):
    with RewardManager(GradingSettings()) as reward_manager:
        assert reward_manager.gold_faults([Problem("p", (), "1,000")]) == [None]
        assert [v.reward for v in reward_manager.judge([boxed("1,000", "1000.0"), boxed("1/2", "0.6")])] == [1, 0]
        assert not started()


def test_from_a_thread_a_hang_costs_one_answer_and_queueing_costs_none(started):
    hard = [boxed("81", "9^{9^{9^9}}"), boxed("81", ENDLESS)]
    right = [boxed(f"{n}, 0", f"0, {n}") for n in range(1, 1001)]
    with (
        RewardManager(GradingSettings(grading_seconds=1, grading_workers=1)) as reward_manager,
        ThreadPoolExecutor(1) as thread,
    ):
        tower, endless, *rest = thread.submit(reward_manager.judge, hard + right).result()
    assert (tower.reward, endless.reward, endless.reason) == (0, 0, Reason.TIME_OUT)
    assert [verdict.reward for verdict in rest] == [1] * 1000
    assert not started()


def test_the_cache_is_used_and_bounded(monkeypatch, started):
    monkeypatch.setattr(pool, "CACHE_SIZE", 2)
    responses = [boxed("0, 1", f"1, {n}") for n in range(3)]
    with RewardManager(GradingSettings(grading_workers=1)) as reward_manager:
        first = reward_manager.judge(responses)
        reward_manager.close()
        assert reward_manager.judge(responses[1:]) == first[1:]
        assert not started()
        assert reward_manager.judge(responses[:1]) == first[:1]
        assert started()


def test_an_interrupt_leaves_nothing_running(started):
    def interrupt():
        while len(started()) < 3:
            time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    reward_manager = RewardManager(GradingSettings(grading_seconds=60, grading_workers=2))
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        reward_manager.judge([boxed("81", ENDLESS), LOOP])
    signal.signal(signal.SIGINT, handler)
    assert not started()
    reward_manager.close()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a worker ends at its time limit")
def test_workers_die_with_a_killed_parent():
    script = f"""
from stridewise.core.problems import Problem
from stridewise.core.verdicts import TrainerState
from stridewise.tasks.graders.manager import Completion, RewardManager
from stridewise.tasks.graders.settings import GradingSettings
judge = RewardManager(GradingSettings(grading_seconds=60, grading_workers=2))
judge.judge([Completion(Problem("p", (), "2"), "#### 1+1")])
print(flush=True)
judge.judge([Completion(Problem("p", (), "81"), {boxed("81", ENDLESS).text!r}), {LOOP!r}])
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        while len(family := psutil.Process(parent.pid).children(recursive=True)) < 3:
            assert parent.poll() is None
            time.sleep(0.05)
        time.sleep(0.5)
        family += psutil.Process(parent.pid).children(recursive=True)
        parent.kill()

    def running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    for _ in range(200):
        if not any(map(running, family)):
            return
        time.sleep(0.05)
    pytest.fail("a worker outlived its parent")
