"""The table "What works with what": every method on every kind of task. Then what is particular to episodes."""

import json
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny
from runs_helpers import assert_same_run
from vision import seeing

import stridewise
from stridewise.config.configs import TrainConfig
from stridewise.config.resolve import resolve
from stridewise.core.rollouts import rollouts_of
from stridewise.jobs.reinforcement import build_trainer, library_for, method_inputs, read_inputs
from stridewise.jobs.start import Start
from stridewise.methods.feedback import client
from stridewise.methods.feedback.critiques import Critique
from stridewise.methods.feedback.verifying import Casebook
from stridewise.methods.registry import PRESETS
from stridewise.runs.folder import RunFolder
from stridewise.trainer import play

GAMES = Path(__file__).with_name("games.py")
EXAMPLES = Path(__file__).parents[2] / "examples"
TO_GO = f"{EXAMPLES}/turn_credit.py:to_go"
TEMPLATE = (
    "{% for m in messages %}{{ '<s>' if m.role == 'user' else 'now' }} {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}now{% endif %}"
)
SMALL = {"prompts": 2, "group_size": 2, "max_new_tokens": 3, "device": "cpu", "dtype": "float32", "cache_gb": 0.01}
FEEDBACK = {
    "feedback.generator_steps": 1,
    "feedback.rounds": 1,
    "feedback.critiques": 2,
    "feedback.redirections": 2,
    "feedback.stuck_samples": 1,
    "feedback.verifier_prompt": "{problem} {steps}",
    "feedback.redirect_prompt": "say say {problem} {review} {instruction}",
    "feedback.mend": "3 3 3",
    "feedback.branch": "2 2 2",
}
QUICK = {
    "shape": {"shape.probes": 1, "shape.segments": 3},
    "mrt": {"shape.probes": 1, "shape.segments": 2},
    "vineppo": {"vineppo.continuations": 1},
    "ctrl-r": {"ctrl_r.fit_tokens": 12, "ctrl_r.states": 2},
    "stride-feedback": FEEDBACK,
    "tango": FEEDBACK,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    tiny.save_model(folder / "model", template=TEMPLATE)
    (folder / "patterns.toml").write_text('joins = ["so"]\n')
    programs = [{"question": f"say {n}", "tests": [{"input": "", "output": str(n)}]} for n in range(2)]
    (folder / "programs.jsonl").write_text("\n".join(map(json.dumps, programs)))
    (folder / "free.jsonl").write_text('{"question": "say 1"}\n{"question": "say 2"}')
    return folder


def settings_of(task, folder, tiny_data):
    common = SMALL | {"model": folder / "model", "patterns": folder / "patterns.toml"}
    if task == "images":
        if not (folder / "seeing").exists():
            seeing.save_model(folder / "seeing", "idefics3")
        return common | {"model": folder / "seeing", "data": seeing.save_problems(folder)}
    tasks = {
        "questions": {"data": tiny_data},
        "programs": {"data": folder / "programs.jsonl", "sandbox": "none"},
        "scores": {"data": folder / "free.jsonl", "reward": f"{GAMES}:score"},
        "environment": {"data": f"{GAMES}:Game"},
        "agent": {"data": tiny_data, "agent": f"{GAMES}:agent"},
    }
    return common | tasks[task]


@pytest.fixture(scope="module", params=["questions", "programs", "scores", "images", "environment", "agent"])
def task(request, folder, tiny_data):
    """The settings of a task, and its inputs, which all methods share."""
    settings = settings_of(request.param, folder, tiny_data) | {"keep_uniform": True, "micro_batch_tokens": 2048}
    with ExitStack() as stack:
        yield settings, read_inputs(resolve(TrainConfig, settings), Start(RunFolder(folder / "none")), stack)


@pytest.fixture(autouse=True)
def _last_step_is_wrong(monkeypatch):
    """A random verifier writes nothing that can be parsed."""

    def parse(text, steps):
        return Critique(("",) * steps, (True,) * (steps - 1) + (False,), False)

    monkeypatch.setattr(client, "parse_critique", parse)


def sampling_credit(group, context):
    continued = context.continuations([(response, response.turns[-1][0]) for response in group], 1)
    return [r.reward - rest.reward + r.potentials.mean() for r, [rest] in zip(group, continued, strict=True)]


@pytest.mark.parametrize("method", [*PRESETS, "function"])
def test_every_method_takes_a_step_on_every_task(task, method):
    settings, shared = task
    chosen = {"method": method, **QUICK.get(method, {})}
    if method == "function":
        chosen = {"method": sampling_credit, **QUICK["mrt"]}
    elif method == "distill":
        chosen["teacher"] = settings["model"]
    config = resolve(TrainConfig, settings, chosen)
    library = library_for(config, shared.problems)
    inputs = method_inputs(config, shared.sources["policy"], shared.env, library, shared.problems)
    trainer = build_trainer(config, inputs)

    for step in range(1, {"stride-feedback": 3, "tango": 2}.get(method, 1) + 1):
        result = trainer.step(step)
        rollouts = list(rollouts_of(result.groups))
        assert rollouts and all(r.reward is not None and np.isfinite(r.advantage).all() for r in rollouts)
        assert result.metrics["logprob_gap"] < 1e-4


@pytest.fixture
def train(folder, tiny_data, tmp_path):
    def run(task, name="run", **settings):
        everything = settings_of(task, folder, tiny_data) | {"steps": 1, "lr": 1e-3} | settings
        path = stridewise.train(out=tmp_path / name, settings=everything).folder
        return path, pq.read_table(path / "rollouts").to_pylist()

    return run


def words(tokens):
    return " ".join(tiny.WORDS[token] for token in tokens)


@pytest.mark.parametrize("kind", ["environment", "agent"])
def test_a_redirection_resumes_exactly_and_reads_the_critique_after_the_turns_that_it_keeps(train, kind, monkeypatch):
    monkeypatch.setattr(play, "GRACE_SECONDS", 60)  # An agent that misses its batch would change the rounding.
    feedback = {"method": "stride-feedback", **FEEDBACK}
    whole, records = train(kind, "whole", steps=3, **feedback)
    train(kind, "broken", steps=2, **feedback)
    assert_same_run(train(kind, "broken", steps=3, **feedback)[0], whole)

    redirected = [record for record in records if record["step"] == 3]
    assert {record["review"]["anchor"] for record in redirected} == {1, 2, 3}
    for record in redirected:
        anchor = record["review"]["anchor"]
        assert words(record["prompt"]).endswith(("3 3 3" if anchor == 3 else "2 2 2") + " </s> now")
        assert len(record["turn_rewards"]) == 3 - min(anchor, 2)
        if kind == "agent" and anchor > 1:
            assert words(record["prompt"]).startswith("<s> so ")


def test_no_reward_function_sees_the_critique_of_a_redirection(train):
    texts = []

    def reward(solution_str, **_):
        texts.append(solution_str)
        return 0.0

    _, records = train("environment", steps=3, method="stride-feedback", reward=reward, **FEEDBACK)
    assert records[-1]["review"]["anchor"] == 3 and len(texts) >= len(records)
    assert "<unk> 3 3 3" in words(records[-1]["prompt"])
    assert not any("<unk> 3 3 3" in text or "<unk> 2 2 2" in text for text in texts)


def test_a_casebook_of_an_earlier_release_loads(tmp_path):
    review = {"case": "4-0", "steps": ["So 1."], "ends": [3], "right": False, "solution": [9, 4, 2]}
    (tmp_path / "casebook.json").write_text(json.dumps({"counts": [1, 0], "failures": [review]}))
    casebook = Casebook()
    casebook.load(tmp_path)
    assert (casebook.failures[0].solution, casebook.failures[0].seed) == ((9, 4, 2), None)


@pytest.mark.parametrize("kind", ["environment", "agent"])
def test_a_hint_reaches_an_episodes_prompt_and_its_replays(train, kind):
    _, records = train(kind, method="vineppo", **QUICK["vineppo"], **{"ctrl_r.hint": "3 {phrase} 3"})
    assert all(words(record["prompt"]).endswith("? 3 so 3 </s> now") for record in records)


def test_a_credit_by_turn_is_the_same_live_replayed_and_on_arrays(train):
    run, records = train("agent", method=TO_GO, **{"credit_args.discount": 1})
    columns = {name: [record[name] for record in records] for name in ("tokens", "mask", "turn_rewards")}
    rewards, groups = ([record[name] for record in records] for name in ("reward", "group"))
    on_arrays = stridewise.advantages(
        TO_GO, rewards=rewards, groups=groups, settings={"credit_args.discount": 1}, **columns
    )
    for record, replayed, applied in zip(records, stridewise.credit(run), on_arrays, strict=True):
        to_go = [np.cumsum(r["turn_rewards"][::-1])[::-1] for r in records if r["group"] == record["group"]]
        mask = np.array(record["mask"])
        turn = np.cumsum(np.diff(mask.astype(int), prepend=0) == 1) - 1
        expected = mask * (np.cumsum(record["turn_rewards"][::-1])[::-1] - np.mean(to_go))[turn]
        for found in (record["advantage"], replayed.advantage, applied):
            np.testing.assert_allclose(found, expected, atol=1e-5)

    with pytest.raises(stridewise.InputError, match="Give 3, one for each turn"):
        stridewise.advantages(TO_GO, rewards=rewards, groups=groups, **columns | {"turn_rewards": [[1]] * 4})


def test_rollout_potentials_are_stored_and_replayed(train):
    run, records = train("environment", method="shape", **QUICK["shape"])
    assert [record["last_potential"] for record in records] == [record["reward"] for record in records]
    for credited, record in zip(stridewise.credit(run), records, strict=True):
        np.testing.assert_allclose(credited.advantage, record["advantage"], atol=1e-4)


def test_an_episode_is_retried_twice_at_inference(folder, tiny_data):
    settings = {name: value for name, value in FEEDBACK.items() if name.endswith(("prompt", "mend", "branch"))}
    settings |= {"agent": f"{GAMES}:agent", "reward_threshold": 24, "retries": 2, "max_new_tokens": 3}
    model = folder / "model"
    [result] = stridewise.evaluate(model=model, verifier=model, data=tiny_data, limit=4, settings=settings)
    assert result.retrial.retried == 1 and result.retrial.votes > 2 and 0 < result.retrial.majority < 1


def test_a_verifier_that_cannot_see_is_refused_before_a_step(train, folder, tmp_path):
    with pytest.raises(stridewise.InputError, match="Give a verifier that takes images"):
        train("images", method="tango", verifier=folder / "model")
    assert not (tmp_path / "run").exists()
