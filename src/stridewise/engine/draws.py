"""Drawing tokens, and keeping count of continuations under way. Both of the sampler's paths share it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stridewise.engine.logprobs import distribution, rows_at_once, token_statistics
from stridewise.errors import RunError
from stridewise.records import Mask, Request, Sample, Tokens


@dataclass(frozen=True, eq=False)
class Member:
    """One of a request's continuations. Its random numbers are its own, whatever it is batched with."""

    request: Request
    index: int


def places_within(rows: Tokens) -> Tokens:
    """For each entry, how many entries before it have the same value."""
    order = np.argsort(rows, kind="stable")
    places = np.empty_like(rows)
    places[order] = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
    return places


def scored(logits: Tensor, request: Request) -> Sample:
    """A request's given continuation, from the logits that predict its tokens."""
    assert request.given is not None
    targets = torch.from_numpy(request.given).to(logits.device)
    logprobs, entropy = token_statistics(logits, targets, request.temperature or 1.0)
    return Sample(request.given, logprobs.cpu().numpy(), entropy.cpu().numpy(), cut_off=False)


class Draws:
    """Continuations that advance together, one token a turn."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._requests = [member.request for member in members]
        self._limits = np.array([request.max_new_tokens for request in self._requests])
        self._temperatures = np.array([request.temperature for request in self._requests], np.float32)
        shape = len(members), int(self._limits.max())
        self._uniforms = np.stack(
            [np.random.default_rng([m.request.seed, m.index]).random(shape[1], np.float32) for m in members]
        )
        self._tokens = np.zeros(shape, np.int64)
        self._logprobs, self._entropy = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
        self._turn = 0
        self.live = np.arange(len(members))
        self.samples: dict[int, Sample] = {}

    def advance(self, states: Tensor, head: Callable[[Tensor], Tensor], rows: Tokens) -> tuple[Tokens, Mask]:
        """Draw a token for each live member from the logits `head(states)` of its row, which members may share.

        Returns the tokens, and which of the members go on.
        """
        live, turn, device = self.live, self._turn, states.device
        places = places_within(rows)
        uniforms = np.zeros((len(states), places.max() + 1), np.float32)
        uniforms[rows, places] = self._uniforms[live, turn]
        temperatures = np.ones((len(states), 1), np.float32)
        temperatures[rows, 0] = self._temperatures[live]
        all_uniforms, all_temperatures = (torch.from_numpy(values).to(device) for values in (uniforms, temperatures))

        drawn = []
        for start in range(0, len(states), 256):
            logits = head(states[start : start + 256])
            size = rows_at_once(logits)
            for offset, part in zip(range(start, start + len(logits), size), logits.split(size), strict=True):
                chosen = slice(offset, offset + len(part))
                drawn.append(_draw(part, all_temperatures[chosen], all_uniforms[chosen], not temperatures.all()))
        tokens, logprobs, entropy = (torch.cat(parts).cpu().numpy() for parts in zip(*drawn, strict=True))
        if np.isnan(entropy).any():
            raise RunError("The model's output is not finite. If training made it so, try a lower --lr.")
        self._tokens[live, turn], self._logprobs[live, turn] = tokens[rows, places], logprobs[rows, places]
        self._entropy[live, turn] = entropy[rows]

        self._turn += 1
        going = np.array([self._goes_on(member) for member in live.tolist()])
        self.live = live[going]
        return self._tokens[live, turn], going

    def _goes_on(self, member: int) -> bool:
        request, tokens = self._requests[member], self._tokens[member, : self._turn]
        stopped = int(tokens[-1]) in request.stop_ids or (request.until is not None and request.until(tokens))
        if not stopped and self._turn < request.max_new_tokens:
            return True
        logprobs, entropy = (values[member, : self._turn].copy() for values in (self._logprobs, self._entropy))
        self.samples[member] = Sample(tokens.copy(), logprobs, entropy, cut_off=not stopped)
        return False


def _draw(logits: Tensor, temperatures: Tensor, uniforms: Tensor, any_greedy: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Invert the cumulative distribution, which on a CPU is many times faster than torch.multinomial.

    A greedy row reports the log-probs and the entropy of temperature 1.
    """
    logprobs, probabilities, entropy = distribution(logits, torch.where(temperatures > 0, temperatures, 1.0))
    cumulative = probabilities.cumsum_(dim=-1)
    # Thresholds lie in (0, total], and the first token to reach one is taken: never a token of probability 0.
    tokens = torch.searchsorted(cumulative, (1 - uniforms) * cumulative[:, -1:]).clamp_(max=logits.shape[-1] - 1)
    if any_greedy:
        tokens = torch.where(temperatures > 0, tokens, logprobs.argmax(dim=-1, keepdim=True))
    return tokens, logprobs.gather(1, tokens), entropy
