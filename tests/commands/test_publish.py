"""Model cards, and uploads with the real huggingface_hub to a stand-in on loopback."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import hub_standin
import pytest
import tiny
from hub_standin import TOKEN, Repository
from huggingface_hub import ModelCard, constants
from markdown_it import MarkdownIt
from released import record
from runs_helpers import metrics

import stridewise
from stridewise.analysis.diagnosis.watch import diagnose_run
from stridewise.jobs.publishing import card as cards
from stridewise.jobs.publishing.names import public_source, public_text, without_paths
from stridewise.runs.bases import Base
from stridewise.runs.checksums import damage_in
from stridewise.runs.folder import RunFolder
from stridewise.runs.model_card import is_unedited

NAME = "someone/tuned"
ODD_NAME = "a`b|<img src=x>*c* [d](e) #: f.jsonl"
ODD_PROMPT = "say ``` <script>x</script>\n---\n# ok"


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_model):
    """A run in the folder of a user called alice. Two of its twelve evaluated problems are also in training."""
    project = tmp_path_factory.mktemp("alice")
    tiny.save_problems(project / ODD_NAME, 2)
    held_out = tiny.save_problems(project / "held-out.jsonl", 12)
    (project / "template.jinja").write_text("{% for m in messages %} {{ m.content }}{% endfor %}")
    (project / "score.py").write_text("def short(completions, **_):\n    return [-len(c) for c in completions]\n")
    run = stridewise.train(
        model=tiny_model,
        data=project / ODD_NAME,
        eval_data=held_out,
        chat_template=project / "template.jinja",
        reward=["grader", f"{project}/score.py:short=0.01"],
        system_prompt=ODD_PROMPT,
        out=project / "run",
        steps=2,
        prompts=2,
        lora=2,
        lr=0.01,
        max_new_tokens=6,
        settings={"loss.kl": 0.01, "eval_every": 1, "adam_betas": (0.8, 0.9)},
    )
    stridewise.export(run.folder, project / "adapter", adapter=True)
    return run


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained.folder, tmp_path / "run")


def local_paths(contents):
    """Return the names of the files that hold the user's name, or a path in the temporary folder."""
    parts = ["alice", "/tmp/", tempfile.gettempdir()]
    return sorted(name for name, content in contents.items() if any(part.encode() in content for part in parts))


def files_of(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def card_text(run, **settings):
    """Return the card that the run would have with these recorded settings."""
    folder = RunFolder(run)
    manifest = folder.manifest()
    manifest = replace(manifest, settings={**manifest.settings, **settings})
    manifest.write(run / "run.json")
    return cards.ModelCard(folder, "policy", Base.recorded(manifest), 2, "float32", False, False).text()


def test_the_card_has_the_runs_own_results_with_their_limits(trained):
    text = (trained.model / "README.md").read_text()
    for label, result in (("The starting model", trained.before), ("This model, step 2", trained.after)):
        low, high = result.accuracy_interval
        assert f"| 10 | {label} | accuracy {result.accuracy:.1%} ({low:.1%} to {high:.1%}) |" in text
    assert re.search(r"% \([-+][\d.]+% to [-+][\d.]+%\): cannot tell \|", text)
    for limit in ("one seed", "2 of the evaluated problems are also in training", "chosen for its score"):
        assert limit in text


def test_a_step_that_was_not_evaluated_borrows_no_score(run):
    RunFolder(run).evaluation(2).unlink()
    assert "were not evaluated" in card_text(run)


def test_the_card_has_the_runs_warnings(run):
    lines = [json.loads(line) | {"logprob_gap": 5.0} for line in (run / "metrics.jsonl").read_text().splitlines()]
    (run / "metrics.jsonl").write_text("".join(json.dumps(lines[0] | {"step": n}) + "\n" for n in range(1, 21)))
    diagnoses = diagnose_run(RunFolder(run))
    assert diagnoses and all(found.title in card_text(run) for found in diagnoses)


def test_users_text_stays_text(trained):
    card = ModelCard.load(trained.model / "README.md")
    assert card.data.to_dict() == {
        "library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["stridewise", "rlvr"],
    }  # fmt: skip
    blocks = MarkdownIt("commonmark").enable("table").parse(card.text)
    inline = [token for block in blocks for token in block.children or ()]
    assert {token.type for token in inline} == {"text", "code_inline", "strong_open", "strong_close"}
    assert {ODD_NAME, ODD_PROMPT.replace("\n", " ")} <= {token.content for token in inline}
    assert sum(block.type == "heading_open" for block in blocks) == 4
    assert sum(block.type == "html_block" for block in blocks) == 1  # the hash


def test_the_cards_command_makes_the_same_run(trained, tiny_model, tmp_path, cli):
    [command] = [block for block in MarkdownIt().parse((trained.model / "README.md").read_text()) if block.info == "sh"]
    shutil.copytree(tiny_model, tmp_path / "model")
    for file in filter(Path.is_file, trained.folder.parent.iterdir()):
        shutil.copy(file, tmp_path)
    with chdir(tmp_path):
        assert cli(*shlex.split(command.content.replace("\\\n", ""))[1:])[0] == 0
    assert metrics(tmp_path / "RUN") == metrics(trained.folder)


def test_only_an_adapters_config_has_a_local_path(trained):
    assert local_paths(files_of(trained.model)) == []
    adapter = trained.folder.parent / "adapter"
    assert local_paths(files_of(adapter)) == ["adapter_config.json"]  # PEFT finds the base by it.
    assert ModelCard.load(adapter / "README.md").data.library_name == "peft"


def test_a_base_and_data_on_the_hub_are_in_the_metadata_and_no_secret_is(run):
    data = {"sums": "openai/gsm8k:main", "own": {"data": "/home/alice/own.csv", "reward": ["../alice/r.py:f=2"]}}
    arguments = {"api_key": "abc", "judge": "http://alice:pw@judge.internal/v1", "cache": "/home/alice/my files/c.db"}
    text = card_text(run, model="Qwen/Qwen3-0.6B", data=data, credit_args=arguments, credit="<python>:mine")
    metadata = ModelCard(text).data
    assert (metadata.base_model, metadata.datasets) == ("Qwen/Qwen3-0.6B", ["openai/gsm8k"])
    assert not re.search("alice|abc|internal|my files", text)
    assert "`own` from `own.csv`" in text


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("/home/alice/my data/train.csv", "train.csv"),
        ("/home/alice", "~"),
        ("alice/train.jsonl", "train.jsonl"),
        ("alice/problems", "problems"),
        ("~/alice/r.py:score=0.5", "r.py:score=0.5"),
        ("gsm8k=/data/alice/gsm8k", "gsm8k=gsm8k"),
        ("openai/gsm8k:main", "openai/gsm8k:main"),
        ("reasoning-gym:leg_counting", "reasoning-gym:leg_counting"),
        ("openenv=ws://alice.lab:8000#0-199", "openenv=<address>#0-199"),
        (f"/home/alice/.cache/hub/models--Qwen--Qwen3-0.6B/snapshots/{'a' * 40}", "Qwen/Qwen3-0.6B"),
    ],
)
def test_sources_lose_their_folders(source, shown, tmp_path):
    (tmp_path / "alice" / "problems").mkdir(parents=True)
    assert public_source(source, tmp_path) == shown


def test_prose_and_tokens_are_not_taken_for_paths():
    prompt = "/no_think Give a/b/c or 1/2, and/or (x)/y/z, in <answer></answer>."
    assert public_text(prompt) == prompt
    assert public_text("Read /home/alice/notes.txt first.") == "Read notes.txt first."
    config = {"text_config": {"_name_or_path": "/home/alice/base"}, "eos_token": "/end"}
    assert without_paths(config) == {"text_config": {"_name_or_path": "base"}, "eos_token": "/end"}


def test_a_card_follows_its_weights_until_the_user_edits_it(run):
    readme = run / "model" / "README.md"
    assert not any("README" in warning for warning in stridewise.train(out=run, steps=3).warnings)
    assert "from step 3" in readme.read_text()
    edited = readme.read_text().replace("## Training", "My model.\n\n## Training")
    readme.write_text(edited)
    for steps in (4, 5):
        assert any("README.md is yours" in warning for warning in stridewise.train(out=run, steps=steps).warnings)
        assert readme.read_text() == edited
        assert f"from step {steps}" in (run / "model" / "README.new.md").read_text()
    assert not [*run.glob("damaged-*"), *run.glob("earlier-*")]


@pytest.mark.parametrize(("name", "model"), [("feedback", "verifier"), ("guided", "policy"), ("sft", "policy")])
def test_a_released_runs_export_has_a_card(tmp_path, monkeypatch, name, model):
    monkeypatch.chdir(shutil.copytree(record.HERE / "format-1", tmp_path / "alice"))
    exported = stridewise.export(name, "exported", model=model)
    assert is_unedited(exported / "README.md")
    assert local_paths(files_of(exported)) == []
    wanted = {"feedback": "say nothing of this model", "guided": "not held out", "sft": "stridewise sft"}
    assert wanted[name] in (exported / "README.md").read_text()


def hub_environment(hub, home):
    """No proxy, real token or cache is inherited. Xet is off, since Python cannot watch its connections."""
    inherited = {name: value for name, value in os.environ.items() if not re.match("(?i)HF_|HUGGING|.*_proxy", name)}
    stand_in = {"HF_ENDPOINT": hub.address, "HF_TOKEN": TOKEN, "HF_HOME": str(home), "HF_HUB_DISABLE_XET": "1"}
    return inherited | stand_in | {"HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "*"}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The stand-in, which is the only address that this process can look up or connect to."""
    from huggingface_hub import close_session

    with hub_standin.serving() as hub:
        environment = hub_environment(hub, tmp_path / "home")
        for name in os.environ.keys() - environment.keys():
            monkeypatch.delenv(name)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        read_at_import = {
            "ENDPOINT": hub.address,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_OFFLINE": False,
            "HF_TOKEN_PATH": str(tmp_path / "home" / "token"),
            "HF_STORED_TOKENS_PATH": str(tmp_path / "home" / "stored_tokens"),
        }
        for name, value in read_at_import.items():
            monkeypatch.setattr(constants, name, value)

        others = []
        look_up = socket.getaddrinfo
        connect = socket.socket.connect

        def allow(address):
            if tuple(address[:2]) != hub.server_address:
                others.append(address)
                raise AssertionError("Only the stand-in may be reached.")

        monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **more: allow(address) or look_up(*address, **more))
        monkeypatch.setattr(socket.socket, "connect", lambda self, address: allow(address) or connect(self, address))
        close_session()
        yield hub
        close_session()
        assert not others


def test_a_push_is_private_and_uploads_the_export(hub, run, capsys):
    exported = stridewise.export(run, push="tuned")
    assert hub.repositories[NAME].private
    assert hub.repositories[NAME].files == files_of(exported)
    assert "which is private" in capsys.readouterr().err


def test_an_uploaded_adapter_has_no_local_path_and_no_file_of_the_users(hub, trained, tmp_path, capsys):
    adapter = shutil.copytree(trained.folder.parent / "adapter", tmp_path / "adapter")
    (adapter / "notes.txt").write_text("alice's notes")
    local = files_of(adapter)
    stridewise.export(trained.folder, adapter, adapter=True, push=NAME, public=True)
    uploaded = hub.repositories[NAME].files
    assert not hub.repositories[NAME].private
    assert (local_paths(uploaded), local.keys() - uploaded.keys()) == ([], {"notes.txt"})
    assert files_of(adapter) == local
    assert "is a local folder and is not uploaded" in capsys.readouterr().err

    for name, content in uploaded.items():
        (adapter / name).write_bytes(content)
    assert damage_in(adapter) is None
    stridewise.export(trained.folder, tmp_path / "whole", push=NAME, public=True)
    assert uploaded.keys() == files_of(tmp_path / "whole").keys()  # An adapter's config would be loaded in its place.
    assert json.loads(uploaded["stridewise.json"])["step"] == 2


@pytest.mark.parametrize(
    ("repository", "token", "name", "cause"),
    [
        (Repository(private=False), TOKEN, NAME, "is public. Add public=True"),
        (Repository(private=True, files={"model.safetensors": b""}), TOKEN, NAME, "did not export"),
        (Repository(private=True), "", NAME, "no Hugging Face token"),
        (Repository(private=True), "wrong", NAME, "refuses the token"),
        (Repository(private=True), TOKEN, "a/b/c", "no repository's id"),
    ],
)
def test_a_push_that_cannot_work_is_refused_at_once(
    hub, trained, tmp_path, monkeypatch, repository, token, name, cause
):
    hub.repositories[NAME] = repository
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(stridewise.InputError, match=cause):
        stridewise.export(trained.folder, tmp_path / "out", push=name)
    assert not ((tmp_path / "out").exists() or repository.commits or hub.large_files)


def test_a_private_repository_is_never_made_public(hub, run, capsys):
    hub.repositories[NAME] = Repository(private=True)
    stridewise.export(run, push=NAME, public=True)
    assert hub.repositories[NAME].private
    assert "stays so" in capsys.readouterr().err


def test_a_readme_that_was_edited_on_the_hub_stays(hub, run):
    hub.repositories[NAME] = Repository(private=True, files={"README.md": b"Mine."})
    exported = stridewise.export(run, push=NAME)
    uploaded = hub.repositories[NAME].files
    assert (uploaded["README.md"], uploaded["README.new.md"]) == (b"Mine.", (exported / "README.md").read_bytes())


ONLY_THE_STAND_IN = """
import os, sys
from stridewise.cli.main import main

def watch(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        host, port = (arguments[1] if event == "socket.connect" else arguments)[:2]
        if f"http://{host}:{port}" != os.environ["HF_ENDPOINT"]:
            os._exit(99)

sys.addaudithook(watch)
main()
"""


def test_a_failed_upload_loses_nothing_and_the_same_command_finishes_it(hub, trained, tmp_path, cli):
    command = ["export", str(trained.folder), str(tmp_path / "out"), "--push", NAME]
    for hub.failing in ("/storage/", "/commit/"):
        code, _, error = cli(*command)
        assert (code, hub.repositories[NAME].files, damage_in(tmp_path / "out")) == (1, {}, None)
        assert "the same command tries again" in error and TOKEN not in error
    assert "already holds" in cli(*command, "--dtype", "bfloat16")[2]

    hub.failing = None
    (tmp_path / "out" / "README.md").write_text("Edited before the upload.")
    environment = hub_environment(hub, tmp_path / "home")
    subprocess.run([sys.executable, "-c", ONLY_THE_STAND_IN, *command], env=environment, check=True)
    assert hub.repositories[NAME].files == files_of(tmp_path / "out")
