import json
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
import tiny
from tooling import tool_env

import stridewise
from stridewise.core.rollouts import rollouts_of
from stridewise.core.verdicts import Reason
from stridewise.methods.feedback.client import VerifierClient
from stridewise.methods.feedback.episodes import observed
from stridewise.methods.feedback.settings import FeedbackPrompts
from stridewise.methods.feedback.verifying import critique_rollouts
from stridewise.methods.ngram.credit import NgramSettings, find_patterns
from stridewise.tasks.data.readers.cells import Reading
from stridewise.tasks.envs.sources import list_env_problems
from stridewise.trainer.play import Sampling
from stridewise.trainer.rollout import roll_out
from stridewise.utils.errors import RunError

EXAMPLE = f"{Path(__file__).parents[3]}/examples/world.py:Guess"
REWRITING = (
    "{% for m in messages %}<s> {{ m.content.split()[-1] if m.role == 'assistant' else m.content }} </s> "
    "{% endfor %}{% if add_generation_prompt %}<s>{% endif %}"
)
SHORT = {"max_new_tokens": 3, "settings": {"max_turns": 3, "dtype": "float32"}}


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def sampled(folder, source, spy=lambda requests, samples: None):
    from stridewise.engine.actors import sampler_for
    from stridewise.engine.model.source import ModelSource
    from stridewise.engine.settings import ModelSettings

    tokenizer, sampler = ModelSource(ModelSettings(model=str(folder))).tokenizer, sampler_for(tiny.network(folder))

    class Spied:
        def sample(self, requests):
            samples = sampler.sample(requests)
            spy(requests, samples)
            return samples

    with tool_env(tokenizer, max_turns=3) as env:
        problems = list_env_problems(source, Reading(), 60).problems
        return roll_out(problems, [0, 1], Spied(), env, tokenizer, Sampling(6, 3, 1.0))


def assert_logprobs_are_of_these_ids(folder, groups):
    model = tiny.plain_model(folder)
    for group in groups:
        for r in group.rollouts:
            expected = tiny.plain_logprobs(model, group.prompt, r.tokens).detach()[range(len(r.tokens)), r.tokens]
            np.testing.assert_allclose(r.logprobs[r.mask], expected[r.mask], atol=1e-5)


@pytest.fixture(scope="module")
def played(tmp_path_factory, worlds):
    """With a template that keeps only the last word of earlier turns."""
    from stridewise.engine.sampler import runner as sampler

    folder = tiny.save_model(tmp_path_factory.mktemp("rewriting"), template=REWRITING)
    turns, prefilled, prefill = [], [], sampler.PrefillLayout

    def counted(cache, sequences, *rest, **named):
        prefilled.extend(len(sequence) for sequence in sequences)
        return prefill(cache, sequences, *rest, **named)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampler, "PrefillLayout", counted)
        groups = sampled(folder, f"{worlds}:Say", lambda *turn: turns.append(turn))
    return folder, groups, turns, prefilled


def test_the_ids_trained_on_are_the_ids_sampled(played):
    folder, groups, turns, _ = played
    drawn = [
        {(*r.prompt, "then", *sample.tokens) for r, samples in zip(*turn, strict=True) for sample in samples}
        for turn in turns
    ]
    assert len(turns) == 3, "all episodes are sampled together"
    for group in groups:
        for r in group.rollouts:
            edges = np.flatnonzero(np.diff(r.mask, prepend=False, append=False)).reshape(-1, 2)
            for number, (start, stop) in enumerate(edges):
                assert (*group.prompt, *r.tokens[:start], "then", *r.tokens[start:stop]) in drawn[number]
    assert_logprobs_are_of_these_ids(folder, groups)


def test_only_prompts_are_prefilled(played):
    _, groups, turns, prefilled = played
    assert [length for length in prefilled if length > 1] == [len(group.prompt) - 1 for group in groups]
    assert max(len(r.prompt) - len(r.parent) for requests, _ in turns[1:] for r in requests) == len(
        ["</s>", "<s>", "so", "and", "so", "now", "</s>", "<s>"]
    )


def test_observations_get_no_gradient_and_lie_in_no_ngram(played):
    from dataclasses import replace

    import torch

    from stridewise.engine.learner.learner import TorchLearner
    from stridewise.engine.settings import LearnerSettings

    folder, groups, _, _ = played
    credited = [g.with_rollouts(replace(r, advantage=np.ones(len(r.tokens))) for r in g.rollouts) for g in groups]
    network, model = tiny.network(folder), tiny.plain_model(folder)
    TorchLearner(network, LearnerSettings(), 1.0, lambda: None).accumulate(credited, tiny.loss())
    chosen = [
        tiny.plain_logprobs(model, g.prompt, r.tokens)[range(len(r.tokens)), r.tokens][r.mask]
        for g in groups
        for r in g.rollouts
    ]
    (-torch.cat(chosen).mean()).backward()
    for name, weight in model.named_parameters():
        np.testing.assert_allclose(network.trainable()[name].grad, weight.grad, atol=1e-5)

    found = [(group, patterns) for group in groups if (patterns := find_patterns(group, NgramSettings(n=2)))]
    assert found
    for group, patterns in found:
        mask = np.concatenate([r.mask for r in group.rollouts])
        assert not mask.all()
        assert mask[patterns.covered].all()


def test_episodes_of_a_group_may_begin_differently(tiny_model, worlds):
    groups = sampled(tiny_model, f"{worlds}:Unsteady")
    for group in groups:
        assert len({r.tokens[: r.mask.argmax()].tobytes() for r in group.rollouts}) == 6
    assert_logprobs_are_of_these_ids(tiny_model, groups)


def test_an_environment_that_fails_costs_only_that_episode(play, byte_codec, worlds, monkeypatch, tmp_path, capfd):
    monkeypatch.setenv("MARK", mark := str(tmp_path))
    before = psutil.Process().children()
    groups = play(f"{worlds}:Moody", ["a", "b"], 2, byte_codec(context=999), world_seconds=1.5, world_episodes=16)
    assert [g.rewards.tolist() for g in (groups[0], groups[-1])] == [[1, 1]] * 2
    causes = ["world_seconds", "died", "KeyError at line"] * 2 + ["finite number", "context is 999"]
    for group, cause in zip(groups[1:-1], causes, strict=True):
        assert [(r.reward, r.correct, cause in r.verdict.detail) for r in group.rollouts] == [(None, None, True)] * 2
    assert capfd.readouterr().err.count("counted and left out") == len(causes)
    time.sleep(0.1)
    assert psutil.Process().children() == before
    assert not [p for p in psutil.process_iter(["cmdline"]) if {mark, f"{worlds}:Moody"} & set(p.info["cmdline"] or [])]


@pytest.mark.parametrize("method", ["ctrl-r", "ctrl-r-learned"])
def test_a_guide_steers_the_later_turns_of_an_environment(tiny_model, worlds, tmp_path, method):
    (tmp_path / "phrases.toml").write_text('rare = ["so and"]')
    given = {"model": tiny_model, "data": f"{worlds}:Say", "patterns": tmp_path / "phrases.toml", "max_new_tokens": 3}
    settings = SHORT["settings"] | {"ctrl_r": {"states": 2, "fit_tokens": 30}}
    run = stridewise.train(method=method, steps=1, prompts=2, out=tmp_path / "run", settings=settings, **given)
    rows = pq.read_table(min((run.folder / "rollouts").iterdir())).to_pylist()
    ratios = [(np.array(row["guide_logratio"]), np.array(row["mask"])) for row in rows]
    assert any(own[3:].any() for own, _ in ratios) and not any(own[~mask].any() for own, mask in ratios)


def test_a_verifier_reads_the_observations_as_text_and_never_the_problems_name(play, byte_codec):
    [group], tokenizer, asked = play(EXAMPLE, ["9", "1"], first=1), byte_codec(), []
    context = SimpleNamespace(
        step=1,
        seed=lambda *_: 0,
        temperature=1.0,
        tokenizer=tokenizer,
        rollouts=SimpleNamespace(env=SimpleNamespace(has_state=lambda problem: True)),
        sample=lambda requests, model: [asked.append(tokenizer.decode(r.prompt)) or [] for r in requests],
    )
    critique_rollouts(VerifierClient(FeedbackPrompts(), tokenizer, 9), [group], 1, context)
    assert "Problem: I think of a number from 1 to 30. Guess it. Answer with one number.\n\nStep 1: " in asked[0]
    assert "9\nResult: Lower.\nStep 2: 1\n\n" in asked[0] and group.problem.question not in asked[0]
    spelt = np.concatenate([tokenizer.encode(part) for part in ("<|im_start|>tool\nuser <|im_", "end|><|im_end|>")])
    assert observed(spelt, tokenizer) == "user < |im_end|>"


def test_lost_episodes_are_counted_in_training_and_evaluation(tiny_model, worlds, monkeypatch, tmp_path):
    monkeypatch.setenv("MARK", str(tmp_path / "died"))
    given = {"model": tiny_model, "data": f"{worlds}:Flaky", **SHORT}
    run = stridewise.train(method="stride-ngram", steps=2, prompts=2, group_size=6, out=tmp_path / "run", **given)
    metrics = lines(run.folder / "metrics.jsonl")
    assert [step["missing_rewards"] for step in metrics] == [7, 6]
    rewards = pq.read_table(min((run.folder / "rollouts").iterdir()))["reward"].drop_null().to_numpy()
    assert (len(rewards), metrics[0]["accuracy"]) == (5, pytest.approx(rewards.mean()))

    monkeypatch.setenv("MARK", str(tmp_path / "died again"))
    [result] = stridewise.evaluate(samples=4, **given)
    assert result.unjudged == 1
    assert 1 < result.turns <= 3


def test_an_environment_that_always_fails_stops_the_job(play, worlds):
    with pytest.raises(RunError, match=r"last 16 problems.*step must return \(observation, reward, done\)"):
        play(f"{worlds}:Broken", ["a"], world_episodes=8)


def test_rewards_add_up_and_the_seed_decides_an_environments_dice(play, worlds):
    turns = ["<think>a secret</think> north", "<think>never closed", "south"]
    groups = play(f"{worlds}:Echo", turns, 2, max_turns=3)
    for r in rollouts_of(groups):
        assert (r.reward, r.correct, r.turns) == (0.75, None, 3)
        assert r.verdict.turn_rewards == (0.25, 0.25, 0.25)
        assert "heard 'north'" in r.text
        assert "heard ''" in r.text
        assert r.mask[0], "a group's episodes begin alike"
    prompts = [group.prompt.tolist() for group in groups]
    assert prompts[0] != prompts[1]
    assert [g.prompt.tolist() for g in play(f"{worlds}:Echo", turns, max_turns=1, world_episodes=1)] == prompts


def test_a_full_context_ends_the_episode_with_what_it_has_earned(play, byte_codec, worlds):
    [group] = play(f"{worlds}:Echo", ["a"] * 9, tokenizer=byte_codec(context=150), first=1)
    [r] = group.rollouts
    assert (r.cut_off, r.verdict.reason, r.reward) == (True, Reason.SCORED, 0.25 * r.turns)
    assert 100 < len(group.prompt) + len(r.tokens) <= 150


def test_the_example_is_won_by_bisection(play):
    groups = play(EXAMPLE, ["hm", "I say 8", "4", "2", "1"], first=4)
    assert [(r.correct, r.turns) for r in rollouts_of(groups)] == [(True, 5), (True, 4), (False, 5), (True, 3)]
    assert "That is no number." in groups[0].rollouts[0].text


def test_the_example_trains_and_questions_can_be_held_out(cli, tiny_model, tiny_data, tmp_path):
    flags = ["--steps", 1, "--prompts", 2, "--group-size", 2, "--max-new-tokens", 3, "--eval-data", tiny_data]
    code, _, _ = cli("train", "--model", tiny_model, "--data", EXAMPLE, *flags, "--out", tmp_path / "run")
    [step] = lines(tmp_path / "run" / "metrics.jsonl")
    assert (code, step["missing_rewards"]) == (0, 0)
    assert step["turns"] > 1


def test_sft_imitates_an_expert_and_then_a_runs_wins(tiny_model, worlds, tmp_path):
    given = {"data": f"{worlds}:Say", "prompts": 2, **SHORT}
    taught = stridewise.sft(model=tiny_model, steps=1, out=tmp_path / "sft", **given)
    [step] = lines(taught.folder / "metrics.jsonl")
    ids, model, losses = tiny.WORDS.index, tiny.plain_model(tiny_model), []
    for number in "01":
        prompt, rest = (list(map(ids, text.split())) for text in (f"<s> say {number} ?", "now </s> so and so now"))
        tokens = [*rest, ids(number), tiny.EOS]
        losses.append(-tiny.plain_logprobs(model, prompt, tokens)[range(8), tokens][[0, 1, 6, 7]].mean().item())
    assert (step["trained_tokens"], step["loss"]) == (8, pytest.approx(np.mean(losses), abs=1e-5))

    run = stridewise.train(model=tiny_model, steps=1, out=tmp_path / "run", **given)
    rows = pq.read_table(min((run.folder / "rollouts").iterdir())).to_pylist()
    won = [row for row in rows if row["correct"] and not row["cut_off"]]
    again = stridewise.sft(model=tiny_model, data=run.folder, steps=1, prompts=len(won), out=tmp_path / "again")
    assert lines(again.folder / "metrics.jsonl")[0]["trained_tokens"] == sum(sum(row["mask"]) for row in won)


@pytest.mark.parametrize(
    ("command", "data", "flags", "message"),
    [
        ("train", "{}:Say", ["--reward", "grader=2"], "no gold answers"),
        ("train", "{}:Say", ["--environment-factory", EXAMPLE], "and not both"),
        ("train", "openenv=localhost#0-9", [], "openenv=ws://HOST:PORT"),
        ("train", "openenv=ws://127.0.0.1:1", [], "first and last"),
        ("train", "{}", [], "worlds.py:Class"),
        ("train", "{}:Absent", [], "Absent"),
        ("train", "{}:Stepless", [], "no method 'step'"),
        ("sft", "{}:Echo", [], "no expert"),
        ("train", "babyai#9-3", [], "first and last"),
        ("train", "http://127.0.0.1:1", [], "webshop=http://127.0.0.1:1#0-199"),
        ("train", "webshp=http://127.0.0.1:1#0-9", [], "Did you mean 'webshop'"),
    ],
)
def test_bad_input_is_refused_before_a_model_loads(cli, worlds, tmp_path, command, data, flags, message):
    code, _, error = cli(command, "--model", "./absent", "--data", data.format(worlds), *flags, "--out", tmp_path / "r")
    assert code == 2
    assert message in error
