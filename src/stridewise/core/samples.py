"""What a sampler is asked for, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, field

from stridewise.core.arrays import Floats, Tokens
from stridewise.core.guidance import Guidance, History, LogitsGuide


@dataclass(frozen=True, eq=False)
class Request:
    """A request to a sampler for `count` continuations of `prompt`."""

    prompt: Tokens
    count: int
    max_new_tokens: int
    temperature: float
    """A temperature of 0 is greedy."""
    seed: int
    stop_ids: frozenset[int] = frozenset()
    until: Callable[[Tokens], bool] | None = None
    """A test of the tokens so far, which ends a continuation as soon as it is true."""
    parent: Tokens | None = None
    """An earlier prompt and continuation from which `prompt` branches, and whose KV cache can be reused."""
    keep: bool = False
    """Whether the continuations will be parents, so that their KV cache is worth keeping."""
    guide: LogitsGuide | None = None
    images: tuple[bytes, ...] = ()
    """The images whose placeholders `prompt` holds."""
    history: History = field(default_factory=History)
    """The episode so far, from which the guide goes on."""


@dataclass(frozen=True, eq=False)
class Sample:
    """One continuation, with its stop token if it has one. Log-probs and entropies are after temperature."""

    tokens: Tokens
    logprobs: Floats
    entropy: Floats
    """NaN where the sampler cannot compute it. The model's scorer then fills it in."""
    cut_off: bool
    guidance: Guidance | None = None
    weights_version: int | None = None
    """As in a Rollout. A sampler leaves it None, and the trainer, which knows the step, fills it in."""
