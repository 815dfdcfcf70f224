"""Replay of episodes: begin each again with its problem and seed, repeat its turns, and compare each observation.

That brings an Env with a state to the middle of a recorded episode, and shows whether it still answers as it did.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from stridewise.core.arrays import Tokens
from stridewise.core.env import Attempt, Env, Episode, Observation, Reply
from stridewise.core.protocols import Tokenizer
from stridewise.core.rollouts import Rollout
from stridewise.core.verdicts import Verdict
from stridewise.trainer.notes import with_hint
from stridewise.trainer.play import awaited

QUOTED_CHARACTERS = 80


@dataclass(frozen=True, eq=False)
class Recording:
    """An episode, or its beginning, as it was played."""

    seed: int
    prompt: Tokens
    rollout: Rollout
    turns: int
    """The number of the policy's turns that the Env answers. The rollout may have begun one more."""
    snapshot: bytes | None = None
    """The Env's state after those turns, if it offers one. They are then not repeated."""

    def observation(self, turns: int) -> Observation | None:
        """Return what the policy saw after this many turns, or None if the recording ends before that."""
        rollout = self.rollout
        spans = rollout.turn_spans
        start = spans[turns - 1][1] if turns else 0
        stop = spans[turns][0] if turns < len(spans) else len(rollout.tokens)
        if not turns:
            return Observation(np.concatenate([self.prompt, rollout.tokens[:stop]]))
        return Observation(rollout.tokens[start:stop], start in rollout.row_starts) if start < stop else None


@dataclass(frozen=True, eq=False)
class Departure:
    """The first place at which an Env did not answer as it did in the recording."""

    turns: int
    recorded: Observation
    reply: Reply

    def in_words(self, tokenizer: Tokenizer) -> str:
        when = f"after turn {self.turns}" if self.turns else "before the first turn"
        recorded = tokenizer.decode(self.recorded.tokens)
        if isinstance(self.reply, Verdict):
            return f"{when} it said {recorded[-QUOTED_CHARACTERS:]!r}, and now ends the episode"
        if self.turns and self.reply.new_row != self.recorded.new_row:
            return f"{when} it {'now' if self.reply.new_row else 'no longer'} rewrites the context"
        replied = tokenizer.decode(self.reply.tokens)
        differing = (place for place, pair in enumerate(zip(recorded, replied, strict=False)) if pair[0] != pair[1])
        start = max(0, next(differing, min(len(recorded), len(replied))) - QUOTED_CHARACTERS // 2)
        quoted = slice(start, start + QUOTED_CHARACTERS)
        return f"{when} it said {recorded[quoted]!r}, and now says {replied[quoted]!r}"


def retrace(
    recordings: Mapping[Episode, Recording], env: Env, tokenizer: Tokenizer
) -> dict[Episode, Reply | Departure]:
    """Begin the episodes, and return the reply to the last recorded turn of each. The caller ends them.

    An episode that fails on the way has that failure's verdict, which has no reward.
    """
    done = {episode: recording.turns if episode.snapshot else 0 for episode, recording in recordings.items()}
    replies = dict(zip(recordings, awaited(env.begin(list(recordings))), strict=True))
    for episode in recordings:
        if not done[episode]:
            replies[episode] = with_hint(replies[episode], episode.problem.hint, tokenizer)
    reached: dict[Episode, Reply | Departure] = {}
    while replies:
        attempts = []
        for episode, reply in replies.items():
            recording = recordings[episode]
            recorded = recording.observation(done[episode])
            if recorded is None or (isinstance(reply, Verdict) and reply.reward is None):
                reached[episode] = reply
            elif not _repeats(reply, recorded, is_first=not done[episode]):
                reached[episode] = Departure(done[episode], recorded, reply)
            elif done[episode] == recording.turns:
                reached[episode] = reply
            else:
                attempts.append(_attempt(episode, recording, done[episode], tokenizer))
                done[episode] += 1
        answers = awaited(env.respond(attempts)) if attempts else []
        replies = {attempt.episode: answer for attempt, answer in zip(attempts, answers, strict=True)}
    return reached


def _repeats(reply: Reply, recorded: Observation, is_first: bool) -> bool:
    if isinstance(reply, Verdict):
        return False
    return np.array_equal(reply.tokens, recorded.tokens) and (is_first or reply.new_row == recorded.new_row)


def _attempt(episode: Episode, recording: Recording, turn: int, tokenizer: Tokenizer) -> Attempt:
    _, stop = recording.rollout.turn_spans[turn]
    so_far = recording.rollout.part(0, stop)
    return Attempt(episode, recording.prompt, replace(so_far, text=tokenizer.decode(so_far.tokens), verdict=None))
