"""Users' reward, credit and loss functions, through the command line: what they are told, and how they can fail."""

import json
import signal
import subprocess
import sys
from statistics import fmean

import pyarrow.parquet as pq
import pytest
from runs_helpers import assert_same_run, metrics

import stridewise
from stridewise.runs import interrupts
from stridewise.runs.folder import RunFolder
from stridewise.utils import files

FUNCTIONS = """
import os, signal, sys, time

def length(completion_ids):
    return [len(ids) / 2 for ids in completion_ids]
def sign(completion_ids):
    return [1.0 if ids[0] % 2 else -1.0 for ids in completion_ids]
def form(completion_ids):
    return [float(ids[0] % 2) for ids in completion_ids]
def with_acc(solution_str, **_):
    return {"score": 2.5 if "1" in solution_str else -1.0, "acc": "1" in solution_str, "pred": solution_str}
def ones(solution_str):
    return 2.5 if "1" in solution_str else -1.0
def watching(completions, trainer_state, log_metric, log_extra, **_):
    for name in ("global_step", "max_steps", "epoch"):
        log_metric(name, getattr(trainer_state, name))
    log_metric("loss", 99)
    log_extra("text", completions)
    return [len(text) * trainer_state.global_step / trainer_state.max_steps for text in completions]

def broken(completions, **kwargs):
    return [kwargs["absent"] for _ in completions]
def breaks_later(completions, trainer_state):
    return [1 / (trainer_state.global_step < 2) for _ in completions]
def hard_second(completions, trainer_state):
    return [1 / (trainer_state.global_step != 1) for _ in completions]
def other_task(completions):
    return [None] * len(completions)
def exits(completions):
    return [sys.exit(0) if place == 1 else 1.0 for place, _ in enumerate(completions)]
def credit_exits(responses):
    sys.exit()
def loss_exits(logprobs):
    sys.exit()

def hang_in_third_step():
    if (out := os.environ.get("HANGING_RUN")) and os.path.exists(out + "/rollouts/step-000002.parquet"):
        os.kill(os.getpid(), int(os.environ["HANGING_SIGNAL"]))
        time.sleep(100)
def hanging_reward(completion_ids):
    hang_in_third_step()
    return length(completion_ids)
def hanging_credit(responses):
    hang_in_third_step()
    return [response.grpo for response in responses]
def hanging_loss(logprobs, advantages):
    hang_in_third_step()
    return -logprobs * advantages
"""


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    return tmp_path / "mine.py"


@pytest.fixture
def run(cli, mine, tiny_model, tiny_data, tmp_path):
    """Run a command on the tiny model. In its words, `@name` stands for a function and `/name` for a folder."""

    def run(command, words=""):
        given = [str(tmp_path) + w if w[0] == "/" else w.replace("@", f"{mine}:") for w in words.split()]
        small = ["--model", tiny_model, "--data", tiny_data, "--max-new-tokens", 5]
        training = ["--prompts", 2, "--group-size", 4, "--keep-uniform", "--lr", 1e-3]
        common = {"train": small + training, "eval": small, "check": ["--data", tiny_data]}.get(command, [])
        return cli(command, *common, *(word.replace("DATA", tiny_data).replace("MODEL", tiny_model) for word in given))

    return run


def in_a_process(tmp_path, source, responses, *flags):
    (tmp_path / "own.py").write_text(source)
    files.write_lines(tmp_path / "responses.jsonl", ({"answer": "1", "response": text} for text in responses))
    command = [sys.executable, "-m", "stridewise", "grade", "responses.jsonl", *flags]
    return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)


def test_the_state_and_the_logs_hold_through_a_resume(run, tmp_path):
    words = "--out /run --reward @watching --reward @length=0.5 --eval-data DATA"
    assert run("train", f"{words} --steps 2")[0] == run("train", f"{words} --steps 3")[0] == 0
    folder, lines = RunFolder(tmp_path / "run"), metrics(tmp_path / "run")
    states = [[line[f"logged/{name}"] for name in ("global_step", "max_steps", "epoch")] for line in lines]
    assert states == [[0, 2, 0], [1, 2, pytest.approx(0.2)], [2, 3, pytest.approx(0.4)]]
    for step in (0, 2, 3):
        assert files.read_lines(folder.evaluation(step))[0]["responses"][0]["metrics"]["logged/global_step"] == step
    last, rows = lines[-1], pq.read_table(folder.rollouts(3)).to_pylist()
    assert last["logged/loss"] == 99 != last["loss"] and last["accuracy"] is None
    assert [json.loads(row["logged"]) for row in rows] == [{"text": row["text"]} for row in rows]
    assert last["reward/length"] == pytest.approx(fmean(len(row["tokens"]) / 2 for row in rows))
    assert last["reward"] == pytest.approx(last["reward/watching"] + 0.5 * last["reward/length"])


def test_the_state_outside_a_run(run):
    code, out, _ = run("eval", "--reward @watching --json")
    found = json.loads(out)["metrics"]
    assert (code, found["logged/global_step"], found["logged/max_steps"]) == (0, 0, 1)
    assert run("check", "--reward @watching")[::2] == (0, "")


@pytest.mark.parametrize("name", ["length", "sign", "form"])
def test_a_reward_is_not_shown_as_an_accuracy(run, tmp_path, name):
    code, out, _ = run("eval", f"--reward @{name} --samples 4 --out /a")
    assert code == 0 and "mean reward" in out and "  accuracy" not in out.splitlines()[0] and "pass@" not in out
    result = json.loads(run("eval", f"--reward @{name} --samples 4 --out /b --seed 1 --json")[1])
    assert (result["accuracy"], result["pass_at_k"], result["majority"]) == (None, {}, None)
    assert result["reward_interval"][0] < result["reward"] < result["reward_interval"][1]
    code, out, _ = run("compare", "/a /b")
    assert code == 0 and "mean reward" in out and "accuracy %" not in out and f"{result['reward']:.3f}" in out
    compared = json.loads(run("compare", "/a /b --json")[1])
    arm = compared["equal_steps"][1]
    assert (compared["measure"], arm["accuracy"], arm["accuracy_difference"]) == ("reward", None, None)
    assert arm["reward"] == pytest.approx(result["reward"]) and arm["reward_difference"]["interval"]
    assert stridewise.compare(tmp_path / "a", tmp_path / "b").equal_steps[1].reward == arm["reward"]


def test_acc_and_a_threshold_give_an_accuracy(run, tmp_path):
    by_acc = json.loads(run("eval", "--reward @with_acc --samples 4 --json --out /acc")[1])
    replies = [r for line in files.read_lines(tmp_path / "acc" / "responses-1.jsonl") for r in line["responses"]]
    assert 0 < by_acc["accuracy"] == pytest.approx(fmean("1" in reply["text"] for reply in replies))
    assert all(reply["logged"]["pred"] == reply["text"] for reply in replies)
    words = "--reward @ones --samples 4 --json"
    assert json.loads(run("eval", f"{words} --out /a --set reward_threshold=2")[1])["accuracy"] == by_acc["accuracy"]
    assert json.loads(run("eval", f"{words} --out /b")[1])["accuracy"] is None
    code, _, said = run("compare", "/a /b")
    assert code == 2 and "reward_threshold is 2.0 against None" in said
    assert run("eval", "--set reward_threshold=1")[0] == 2


def test_what_the_first_release_stored_as_right_gives_no_accuracy(run, tmp_path):
    """It ignored `acc`, and took a score of 1 or 0 as right or wrong."""
    for name in "ab":
        run("eval", f"--reward @with_acc --out /{name}")
    manifest = files.read_json(tmp_path / "a" / "eval.json")
    added = ("reward_threshold", "reward_acc_key", "reward_seconds")
    manifest["settings"] = {name: value for name, value in manifest["settings"].items() if name not in added}
    files.write_json(tmp_path / "a" / "eval.json", manifest)
    compared = json.loads(run("compare", "/a /b --json")[1])
    assert compared["measure"] == "reward" and compared["equal_steps"][1]["reward_difference"]["mean"] == 0
    code, out, said = run("eval", "--reward @with_acc --out /a --json")
    assert (code, json.loads(out)["accuracy"]) == (0, None) and "reward_acc_key=''" in said


def test_methods_still_learn_from_a_lone_one_or_zero(run, tmp_path):
    words = "--reward @form --method stride-ngram --steps 2 --eval-data DATA"
    code, out, _ = run("train", f"{words} --out /plain")
    assert code == 0 and "mean reward" in out
    run("train", f"{words} --out /stated --set reward_threshold=1")
    plain, stated = (metrics(tmp_path / name) for name in ("plain", "stated"))
    assert [line["accuracy"] for line in plain] == [None, None]
    assert [line["accuracy"] for line in stated] == [line["reward"] for line in plain]
    assert pq.read_table(tmp_path / "plain" / "rollouts").equals(pq.read_table(tmp_path / "stated" / "rollouts"))


@pytest.mark.parametrize("command", ["train --out /run --steps 2", "eval", "check", "check --model MODEL"])
@pytest.mark.parametrize(
    ("rewards", "message"),
    [("@broken", "KeyError"), ("grader @length @broken", "KeyError"), ("@exits", "called sys.exit(0) at line")],
)
def test_a_broken_reward_stops_the_command(run, tmp_path, command, rewards, message):
    name, _, words = command.partition(" ")
    code, _, said = run(name, f"{words} --max-new-tokens 5 " + " ".join(f"--reward {r}" for r in rewards.split()))
    assert code == 2 and message in said.partition("error: ")[2] and not (tmp_path / "run" / "model").exists()


def test_a_reward_that_breaks_later_stops_the_run(run, tmp_path):
    code, _, said = run("train", "--out /run --steps 9 --save-every 2 --reward @breaks_later")
    assert code == 1 and "4 problems in a row" in said and "ZeroDivisionError" in said
    assert f"step {len(metrics(tmp_path / 'run'))} is whole" in said


def test_one_hard_problem_or_another_task_stops_nothing(run, tmp_path):
    assert run("train", "--out /run --steps 3 --prompts 1 --reward @hard_second --reward @other_task")[0] == 0
    assert [line["missing_rewards"] for line in metrics(tmp_path / "run")] == [0, 4, 0]


@pytest.mark.parametrize("command", ["train --out /run --steps 2", "eval", "check"])
def test_a_reward_that_applies_to_nothing_stops_the_command(run, command):
    name, _, words = command.partition(" ")
    code, _, said = run(name, f"{words} --reward @other_task")
    assert code == 2 and "got a reward" in said


@pytest.mark.parametrize("setting", ["credit=@credit_exits", "loss.kind=@loss_exits"])
def test_an_exit_in_a_credit_or_a_loss_is_an_error(run, setting):
    code, _, said = run("train", f"--out /run --steps 1 --reward @length --set {setting}")
    assert code == 2 and "SystemExit" in said


def test_prints_never_reach_the_json(tmp_path):
    source = """
import atexit, ctypes, os, subprocess, sys, threading
print("at import")
atexit.register(print, "at exit")
def noisy(completions):
    print("in Python", end="")
    os.write(1, b"by descriptor")
    ctypes.CDLL(None).puts(b"in C")
    subprocess.run(["echo", "in a child"])
    threading.Timer(0.2, print, ["in a thread"]).start()
    print("past sys.stdout", file=sys.__stdout__)
    return [0.5] * len(completions)
"""
    ended = in_a_process(tmp_path, source, ["a", "b"], "--reward", "own.py:noisy")
    assert (ended.returncode, [json.loads(line)["reward"] for line in ended.stdout.splitlines()]) == (0, [0.5, 0.5])
    for words in ("at import", "at exit", "in Python", "by descriptor", "in C", "in a child", "in a thread", "past"):
        assert words in ended.stderr


def test_prints_never_reach_the_json_of_train(run, mine):
    mine.write_text("print('loaded')\ndef credit(responses):\n    print('called')\n    return [0] * len(responses)")
    code, out, said = run("train", "--out /run --steps 1 --json --set credit=@credit")
    assert (code, json.loads(out)["steps"]) == (0, 1) and "loaded" in said and "called" in said


def test_a_changed_column_does_not_reach_the_next_call(run, mine, tmp_path):
    mine.write_text("def greedy(completions, info):\n    return [one['cases'].pop() for one in info]")
    files.write_lines(tmp_path / "own.jsonl", [{"question": "say 1 ?", "answer": "1", "info": {"cases": [1, 2]}}])
    assert run("train", "--out /run --steps 2 --reward @greedy --data /own.jsonl")[0] == 0
    assert [line["reward"] for line in metrics(tmp_path / "run")] == [2, 2]


def test_a_time_limit_ends_any_wait_and_the_process_exits(tmp_path):
    source = """
import re, signal, time
from concurrent.futures import ThreadPoolExecutor
def slow(solution_str):
    signal.signal(signal.SIGALRM, signal.SIG_IGN)  # This works only on the main thread.
    signal.alarm(0)
    if solution_str == "regex":
        re.match("(a+)+$", "a" * 99 + "b")
    if solution_str == "thread":
        ThreadPoolExecutor().submit(time.sleep, 999).result()
    try:
        time.sleep(999 * (solution_str == "caught"))
    except:
        return 0.0
    return 0.5
"""
    flags = "--reward", "own.py:slow", "--set", "reward_seconds=0.5"
    ended = in_a_process(tmp_path, source, ["regex", "thread", "caught", "quick"], *flags)
    found = [(line["reason"], line["reward"], line["correct"]) for line in map(json.loads, ended.stdout.splitlines())]
    assert (ended.returncode, found) == (0, [("time-out", None, None)] * 3 + [("scored", 0.5, None)])


def test_time_outs_are_counted_and_the_limit_may_change_on_resume(run, mine, tmp_path):
    mine.write_text(
        "import time\ncalls = []\ndef slow(solution_str):\n"
        "    calls.append(1)\n    time.sleep(999 * (len(calls) == 2))\n    return 0.5"
    )
    assert run("train", "--out /run --steps 1 --reward @slow --set reward_seconds=0.5")[0] == 0
    assert run("train", "--out /run --steps 2 --reward @slow --set reward_seconds=9")[0] == 0
    assert [(line["time_outs"], line["missing_rewards"]) for line in metrics(tmp_path / "run")] == [(1, 1), (0, 0)]


@pytest.mark.parametrize(
    ("words", "number", "saved"),
    [
        ("--reward @hanging_reward", signal.SIGTERM, 2),
        ("--reward @length --set credit=@hanging_credit", signal.SIGINT, 2),
        ("--reward @length --set credit=@hanging_credit", signal.SIGTERM, 2),
        ("--reward @length --set loss.kind=@hanging_loss", signal.SIGTERM, 0),
    ],
)
def test_a_signal_ends_a_function_that_never_returns(run, tmp_path, monkeypatch, words, number, saved):
    """A loss is ended in the middle of an update, so nothing may be saved."""
    with monkeypatch.context() as patch:
        patch.setenv("HANGING_RUN", str(tmp_path / "run"))
        patch.setenv("HANGING_SIGNAL", str(int(number)))
        patch.setattr(interrupts, "GRACE", 0.9)
        assert run("train", f"{words} --steps 3 --out /run")[0] == 128 + number
    assert RunFolder(tmp_path / "run").saved_step == saved
    assert [run("train", f"{words} --steps 3 --out /{name}")[0] for name in ("run", "whole")] == [0, 0]
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_a_signal_ends_a_function_that_catches_it():
    script = """
import os, signal, time
from stridewise.runs import interrupts
from stridewise.utils.user_calls import UserCall
def stubborn():
    for attempt in range(99):
        try:
            if not attempt:
                os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(999)
        except:
            pass
interrupts.GRACE = 0.2
with interrupts.Interrupts():
    UserCall("credit", "stubborn").run(stubborn)
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert ended.returncode == 143 and "cannot be interrupted" in ended.stderr
