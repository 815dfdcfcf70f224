import asyncio
import difflib
import json
import random
import runpy
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tiny
import tooling
from scripted import Script, assert_every_turn_goes_on_as_it_did, continued, played, problems_of
from tooling import call, tool_env

import stridewise
from stridewise.core.rollouts import rollouts_of
from stridewise.utils.errors import InputError

EXAMPLES = Path(__file__).parents[3] / "examples"
ASK = [{"role": "user", "content": "Count. "}]


class Counter:
    def reset(self, start=0, **record):
        self.total = start
        self.record = record
        return f"It is {start}."

    def add(self, amount: int) -> int:
        """Add to the count.

        Args:
            amount: How much.
        """
        if amount < 0:
            raise ValueError("It only goes up.")
        self.total += amount
        return self.total

    async def look(self) -> dict:
        """Look at the count."""
        await asyncio.sleep(0)
        return {"total": self.total}

    def get_reward(self):
        return self.total / 10

    def _hidden(self):
        raise AssertionError


class Dice:
    """Draws from both global generators, in plain and async methods."""

    rolls = 0

    def reset(self, **record):
        self.total = 0.0
        return f"Lucky: {random.random()}"

    def roll(self) -> float:
        """Roll."""
        Dice.rolls += 1
        self.total += random.random() + np.random.random()
        return self.total

    async def toss(self) -> float:
        """Toss."""
        for _ in range(2):
            await asyncio.sleep(0)
            self.total += random.random()
        return self.total

    async def get_reward(self):
        return self.total


class SavedDice(Dice):
    def _snapshot(self):
        return self.total

    def _restore(self, state):
        self.total = state


def echo(text: str) -> str:
    """Repeat a text.

    Args:
        text: The text.
    """
    return text


def play(turns, data, count=1, tokenizer=None, **settings):
    with tool_env(tokenizer or tooling.tokenizer("qwen2_5"), **settings) as env:
        return played(env, problems_of(data, **settings), turns, count)


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """A model with Qwen's template, which tries a code in about half of its turns, and soon ends each."""
    import torch
    from transformers import AutoModelForCausalLM

    pytest.importorskip("trl")
    hf = tooling.tokenizer.__wrapped__("qwen2_5").hf
    calls = [call("try_code", code=code) for code in ("11", "123")]
    hf.add_tokens(calls)
    hf.pad_token = hf.eos_token
    folder = tmp_path_factory.mktemp("caller")
    ids = {"bos_token_id": None, "eos_token_id": hf.eos_token_id, "pad_token_id": hf.eos_token_id}
    tiny.save_model(folder, vocab_size=len(hf), num_hidden_layers=1, max_position_embeddings=4096, **ids)
    model = AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():  # The first hidden unit is constant, and so acts as a bias of the output layer.
        model.model.embed_tokens.weight[:, 0] = 10.0
        model.lm_head.weight[:, 0] = 0.0
        model.lm_head.weight[hf.eos_token_id, 0] = 2.6
        model.lm_head.weight[hf.convert_tokens_to_ids(calls), 0] = 2.45
    model.save_pretrained(folder)
    hf.save_pretrained(folder)
    return folder


def test_the_model_and_the_reward_functions_get_what_they_get_under_trl(caller, tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    turns = [call("add", amount=2) + "\n" + call("look"), call("add", amount=-1), call("_hidden"), call("add", by=1)]
    turns += [call("echo", text="so"), "Done."]
    rows = [{"prompt": [{"role": "system", "content": "Be brief."}, *ASK], "start": 3, "note": "a"}]
    tokenizer = tooling.tokenizer("qwen2_5")
    script = Script(tokenizer, turns)
    seen = []
    first_prompts = []

    def reward(prompts, completions, completion_ids, environments, start, **kwargs):
        results = [message for message in completions[0] if message["role"] == "tool"]
        seen.append((prompts[0], results, completions[0][-1], completion_ids[0], vars(environments[0]), start[0]))
        return [0.25] * len(prompts)

    class Scripted(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *arguments, **options):
            first_prompts.append(prompt_ids[0])
            return [script.turn_after(prompt).tolist() for prompt in prompt_ids], None, None

    size = {"max_steps": 1, "per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 2000}
    config = GRPOConfig(tmp_path, bf16=False, save_strategy="no", logging_steps=1, **size)
    given = {"tools": [echo], "environment_factory": Counter}
    trainer = Scripted(str(caller), reward, config, Dataset.from_list(rows), **given)
    trainer.train()
    [group] = play(turns, rows, reward=reward, **given)

    theirs, ours = seen
    assert ours == theirs
    assert group.prompt.tolist() == first_prompts[0]
    [episode] = group.rollouts
    logged = trainer.state.log_history[0]
    assert (episode.reward, episode.verdict.metrics["reward/Counter"]) == (logged["reward"], 0.5)
    assert episode.verdict.turn_rewards == (0, 0, 0, 0, 0, 0.75)
    assert [episode.verdict.metrics[f"tools/{name}"] for name in ("calls", "exceptions", "unknown")] == [6, 2, 1]


def test_a_game_for_trl_and_its_port_differ_in_ten_lines_and_both_run(caller, tmp_path, monkeypatch):
    scripts = [EXAMPLES / "game_trl.py", EXAMPLES / "game_ported.py"]
    changed = difflib.ndiff(*(script.read_text().splitlines() for script in scripts))
    changed = [line[0] + line[2:] for line in changed if line[0] in "+-"]
    assert len(changed) <= 10
    for script in scripts:
        monkeypatch.setattr(sys, "argv", [str(script), str(caller), str(tmp_path / script.stem)])
        runpy.run_path(str(script), run_name="__main__")
    assert (tmp_path / "game_trl" / "checkpoint-2").is_dir()
    steps = [json.loads(line) for line in (tmp_path / "game_ported" / "metrics.jsonl").read_text().splitlines()]
    assert all(step["tools/calls/try_code"] > 0 and step["missing_rewards"] == 0 for step in steps)
    assert all(step["accuracy"] == step["reward/Lock"] for step in steps)
    assert any(step["grad_norm"] > 0 for step in steps)
    runpy.run_path(str(scripts[1]), run_name="__main__")  # Resuming replays the stored episodes, and finds no change.


@pytest.mark.parametrize(("factory", "rolls"), [(Dice, 6), (SavedDice, 2)])
def test_episodes_that_interleave_repeat_themselves_and_leave_the_scripts_generator_alone(factory, rolls):
    turns = [call("roll"), call("toss"), call("roll"), call("roll"), "Done."]
    problems = problems_of("environment_factory", environment_factory=factory)[:3]
    before = random.getstate()
    with tool_env(tooling.tokenizer("qwen2_5"), environment_factory=factory) as env:
        groups = played(env, problems, turns, count=2, keep=True)
        assert all(group.uniform for group in groups)
        assert len({rollout.reward for rollout in rollouts_of(groups)}) == 3
        assert_every_turn_goes_on_as_it_did(env, groups[1], turns)
        Dice.rolls = 0
        continued(env, groups[1], 3, turns)
    assert Dice.rolls == rolls
    assert random.getstate() == before


def test_a_class_that_does_not_repeat_itself_is_refused_with_the_turn():
    class Forgetful(Counter):
        def reset(self, **record):
            self.total = getattr(self, "total", 0)

    turns = [call("add", amount=1), "Done."]
    with tool_env(tooling.tokenizer("qwen2_5"), environment_factory=Forgetful) as env:
        [group] = played(env, problems_of([{"prompt": ASK}], environment_factory=Forgetful), turns)
        with pytest.raises(InputError, match=r"does not repeat itself.*after turn 1"):
            continued(env, group, 1, turns)


def test_a_column_chooses_among_factories_and_instances_are_reused():
    made = []

    def counter(scale):
        made.append(Counter())
        return made[-1]

    factories = {"Count": partial(counter, 2), "dice": lambda: Dice()}
    rows = [{"environment": "Count", "start": 4}, {"environment": "dice", "start": 0}] * 2
    groups = play([call("add", amount=1), "Done."], rows, 2, environment_factory=factories, world_episodes=2)
    assert [group.rewards.tolist() for group in groups] == [[0.5, 0.5], [0, 0]] * 2
    assert [counter.record for counter in made] == [{}, {}]
    prompts = [tooling.tokenizer("qwen2_5").decode(group.prompt) for group in groups]
    assert [('"add"' in prompt, '"roll"' in prompt) for prompt in prompts[:2]] == [(True, False), (False, True)]
    assert [group.problem.subject for group in groups[:2]] == ["Count", "dice"]


def test_records_that_differ_in_any_column_are_other_problems():
    rows = [{"prompt": ASK, "key": "first"}, {"prompt": ASK, "key": "second"}, {"prompt": ASK, "key": "first"}]
    first, second, again = (problem.question for problem in problems_of(rows, environment_factory=Counter))
    assert first == again != second and "first" not in first


def test_a_set_of_a_mixture_keeps_its_own_grading():
    [problem] = problems_of([{"prompt": ASK, "start": 5}], environment_factory=Counter)
    problems = [problem, replace(problem, own_grading={"reward_threshold": 0.5})]
    with tool_env(tooling.tokenizer("qwen2_5"), environment_factory=Counter) as env:
        assert [episode.correct for episode in rollouts_of(played(env, problems, ["Done."]))] == [None, True]


def test_a_failure_costs_only_its_episode(capfd):
    class Moody(Counter):
        def reset(self, mood, **record):
            self.mood = mood
            self.total = 0
            return {"raise": lambda: 1 / 0, "number": lambda: 5}.get(mood, lambda: [{"type": "text", "text": "Go"}])()

        def add(self, amount: int):
            """Add.

            Args:
                amount: How much.
            """
            if self.mood == "exit":
                sys.exit(1)
            time.sleep(99 if self.mood == "hang" else 0)
            return [{"type": "image", "image": None}] if self.mood == "image" else "ok"

        async def look(self):
            """Look."""
            await asyncio.sleep(99 if self.mood == "wait" else 0)

        def get_reward(self):
            return {"nan": float("nan"), "text": "1"}.get(self.mood, 1)

    causes = {"raise": "ZeroDivisionError at line", "number": "must be a string", "exit": "SystemExit"}
    causes |= {"hang": "world_seconds", "wait": "world_seconds", "image": "image", "nan": "finite", "text": "finite"}
    rows = [{"mood": mood} for mood in ("sound", *causes)]
    turns = [call("add", amount=1), call("look"), "Done."]
    sound, *failed = rollouts_of(play(turns, rows, environment_factory=Moody, world_seconds=1))
    assert (sound.reward, sound.correct, sound.verdict.inferred) == (1, True, True)
    for episode, cause in zip(failed, causes.values(), strict=True):
        assert episode.reward is None and cause in episode.verdict.detail
    assert "counted and left out" in capfd.readouterr().err


def test_an_unfinished_episode_keeps_its_reward():
    turns = [call("add", amount=1)] * 20
    [limited] = rollouts_of(play(turns, [{"prompt": ASK}], environment_factory=Counter, max_turns=12))
    assert (limited.turns, limited.reward, limited.verdict.detail) == (12, 1.2, "out of turns")
    [full] = rollouts_of(
        play(turns, [{"prompt": ASK}], tokenizer=tooling.tokenizer("qwen2_5", 1500), environment_factory=Counter)
    )
    assert full.cut_off and full.reward == full.turns / 10 > 0


def test_the_grader_reads_the_last_turn_if_it_is_named():
    rows = [{"question": "How many?", "answer": answer, "start": 1} for answer in ("3", "4")]
    groups = play([call("add", amount=2), "It is 3."], rows, environment_factory=Counter, reward="grader")
    assert [(r.reward, r.correct) for r in rollouts_of(groups)] == [(1.3, True), (0.3, False)]


def test_a_run_needs_no_data_and_without_an_accuracy_keeps_the_best_reward(caller, tmp_path):
    class Tries:
        def reset(self, **record):
            self.tries = 0
            return "Go."

        def try_code(self, code: str):
            """Try.

            Args:
                code: A code.
            """
            self.tries += 1

        def get_reward(self):
            return 2 + self.tries

    given = {"model": caller, "environment_factory": Tries, "max_new_tokens": 4}
    settings = {"max_turns": 2, "eval_limit": 2}
    size = {"steps": 1, "prompts": 1, "group_size": 2, "eval_data": "environment_factory", "keep_best": True}
    run = stridewise.train(out=tmp_path / "run", settings=settings, **size, **given)
    assert run.after.accuracy is None and run.after.held_out and run.after.score == run.after.reward >= 2
    [result] = stridewise.evaluate(limit=2, settings={"max_turns": 2, "reward_threshold": 2}, **given)
    assert result.accuracy == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"environment_factory": Dice()}, "not an instance"),
        ({"environment_factory": dict}, "no method 'reset'"),
        ({"environment_factory": lambda size: None}, "failed: TypeError"),
        ({"environment_factory": type("Mute", (), {"reset": Dice.reset})}, "Nothing rewards"),
        ({"environment_factory": type("Loud", (Dice,), {"echo": Dice.roll}), "tools": echo}, "the name echo"),
        ({"environment_factory": type("Vague", (Dice,), {"close": lambda self: None})}, "cannot be described"),
        ({"environment_factory": {"dice": Dice}}, "names no environment_factory"),
    ],
)
def test_a_class_that_cannot_serve_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        play(["Done."], [{"prompt": ASK}], **settings)
