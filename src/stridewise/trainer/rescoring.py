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

from stridewise.core.arrays import as_tokens
from stridewise.core.env import Attempt, Env, Episode, Reply
from stridewise.core.problems import Problem
from stridewise.core.protocols import Tokenizer
from stridewise.core.rollouts import Group, Rollout
from stridewise.core.verdicts import Reason, TrainerState, Verdict
from stridewise.runs.saved_groups import problem_key
from stridewise.trainer.play import batches_at_once, under_way
from stridewise.trainer.retracing import Departure, Recording, retrace
from stridewise.utils import files

TRAINING = "training"
HELD_OUT = "held_out"
"""The two kinds of batch, of each of which a run stores one."""
CHANGES_PER_DISAGREEMENT = 3
"""Scoring may be random. A change needs more than this many episodes for each on which two new scorings disagree."""
_Place = tuple[int, int]
"""The place of an episode's group in the batch, and its place in that group."""


@dataclass(frozen=True)
class ScoredBatch:
    """Groups that were scored together, with everything that their scores may depend on."""

    groups: Sequence[Group]
    trainer_state: TrainerState

    def save(self, file: Path, problems: Sequence[Problem]) -> None:
        """Store the batch. A group's problem is stored as its place in `problems`."""
        places = {id(problem): place for place, problem in enumerate(problems)}
        groups = [
            {
                "place": places[id(group.problem)],
                "key": problem_key(group.problem),
                "prompt": group.prompt.tolist(),
                "rollouts": [_stored(rollout) for rollout in group.rollouts],
            }
            for group in self.groups
        ]
        seeds = [group.seed for group in self.groups]
        record = {"groups": groups, "seeds": seeds, "trainer_state": asdict(self.trainer_state)}
        files.write_lines(file, [record])

    @classmethod
    def load(cls, file: Path, problems: Sequence[Problem]) -> "ScoredBatch | None":
        """Return the stored batch, or None if there is none for these problems."""
        for record in files.read_lines(file):
            groups = []
            for group, seed in zip(record["groups"], record["seeds"], strict=True):
                if group["place"] >= len(problems) or problem_key(problems[group["place"]]) != group["key"]:
                    return None
                rollouts = tuple(_restored(rollout) for rollout in group["rollouts"])
                groups.append(Group(problems[group["place"]], as_tokens(group["prompt"]), rollouts, seed))
            return cls(groups, TrainerState(**record["trainer_state"]))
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
    stored = {place: _outcome_of(rollout.verdict) for place, _, rollout in _episodes(batch.groups)}
    first = _score(batch, env, tokenizer)
    changed = [place for place in sorted(first) if first[place].differs_from(stored[place])]
    if not changed:
        return None
    second = _score(batch, env, tokenizer)
    unstable = {place for place in first if first[place].differs_from(second.get(place, _Outcome()))}
    changed = [place for place in changed if place not in unstable]
    if len(changed) <= CHANGES_PER_DISAGREEMENT * len(unstable):
        return None
    place = changed[0]
    example = first[place].departure or f"the reward was {stored[place].reward:g} and is {first[place].reward:g}"
    problem = batch.groups[place[0]].problem
    return f"{len(changed)} of {len(stored)} stored responses now score otherwise (in {problem.id}, {example})"


def _score(batch: ScoredBatch, env: Env, tokenizer: Tokenizer) -> dict[_Place, _Outcome]:
    return _judged_again(batch, env, tokenizer) | _played_again(batch, env, tokenizer)


def _judged_again(batch: ScoredBatch, env: Env, tokenizer: Tokenizer) -> dict[_Place, _Outcome]:
    """An environment with no state judges a whole episode at once, so no tool runs again."""
    attempts = {}
    for place, group, rollout in _episodes(batch.groups):
        if env.has_state(group.problem) or (rollout.cut_off and env.has_turns(group.problem)):
            continue
        unjudged = replace(rollout, text=tokenizer.decode(rollout.tokens), verdict=None)
        attempts[place] = Attempt(_episode(batch, group), group.prompt, unjudged)
    replies = env.respond(list(attempts.values())) if attempts else []
    return dict(zip(attempts, map(_outcome_of, replies), strict=True))


def _played_again(batch: ScoredBatch, env: Env, tokenizer: Tokenizer) -> dict[_Place, _Outcome]:
    """Replay as many episodes with a state as may be under way together."""
    problems = [group.problem for group in batch.groups]
    first_batch, *_ = batches_at_once(env, problems, len(batch.groups[0].rollouts))
    places: dict[Episode, _Place] = {}
    recordings: dict[Episode, Recording] = {}
    chosen = [batch.groups[place].with_rollouts(batch.groups[place].rollouts[part]) for place, part in first_batch]
    for place, group, rollout in _episodes(chosen):
        if env.has_state(group.problem) and rollout.turns:
            episode = _episode(batch, group)
            places[episode] = place
            recordings[episode] = Recording(episode.seed, group.prompt, rollout, rollout.turns)
    if not recordings:
        return {}
    with under_way(env, list(recordings)):
        reached = retrace(recordings, env, tokenizer)
    return {places[e]: _replayed_outcome(recordings[e].rollout, reached[e], tokenizer) for e in recordings}


def _replayed_outcome(stored: Rollout, reached: Reply | Departure, tokenizer: Tokenizer) -> _Outcome:
    if _outcome_of(stored.verdict).reward is None:
        return _Outcome()
    if isinstance(reached, Departure):
        return _Outcome(departure=reached.in_words(tokenizer))
    if isinstance(reached, Verdict) or stored.cut_off:
        return _outcome_of(reached)
    return _Outcome(departure=f"after turn {stored.turns} it ended the episode, and now goes on")


def _episodes(groups: Sequence[Group]) -> Iterator[tuple[_Place, Group, Rollout]]:
    for place, group in enumerate(groups):
        for member, rollout in enumerate(group.rollouts):
            yield (place, member), group, rollout


def _episode(batch: ScoredBatch, group: Group) -> Episode:
    return Episode(group.problem, group.seed or 0, batch.trainer_state)


def _outcome_of(reply: Reply | Future[Reply] | None) -> _Outcome:
    """A time-out depends on the machine's load, so its reward is not compared."""
    if isinstance(reply, Verdict) and reply.reason is not Reason.TIME_OUT:
        return _Outcome(reply.reward)
    return _Outcome()


def _stored(rollout: Rollout) -> dict[str, Any]:
    reward = _outcome_of(rollout.verdict).reward
    return {
        "tokens": rollout.tokens.tolist(),
        "turns": rollout.turn_spans,
        "row_starts": rollout.row_starts,
        "revealed": rollout.revealed,
        "cut_off": rollout.cut_off,
        "reward": reward,
    }


def _restored(stored: dict[str, Any]) -> Rollout:
    mask = np.zeros(len(stored["tokens"]), bool)
    for start, stop in stored["turns"]:
        mask[start:stop] = True
    rollout = Rollout.unsampled(as_tokens(stored["tokens"]), mask, tuple(stored.get("row_starts", ())))
    verdict = Verdict(Reason.SCORED, stored["reward"])
    return replace(rollout, revealed=stored.get("revealed", 0), cut_off=stored["cut_off"], verdict=verdict)
