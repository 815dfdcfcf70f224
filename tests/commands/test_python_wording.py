"""From Python, messages name arguments and not flags, and Ctrl-C ends a script quietly."""

import ast
import inspect
import pickle
import re
import signal
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

import stridewise
from stridewise.cli.main import application
from stridewise.commands.calls import python_call, wording_of
from stridewise.utils import console
from stridewise.utils.errors import InputError, Interrupted, brief

SOURCE = Path(stridewise.__file__).parent
CALLS = stridewise._CALLS
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]*")


def reworded(message, call="train"):
    return wording_of(getattr(stridewise, call), CALLS).reworded(message)


def calls_that_show(file):
    """A command's own messages reach its call. Any other may reach `train`."""
    names = [name for name in file.relative_to(SOURCE).with_suffix("").parts if name in CALLS][:1]
    return names or ["export" if file.stem in ("scores", "hub") else "train"]


@cache
def messages():
    """Each text of the source outside the command line, with 7 in place of what is filled in."""
    found = []
    for file in sorted(SOURCE.rglob("*.py")):
        if "cli" in file.parts[-2:] or file.stem in ("python_wording", "card") or "--" not in file.read_text():
            continue
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
        inner = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
        inner |= {id(part) for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
        for node in (node for node in nodes if id(node) not in inner):
            parts = node.values if isinstance(node, ast.JoinedStr) else [node] if isinstance(node, ast.Constant) else []
            text = "".join(str(part.value) if isinstance(part, ast.Constant) else "7" for part in parts)
            text = re.sub(r"(--[a-z-]*[a-z])7", r"\1", text)  # A clause may follow a flag at once.
            if FLAG.search(text) or "same command" in text:
                found += [(call, text) for call in calls_that_show(file)]
    return found


def test_no_message_of_the_source_keeps_a_flag_of_ours_or_loses_another_programs():
    commands = application().commands.values()
    ours = {flag for command in commands for parameter in command.params for flag in parameter.opts}
    assert len(messages()) > 150
    for call, message in messages():
        result = reworded(message, call)
        assert FLAG.findall(result) == [flag for flag in FLAG.findall(message) if flag not in ours], (call, result)
        assert "same command" not in result
        assert reworded(result, call) == result


def test_each_argument_that_a_message_names_exists():
    arguments = set()
    for name in CALLS:
        for parameter in inspect.signature(getattr(stridewise, name)).parameters.values():
            is_options = parameter.kind is parameter.VAR_KEYWORD
            arguments |= set(parameter.annotation.__args__[0].__annotations__) if is_options else {parameter.name}
    for call, message in messages():
        added = set(re.findall(r"(\w+)=", reworded(message, call))) - set(re.findall(r"(\w+)=", message))
        assert added <= arguments, message


@pytest.mark.parametrize(
    ("call", "message", "wanted"),
    [
        ("train", "Raise --max-new-tokens, or lower --lr.", "Raise max_new_tokens=..., or lower lr=..."),
        ("train", "Give --lora RANK, as in --lora 16.", "Give lora=..., as in lora=16."),
        ("train", "Try --lr 3e-05.", "Try lr=3e-05."),
        (
            "train",
            "Give --model a folder, or leave --from out.",
            "Give model=... a folder, or leave from_checkpoint=... out.",
        ),
        (
            "train",
            "With --quantize nf4 --lora 16, or --sampler builtin.",
            'With quantize="nf4", lora=16, or sampler="builtin".',
        ),
        ("train", "add --set skip_bad_rows=true.", 'add settings={"skip_bad_rows": True}.'),
        ("train", "--set loss.kl=0.5 --set sampler=builtin", 'settings={"loss.kl": 0.5, "sampler": "builtin"}'),
        (
            "train",
            "The same command goes on. Train with --keep-best.",
            "The same call goes on. Train with keep_best=True.",
        ),
        ("train", "Use `stridewise sft --teach critiques`.", 'Use `stridewise.sft(teach="critiques")`.'),
        ("train", "give --answer-column 'my answer'.", "give answer_column='my answer'."),
        (
            "train",
            "The model's and the servers' limit: raise --steps.",
            "The model's and the servers' limit: raise steps=...",
        ),
        ("compare", "Run `eval --out`.", "Run `evaluate(out=...)`."),
        ("report", "Choose with --step or --problem.", "Choose with steps=... or problems=..."),
        ("export", "export --step 3, the best", "export step=3, the best"),
        ("grade", "or give --encoding.", 'or give settings={"encoding": ...}.'),
    ],
)
def test_flags_become_arguments(call, message, wanted):
    assert reworded(message, call) == wanted


@pytest.mark.parametrize(
    "message",
    [
        "The model wrote 'it's --lr 3, by the same command' and \"use --seed 1\".",
        "The reward failed: ValueError: pass --model to it. Fix that.",
        "models--org--data/--out and --data.csv cannot be read.",
        "Start `vllm serve --model x --seed 1` with --max-model-len 9, and not with --user.",
    ],
)
def test_others_text_stays(message):
    assert reworded(message) == message


def test_a_librarys_error_and_the_callers_own_text_stay(capsys):
    def command(out: str):
        console.warn(f"{out} is slow. It says: {brief(OSError('Stop. Then give it --seed 2.'))} Lower --seed.")
        raise InputError(f"{out} is full. Choose another --out.")

    with pytest.raises(InputError) as refusal:
        python_call(command, CALLS)("my --lr runs")
    assert str(refusal.value) == "my --lr runs is full. Choose another out=..."
    assert "my --lr runs is slow. It says: Stop. Then give it --seed 2. Lower seed=..." in capsys.readouterr().err


def test_a_call_names_arguments_and_its_command_names_flags(cli, tmp_path):
    data = tmp_path / "problems.csv"
    data.write_text("Frage,Lösung\n1 + 1,2\n")
    with pytest.raises(InputError, match=r"Name it with question_column=\.\.\."):
        stridewise.check(data=data)
    assert "Name it with --question-column" in cli("check", "--data", data)[2]


def test_results_hold_reworded_messages():
    def command():
        report = stridewise.CheckReport(False, 0, {}, 0, 0, 0, 0, 0, ("a --reward",), ("--strict",), "--lr", None)
        return stridewise.Study(Path(), report, {}, {"--lr": "Lower --lr"})

    study = python_call(command, CALLS)()
    report = study.comparison
    assert (report.faults, report.warnings, report.prompt) == (("a reward=...",), ("strict=True",), "--lr")
    assert study.failures == {"--lr": "Lower lr=..."}


def test_a_generators_errors_are_reworded():
    def command():
        yield 1
        raise InputError("Give --reward")

    with pytest.raises(InputError, match="Give reward="):
        list(python_call(command, CALLS)())


def test_a_call_can_be_pickled():
    assert pickle.loads(pickle.dumps(stridewise.train)) is stridewise.train


SCRIPT = """
import os, sys
from stridewise.commands.calls import python_call
from stridewise.runs.interrupts import Interrupts

def command():
    with Interrupts():
        os.kill(os.getpid(), int(sys.argv[1]))

try:
    python_call(command, ())()
finally:
    print("cleaned up")
print("went on")
"""


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_ends_a_script_with_no_traceback(number, status):
    ended = subprocess.run([sys.executable, "-c", SCRIPT, str(int(number))], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout, ended.stderr) == (status, "cleaned up\n", "")


def interrupted():
    raise Interrupted(signal.SIGINT)


def test_an_interrupt_can_be_caught_and_ends_no_interpreter_that_is_interactive(monkeypatch):
    monkeypatch.setattr(sys, "ps1", "In : ", raising=False)
    with pytest.raises(KeyboardInterrupt) as caught:
        python_call(interrupted, ())()
    assert not isinstance(caught.value, SystemExit)


def test_an_inner_call_leaves_the_interrupt_to_the_outer_one():
    def outer():
        with pytest.raises(KeyboardInterrupt) as caught:
            python_call(interrupted, ())()
        return type(caught.value)

    assert python_call(outer, ())() is Interrupted
