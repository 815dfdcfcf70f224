"""A method is one spec: a dataclass that declares its presets, needs and columns, and builds its parts.

The fields of a spec are named after the settings that it reads, and the registry fills them in. A field whose type is
a `Settings` class is a table of the recipe.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

from stridewise.core.columns import Column
from stridewise.core.diagnostics import IdleCheck
from stridewise.core.env import Env
from stridewise.core.problems import Problem
from stridewise.core.protocols import Sampler, Tokenizer
from stridewise.core.rollouts import Assignment, Group, Rollout
from stridewise.core.settings import Settings
from stridewise.methods.phrases import Library
from stridewise.trainer.context import StepContext
from stridewise.trainer.plan import Plan
from stridewise.trainer.play import Sampling

Presets = Mapping[str, Mapping[str, Any]]

CLIP_HIGHER = {"loss.clip_high": 0.28}
REFILL = {"dapo.refills": 3}


@dataclass(frozen=True)
class Writing:
    """How a named model samples."""

    max_new_tokens: int | None
    """The length limit of what it writes. None stands for the policy's."""
    servers_setting: str
    """The name of the setting that gives it vLLM servers of its own."""
    servers: tuple[str, ...] | None = None
    quoted_tokens: int = 0
    """How many tokens its prompts may have beyond a problem's, for the memory plan."""


@dataclass(frozen=True)
class NamedModel:
    """A model beside the policy. The setting that gives its source is marked `Hashed("NAME_revision")`."""

    source: str | None
    """A Hugging Face id, a folder, a checkpoint or an adapter. None stands for the policy's starting model."""
    training: Mapping[str, Any] | None = None
    """Where its learner's settings differ from the policy's. None makes it frozen, with no gradient or checkpoint."""
    writing: Writing | None = None
    """None for a model that only scores tokens."""
    scores_policy: bool = False
    """Whether it is given the policy's token ids, and so must have the policy's vocabulary."""
    server: str | None = None
    """The address of a vLLM server that scores in its place, so that its weights are not loaded."""
    carried: Mapping[str, Any] = field(default_factory=dict)
    """The settings that its exported folder carries, as the defaults for using it."""

    @property
    def trains(self) -> bool:
        return self.training is not None

    @property
    def is_exported(self) -> bool:
        """Whether a finished run has a folder of it: only if that holds something which its source does not."""
        return self.trains or bool(self.carried)

    def begins_as(self, policy: str) -> bool:
        """Return whether its source is this starting model of the policy."""
        return self.source in (None, policy)


@dataclass(frozen=True)
class Needs:
    """What a method needs of the task and the engine."""

    local_logits: bool = False
    """Whether it changes the sampler's logits, so that a server cannot sample its rollouts."""
    hidden_states: bool = False
    """Whether it reads the hidden states for that, which only the built-in sampler has."""
    branching: bool = False
    """Whether it samples on from prefixes of the responses, so that their KV cache is worth keeping."""
    forced_answers: bool = False
    """Whether it must force answers in the middle of responses, so that a task which allows none is refused."""
    may_force_answers: bool = False
    """Whether it may force answers where the task allows that."""
    phrases: bool = False
    """Whether it reads the pattern library, which then must not change during the run."""
    reads_columns: bool = False
    """Whether it reads further columns of the data, which then must not change during the run."""
    rewards_optional: bool = False
    """Whether it learns without rewards, so that the data may lack gold answers."""
    models: Mapping[str, NamedModel] = field(default_factory=dict)
    """The models beside the policy, by their names."""
    schedule: str | None = None
    """The name of its cycle of phases, if its steps are not all alike. Only rollouts of that cycle follow it."""
    quoted_tokens: int = 0
    """How many tokens the policy's prompts may have beyond a problem's, for the memory plan."""


@dataclass(frozen=True)
class Resources:
    """What a method can build its parts from, once the models have loaded."""

    context: StepContext
    """A context that samples from the starting models."""
    library: Library
    hidden_size: int
    tokenizers: Mapping[str, Tokenizer] = field(default_factory=dict)
    """Each model's tokenizer, by the model's name."""
    folder: Path | None = None
    """The run's folder, in which a method may keep files. A trial step has none, and should be quick to prepare."""
    origin: tuple[str, ...] = ()
    """What identifies the starting model, the data and the sampling, so that a kept file can be checked."""


@dataclass(frozen=True)
class Stored:
    """The further values of a rollout that was not sampled here, which a user's credit function may read."""

    where: str
    get: Callable[[str], Any]
    """A function from a name to its value, or to None."""
    fix: Callable[[str], str]
    """A function from a name to the advice on how to supply its value."""
    withheld: tuple[str, ...] = ()
    """The fields for which the rollout has only placeholders, and which the function must not read."""


STORED: Column[Stored] = Column("stored", None, lambda value, _: value)
"""A column that is never written."""


class Method:
    presets: ClassVar[Presets] = {}
    """The defaults that each name of `method` sets."""
    columns: ClassVar[tuple[Column[Any], ...]] = ()
    plain_settings: ClassVar[type[Settings] | None] = None
    """The settings that it adds outside any table."""
    model_names: ClassVar[tuple[str, ...]] = ()
    """The names of the models that it may declare, which a user's own models cannot take."""
    skipped: ClassVar[Mapping[str, str]] = {}
    """What each of its metrics `skipped_...` counts, for the totals at the end of a run."""

    @classmethod
    def implied(cls, stated: Mapping[str, Any]) -> dict[str, Any]:
        """Return the defaults that depend on the user's settings and the preset. Keys are dotted."""
        return {}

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
    """Whether it reads the tokens' ids, and not only their number."""
    reads_anything: ClassVar[bool] = False
    """Whether it is a user's function, so that what it reads is known only when it runs."""

    @property
    def needs_entropy(self) -> bool:
        """Whether the credit or its prober may read entropies. With vLLM they cost a forward pass."""
        return self.reads_entropy or self.reads_anything

    @property
    def samples(self) -> bool:
        """Whether no stored column can stand in for the samples that the credit takes."""
        return False

    @abstractmethod
    def assign(self, groups: Sequence[Group]) -> Assignment: ...


class Extension(Method, ABC):
    """A method that works around any credit, and that its own settings switch on."""

    when_off: ClassVar[str] = ""
    """Why its other settings have no effect while it is off."""

    @property
    @abstractmethod
    def on(self) -> bool: ...


SeedOf = Callable[[str, int, int], int]
"""A function from a purpose, an attempt and a problem's place to a seed."""


class Retrier(Protocol):
    def retry(self, first: Sequence[Group], seed: SeedOf) -> tuple[list[Rollout], list[int]]:
        """Return the last response to each group of one first try, and the tokens that all models sampled for it."""


class Retrying(Protocol):
    """The settings of a method that improves responses at inference, which `eval` compares with majority voting."""

    @property
    def on(self) -> bool: ...

    @property
    def needs(self) -> Needs: ...

    @property
    def carried(self) -> Mapping[str, Any]:
        """The settings that its models' folders carry, which are the evaluation's defaults."""

    def retrier(
        self, samplers: Mapping[str, Sampler], tokenizers: Mapping[str, Tokenizer], env: Env, sampling: Sampling
    ) -> Retrier: ...


@dataclass(frozen=True)
class Lesson:
    """What `sft` imitates in place of one record."""

    response: str | None
    """The new response to the record's prompt. None leaves that prompt out."""
    exchanges: Sequence[tuple[str, str]] = ()
    """Further prompts, each with its response."""


class Teaching(Protocol):
    """The settings of a method that makes its own warm-up from the records of `sft`."""

    @property
    def on(self) -> bool: ...

    @staticmethod
    def carried_by(recorded: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the settings that the model of a run with these recorded settings carries."""

    def lesson(self, question: str, response: str, seed: Callable[[str], int]) -> Lesson:
        """Rewrite one record, with a seed for each purpose. An InputError says why that record cannot be used."""

    def check(self, lessons: list[Lesson], data: str) -> None:
        """Refuse data whose lessons, taken together, would not teach what was asked for."""
