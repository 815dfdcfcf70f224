"""`out` alone resumes a run, and a chat template may be text."""

import os
import shutil
from pathlib import Path

import pytest
import tiny
from released import record
from runs_helpers import assert_same_run, metrics
from transformers import AutoTokenizer

import stridewise

REWARD = "def short(completions, **_):\n    return [float(open('sign.txt').read()) * len(c) for c in completions]\n"
TEMPLATE = "{# " + "A long comment. " * 30 + "#}\n{{ bos_token }}{% for m in messages %} {{ m.content }}{% endfor %}"


@pytest.fixture
def options(tmp_path, monkeypatch, tiny_model):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    tiny.save_problems(Path("problems.jsonl"))
    return {"model": tiny_model, "data": "problems.jsonl", "prompts": 2, "max_new_tokens": 6, "lr": 0.01}


def test_out_alone_resumes_from_any_directory_as_the_whole_call_does(options, tmp_path, monkeypatch, cli):
    Path("score.py").write_text(REWARD)
    Path("sign.txt").write_text("-1")
    options |= {"reward": "score.py:short", "method": "dapo", "chat_template": TEMPLATE, "settings": {"loss.kl": 0.1}}
    unbroken = stridewise.train(**options, steps=4, out=tmp_path / "unbroken")
    run = stridewise.train(**options, steps=1, out=tmp_path / "run")
    assert cli("train", "--out", run.folder, "--steps", 2)[0] == 0

    monkeypatch.chdir(tmp_path)
    seen = []
    stridewise.train(out="run", steps=3, on_step=lambda _: seen.append(Path.cwd()))
    assert [*seen, Path.cwd()] == [tmp_path, tmp_path]
    assert stridewise.train(out="run").steps == 3
    with pytest.raises(stridewise.InputError, match=r"lr was 0\.01 and is now 0\.5.*another out="):
        stridewise.train(out="run", lr=0.5)

    os.chdir("project")
    stridewise.train(**options, steps=4, out=run.folder)
    assert_same_run(run.folder, unbroken.folder)
    assert AutoTokenizer.from_pretrained(run.model).chat_template == TEMPLATE


def credit(responses, api_key):
    return [[response.reward] * len(response.tokens) for response in responses]


def test_a_run_says_which_objects_and_secrets_it_needs(options):
    rows = [{"question": f"say {n} ?", "answer": str(n)} for n in (0, 1)]
    again = {"data": rows, "method": credit, "settings": {"credit_args.api_key": "open sesame"}}
    stridewise.train(**options | again, steps=1, out="run")
    with pytest.raises(stridewise.InputError) as refusal:
        stridewise.train(out="run", steps=2)
    for needed in ("its data was an object", "its method was an object", "its credit_args.api_key held a password"):
        assert needed in str(refusal.value)
    assert stridewise.train(**again, out="run", steps=2).steps == 2


@pytest.mark.parametrize(("release", "name"), [(1, "guided"), (2, "feedback"), (3, "learned"), (1, "sft")])
def test_a_released_run_resumes_by_its_folder(tmp_path, monkeypatch, release, name):
    stored = shutil.copytree(record.HERE / f"format-{release}", tmp_path / "stored")
    monkeypatch.chdir(tmp_path)
    before = metrics(stored / name)
    call, other = (stridewise.sft, stridewise.train) if name == "sft" else (stridewise.train, stridewise.sft)
    with pytest.raises(stridewise.InputError, match="was begun by"):
        other(out=stored / name)
    assert call(out=stored / name, steps=3).steps == 3
    assert metrics(stored / name)[: len(before)] == before


@pytest.mark.parametrize(
    ("template", "cause"),
    [("{{ turns }}", "is no chat template"), ("{{ messages }} http://me:pw@host", "Give it as a file")],
)
def test_text_that_cannot_be_the_template_is_refused(options, template, cause):
    with pytest.raises(stridewise.InputError, match=cause):
        stridewise.train(**options, chat_template=template, out="run")
