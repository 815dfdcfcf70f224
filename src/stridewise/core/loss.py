"""The loss, as the learner is given it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, eq=False)
class LossInputs:
    """Each field is a float32 tensor with a value for each token. Only `logprobs` and `entropy` have a gradient."""

    logprobs: Any
    old_logprobs: Any
    """The learner's log-probs before the step's first update."""
    sampler_logprobs: Any
    ref_logprobs: Any
    """The reference model's log-probs, or None unless the loss has `needs_reference`."""
    advantages: Any
    entropy: Any
    mask: Any
    """It is 1 on the tokens that the policy chose. On the environment's tokens, it and all other fields are 0."""


@dataclass(frozen=True)
class Loss:
    """The learner weights the policy loss of each token, adds the KL and entropy terms, and takes the mean."""

    name: str
    policy: Callable[[LossInputs], tuple[Any, Any]]
    """It returns each token's policy loss, and whether each token was clipped (or None)."""
    whole_responses: bool
    """If true, `policy` gets one response at a time as [1, tokens]. Otherwise it gets any run of policy tokens."""
    needs_advantage: bool
    """The policy loss is 0 wherever the advantage is, so a response without an advantage can be skipped."""
    needs_reference: bool
    mean: Literal["token", "sequence", "constant"]
    max_new_tokens: int
    """The constant mean divides each response's sum by this number."""
    kl: float
    entropy: float
    updates: int
    mini_batches: int
    mask_cut_off: bool
