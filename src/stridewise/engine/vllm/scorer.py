"""Score known tokens under a frozen model that only a vLLM server holds, with one call for each row of an episode.

The server needs no switches, and is never changed. Its `--max-model-len` must exceed the longest prompt with its
response. vLLM's CPU backend crashes on these calls if it was started with `--enable-lora`.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from stridewise.core.arrays import Floats
from stridewise.core.cost import Cost
from stridewise.core.protocols import TokenScores
from stridewise.core.ranks import Ranks
from stridewise.core.rollouts import EpisodeRow, Group, Rollout
from stridewise.engine.memory.shape import shape_of
from stridewise.engine.model.source import ModelSource
from stridewise.engine.settings import ModelSettings
from stridewise.engine.vllm.client import Server, ServerError, run_calls
from stridewise.engine.vllm.service import as_input_error, checked_context
from stridewise.engine.vllm.weight_sync import on_all
from stridewise.utils.errors import InputError

TOP_TOKENS = 20
"""The most tokens whose log-probs a server gives for one position, unless --max-logprobs allows more."""
AT_ONCE = 64
"""The calls that a rank has in flight."""
ROUNDING = 1e-3
"""How far a log-prob may lie above 0."""


class ServedSource(ModelSource):
    """A model of which only the small files are read here. The server at `address` has its weights."""

    def __init__(self, settings: ModelSettings, commit: str | None, address: str) -> None:
        super().__init__(settings, commit)
        self.address = address

    @property
    def cost(self) -> Cost:
        shape = shape_of(self.config, None)
        head = shape.vocabulary * shape.width
        return Cost(body=shape.active - head, head=head, attention=shape.kv_layers * shape.queries)


class ServerScorer:
    def __init__(self, source: ServedSource, patience: float, ranks: Ranks) -> None:
        """Refuse a server that lacks the model, or that has another tokenizer."""
        self._server = Server(source.address, patience)
        self._ranks = ranks
        with as_input_error():
            [self._context] = ranks.lead(lambda: on_all([self._server], partial(checked_context, source)))
            [self._served_name] = ranks.lead(lambda: on_all([self._server], partial(_served_name, source.name)))

    def score(self, groups: Sequence[Group], temperature: float) -> list[TokenScores]:
        """A server gives no entropies, so they are NaN."""
        episodes = [(rollout, self._rows(group, rollout)) for group in groups for rollout in group.rollouts]

        def score_share(rows: Sequence[EpisodeRow]) -> list[Floats]:
            calls = [partial(self._score_row, row, temperature or 1.0) for row in rows]
            return run_calls([self._server], calls, AT_ONCE)

        scored_rows = iter(self._ranks.spread([row for _, rows in episodes for row in rows], score_share))
        scores = []
        for rollout, rows in episodes:
            logprobs = np.zeros(len(rollout.tokens), np.float32)
            for row in rows:
                logprobs[row.span][row.mask] = next(scored_rows)
            scores.append(TokenScores(logprobs, np.where(rollout.mask, np.nan, 0).astype(np.float32)))
        return scores

    def _rows(self, group: Group, rollout: Rollout) -> list[EpisodeRow]:
        """Return the rows that have tokens to score. The server needs room to generate one more."""
        rows = [row for row in rollout.rows(group.prompt) if row.mask.any()]
        needed = max((len(row.prompt) + len(row.tokens) + 1 for row in rows), default=0)
        if needed > self._context:
            raise InputError(
                f"The server {self._server.address} takes {self._context:,} tokens, and a response to "
                f"{group.problem.id} needs {needed:,}. Start it with a larger --max-model-len."
            )
        return rows

    def _score_row(self, row: EpisodeRow, temperature: float) -> Floats:
        """Return the log-probs of the tokens under the row's mask."""
        sequence = np.concatenate([row.prompt, row.tokens]).tolist()
        body = {
            "model": self._served_name,
            "prompt": sequence,
            "add_special_tokens": False,
            "max_tokens": 1,
            "prompt_logprobs": 0 if temperature == 1 else TOP_TOKENS,
        }
        answer = self._server.call("/v1/completions", body)
        try:
            positions = answer["choices"][0]["prompt_logprobs"]
            chosen = len(row.prompt) + np.flatnonzero(row.mask)
            return np.array([_tempered(positions[index], sequence[index], temperature) for index in chosen])
        except (LookupError, TypeError, ValueError, AttributeError):
            raise ServerError(
                f"The server {self._server.address} did not answer with the log-probs of a prompt. "
                "Start it with no --logprobs-mode that gives logits, and see its log."
            ) from None


def _served_name(model: str, server: Server) -> str:
    """Return the name under which the server has this model. No weights are here to compare it with."""
    cards = server.call("/v1/models")["data"]
    for card in cards:
        if Path(model) in (Path(str(card.get(key))) for key in ("id", "root")):
            return card["id"]
    raise InputError(
        f"The server {server.address} holds {cards[0].get('root')}, and not {model}. "
        f"Start it with that model, or, if it is the same, with --served-model-name {model}."
    )


def _tempered(position: Mapping[str, Mapping[str, Any]], token: int, temperature: float) -> float:
    """Convert a prompt's log-prob, which vLLM always gives at temperature 1, to another temperature.

    The normaliser is summed over the likeliest tokens alone. Its error is the same whichever token was sampled, so it
    acts as a baseline, and leaves the expected policy gradient as it is.
    """
    logprob = float(position[str(token)]["logprob"])
    listed = np.array([entry["logprob"] for entry in position.values()], np.float64)
    if not (np.isfinite(listed).all() and listed.max() < ROUNDING):
        raise ValueError("These are no log-probs.")
    if temperature == 1:
        return logprob
    likeliest = np.sort(listed)[-TOP_TOKENS:]
    return logprob / temperature - float(np.logaddexp.reduce(likeliest / temperature))
