"""Score stored episodes again, to find any change in how responses are scored since they were stored.

That notices an edited environment, or a changed file that a reward reads, without knowing what either depends on.
"""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from stridewise.core.arrays import Tokens, as_tokens
from stridewise.core.problems import Problem
from stridewise.core.protocols import Attempt, Env, Reply, Tokenizer
from stridewise.core.rollouts import Episode, Group, NewRow, Rollout
from stridewise.core.seeds import derive
from stridewise.core.verdicts import Reason, TrainerState, Verdict
from stridewise.trainer.rollout import LiveEnv, live_env
from stridewise.utils import files

TRAINING = "training"
HELD_OUT = "held_out"
"""The two kinds of batch, of each of which a run stores one."""
CHANGES_PER_DISAGREEMENT = 3
"""Scoring may be random. A change needs more than this many episodes for each on which two new scorings disagree."""


@dataclass(frozen=True)
class ScoredBatch:
    """Groups that were scored together, with everything that their scores may depend on."""

    groups: Sequence[Group]
    seeds: Sequence[int]
    trainer_state: TrainerState

    def save(self, file: Path, problems: Sequence[Problem]) -> None:
        """Store the batch. A group's problem is stored as its place in `problems`."""
        places = {id(problem): place for place, problem in enumerate(problems)}
        groups = [
            {
                "place": places[id(group.problem)],
                "key": _key(group.problem),
                "prompt": group.prompt.tolist(),
                "rollouts": [_stored(rollout) for rollout in group.rollouts],
            }
            for group in self.groups
        ]
        record = {"groups": groups, "seeds": list(self.seeds), "trainer_state": asdict(self.trainer_state)}
        files.write_lines(file, [record])

    @classmethod
    def load(cls, file: Path, problems: Sequence[Problem]) -> "ScoredBatch | None":
        """Return the stored batch, or None if there is none for these problems."""
        for record in files.read_lines(file):
            groups = []
            for group in record["groups"]:
                if group["place"] >= len(problems) or _key(problems[group["place"]]) != group["key"]:
                    return None
                rollouts = tuple(_restored(rollout) for rollout in group["rollouts"])
                groups.append(Group(problems[group["place"]], as_tokens(group["prompt"]), rollouts))
            return cls(groups, record["seeds"], TrainerState(**record["trainer_state"]))
        return None


@dataclass(frozen=True)
class _Outcome:
    """What an episode's replay led to."""

    reward: float | None = None
    departure: str = ""
    """Where the environment did not answer as it did before, if anywhere."""

    def differs_from(self, other: "_Outcome") -> bool:
        if self.departure or other.departure:
            return self.departure != other.departure
        if self.reward is None or other.reward is None:
            return False  # A failure says nothing about the scoring.
        return not math.isclose(self.reward, other.reward, rel_tol=1e-3, abs_tol=1e-6)


def changed_scoring(batch: ScoredBatch | None, env: Env, tokenizer: Tokenizer) -> str | None:
    """Say how the batch scores otherwise now, in words for a message. Return None if it scores as it did."""
    if not (batch and batch.groups):
        return None
    stored = {episode: _outcome_of(rollout.verdict) for episode, rollout in _episodes(batch)}
    first = _score(batch, env, tokenizer)
    changed = [episode for episode in first if first[episode].differs_from(stored[episode])]
    if not changed:
        return None
    second = _score(batch, env, tokenizer)
    unstable = {episode for episode in first if first[episode].differs_from(second.get(episode, _Outcome()))}
    changed = [episode for episode in changed if episode not in unstable]
    if len(changed) <= CHANGES_PER_DISAGREEMENT * len(unstable):
        return None
    episode = changed[0]
    example = first[episode].departure or f"the reward was {stored[episode].reward:g} and is {first[episode].reward:g}"
    problem = batch.groups[episode[0]].problem
    return f"{len(changed)} of {len(stored)} stored responses now score otherwise (in {problem.id}, {example})"


def _score(batch: ScoredBatch, env: Env, tokenizer: Tokenizer) -> dict[Episode, _Outcome]:
    if live := live_env(env, batch.groups[0].problem):
        return _replay(batch, live, tokenizer)
    # An environment with no state judges a whole episode at once, so no tool runs again.
    attempts = [
        _attempt(batch, episode, rollout, tokenizer)
        for episode, rollout in _episodes(batch)
        if not (rollout.cut_off and env.has_turns(batch.groups[episode[0]].problem))
    ]
    replies = env.respond(attempts) if attempts else []
    return {attempt.episode: _outcome_of(reply) for attempt, reply in zip(attempts, replies, strict=True)}


def _replay(batch: ScoredBatch, env: LiveEnv, tokenizer: Tokenizer) -> dict[Episode, _Outcome]:
    """Reset each episode as before, repeat its turns, and compare each observation with the stored one."""
    size = len(batch.groups[0].rollouts)
    problems = [group.problem for group in batch.groups[: max(1, env.at_once // size)]]
    openings = env.begin(problems, batch.seeds[: len(problems)], size)
    rollouts = {episode: r for episode, r in _episodes(batch) if r.turns and episode[0] < len(problems)}
    replies: dict[Episode, Reply] = {(group, member): openings[group][member] for group, member in rollouts}
    outcomes: dict[Episode, _Outcome] = {}
    turn = 0
    while replies:
        attempts = []
        for episode, reply in replies.items():
            rollout = rollouts[episode]
            if turn == rollout.turns and (isinstance(reply, Verdict) or rollout.cut_off):
                outcomes[episode] = _outcome_of(reply)
            elif isinstance(reply, Verdict) and reply.reward is None:
                outcomes[episode] = _Outcome()
            elif turn < rollout.turns and _is_observation(reply, batch.groups[episode[0]].prompt, rollout, turn):
                attempts.append(_attempt(batch, episode, rollout.part(0, rollout.turn_spans[turn][1]), tokenizer))
            elif _outcome_of(rollout.verdict).reward is not None:
                answer = _in_words(reply, tokenizer)
                outcomes[episode] = _Outcome(departure=f"after {turn} turns the environment now {answer}")
        answers = env.respond(attempts) if attempts else []
        replies = {attempt.episode: answer for attempt, answer in zip(attempts, answers, strict=True)}
        turn += 1
    return outcomes


def _is_observation(reply: Reply, prompt: Tokens, rollout: Rollout, turn: int) -> bool:
    """Return whether the reply is what the policy saw before this turn of the rollout."""
    if isinstance(reply, Verdict):
        return False
    spans = rollout.turn_spans
    start = spans[turn - 1][1] if turn else 0
    seen = rollout.tokens[start : spans[turn][0]]
    if isinstance(reply, NewRow):
        return start in rollout.row_starts and np.array_equal(reply.tokens, seen)
    return start not in rollout.row_starts and np.array_equal(reply, seen if turn else np.concatenate([prompt, seen]))


def _in_words(reply: Reply, tokenizer: Tokenizer) -> str:
    if isinstance(reply, Verdict):
        return "ends the episode"
    if isinstance(reply, NewRow):
        return f"rewrites the context to end in {tokenizer.decode(reply.tokens)[-80:]!r}"
    return f"says {tokenizer.decode(reply)[-80:]!r}"


def _episodes(batch: ScoredBatch) -> Iterator[tuple[Episode, Rollout]]:
    for place, group in enumerate(batch.groups):
        for member, rollout in enumerate(group.rollouts):
            yield (place, member), rollout


def _attempt(batch: ScoredBatch, episode: Episode, rollout: Rollout, tokenizer: Tokenizer) -> Attempt:
    group = batch.groups[episode[0]]
    rollout = replace(rollout, text=tokenizer.decode(rollout.tokens), verdict=None)
    return Attempt(episode, group.problem, group.prompt, rollout, batch.trainer_state)


def _outcome_of(reply: Reply | Future[Reply] | None) -> _Outcome:
    """A time-out depends on the machine's load, so its reward is not compared."""
    if isinstance(reply, Verdict) and reply.reason is not Reason.TIME_OUT:
        return _Outcome(reply.reward)
    return _Outcome()


def _key(problem: Problem) -> int:
    return derive(problem.question, problem.answer)


def _stored(rollout: Rollout) -> dict[str, Any]:
    reward = _outcome_of(rollout.verdict).reward
    return {
        "tokens": rollout.tokens.tolist(),
        "turns": rollout.turn_spans,
        "row_starts": rollout.row_starts,
        "cut_off": rollout.cut_off,
        "reward": reward,
    }


def _restored(stored: dict[str, Any]) -> Rollout:
    mask = np.zeros(len(stored["tokens"]), bool)
    for start, stop in stored["turns"]:
        mask[start:stop] = True
    rollout = Rollout.unsampled(as_tokens(stored["tokens"]), mask, tuple(stored.get("row_starts", ())))
    return replace(rollout, cut_off=stored["cut_off"], verdict=Verdict(Reason.SCORED, stored["reward"]))
