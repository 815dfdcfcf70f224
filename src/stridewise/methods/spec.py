"""A method is one spec: a dataclass that declares its presets, needs and columns, and builds its parts.

The fields of a spec are named after the settings that it reads, and the registry fills them in. A field whose type is
a `Settings` class is a table of the recipe.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from stridewise.core.columns import Column
from stridewise.core.diagnostics import IdleCheck
from stridewise.core.protocols import Tokenizer
from stridewise.core.types import Assignment, Group, Problem
from stridewise.methods.phrases import Library
from stridewise.trainer.context import StepContext
from stridewise.trainer.plan import Plan

Presets = Mapping[str, Mapping[str, Any]]

CLIP_HIGHER = {"loss.clip_high": 0.28}
REFILL = {"dapo.refills": 3}
NO_COPIES = "and the state of such an environment cannot be copied"


@dataclass(frozen=True)
class Verifier:
    """A verifier is a second model that trains beside the policy."""

    model: str | None
    """None stands for the policy's starting model."""
    purpose: str
    lr: float | None
    frozen: bool
    carried: Mapping[str, Any]
    """Its exported folder carries these settings."""
    max_new_tokens: int | None = None
    """None stands for the policy's length limit."""


@dataclass(frozen=True)
class Needs:
    """What a method needs of the task and the engine. A text is the reason that a refusal gives."""

    stateless_env: str | None = None
    """It works on questions, with tools or without, and not in an environment that keeps a state of its own."""
    text_only: str | None = None
    local_logits: bool = False
    """It changes the sampler's logits, so a server cannot sample its rollouts."""
    hidden_states: bool = False
    """It reads the hidden states for that, which only the built-in sampler has."""
    branching: bool = False
    """It samples on from prefixes of the responses, so their KV cache is worth keeping."""
    forced_answers: bool = False
    forced_answers_if_read: bool = False
    """It may turn out to force answers, so a task that allows none is refused only when it first does."""
    phrases: bool = False
    """It reads the pattern library, which then must not change during the run."""
    verifier: Verifier | None = None


@dataclass(frozen=True)
class Resources:
    """What a method can build its parts from, once the models have loaded."""

    context: StepContext
    """It samples from the starting policy."""
    library: Library
    hidden_size: int
    verifier: Tokenizer | None = None
    folder: Path | None = None
    """A method may keep files in the run's folder. A trial step has none, and should be quick to prepare."""
    origin: tuple[str, ...] = ()
    """These identify the starting model, the data and the sampling, so that a kept file can be checked."""


@dataclass(frozen=True)
class Stored:
    """A rollout that was not sampled here brings these further values, which a user's credit function may read."""

    where: str
    get: Callable[[str], Any]
    """It returns the value with this name, or None."""
    fix: Callable[[str], str]
    """It says how to supply the value with this name."""
    withheld: tuple[str, ...] = ()
    """The rollout has only placeholders for these fields, which the function must not read."""


STORED: Column[Stored] = Column("stored", None, lambda value, _: value)
"""This column is never written."""


class Method:
    presets: ClassVar[Presets] = {}
    """Each name that `method` takes sets these defaults."""
    columns: ClassVar[tuple[Column[Any], ...]] = ()

    @property
    def needs(self) -> Needs:
        return Needs()

    def warnings(self) -> list[str]:
        return []

    def idle_checks(self) -> Sequence[IdleCheck]:
        """Return the signs, in a run's metrics, that the method is doing nothing."""
        return ()

    def check(self, tokenizer: Tokenizer) -> None:
        """Refuse the method's own input files, if they are unusable, before any weights load."""

    def prepare(self, problems: Sequence[Problem], library: Library, seed: int) -> Sequence[Problem]:
        """Return the problems to train on."""
        return problems

    def build(self, plan: Plan, resources: Resources | None) -> Plan:
        """Add the method's parts to a plan. There are no resources when a credit is replayed or audited."""
        return plan


class CreditMethod(Method, ABC):
    """A method that turns rewards into advantages. The setting `credit` picks one."""

    name: ClassVar[str]
    reads_entropy: ClassVar[bool] = False
    reads_tokens: ClassVar[bool] = False
    """It reads the tokens' ids, and not only their number."""
    reads_anything: ClassVar[bool] = False
    """It is a user's function, so what it reads is known only when it runs."""

    @property
    def needs_entropy(self) -> bool:
        """It is true if the credit or its prober may read entropies. With vLLM they cost a forward pass."""
        return self.reads_entropy or self.reads_anything

    @property
    def samples(self) -> bool:
        """It is true if no stored column can stand in for the samples that the credit takes."""
        return False

    @abstractmethod
    def assign(self, groups: Sequence[Group]) -> Assignment: ...


class Extension(Method, ABC):
    """A method that works around any credit, and that its own settings switch on."""

    when_off: ClassVar[str] = ""
    """This is why its other settings have no effect while it is off."""

    @property
    @abstractmethod
    def on(self) -> bool: ...
