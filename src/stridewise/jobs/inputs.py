"""What a run has read and checked before any weights load."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from stridewise.config.configs import RunConfig
from stridewise.core.problems import Problem
from stridewise.core.protocols import POLICY
from stridewise.core.ranks import Ranks
from stridewise.core.rollouts import Group
from stridewise.jobs.length import in_steps, refuse_other_length
from stridewise.jobs.models import Sources
from stridewise.jobs.start import Start
from stridewise.methods.phrases import Library
from stridewise.methods.spec import NamedModel
from stridewise.tasks.data.problems import ProblemSet
from stridewise.tasks.envs.task import TaskEnv

C = TypeVar("C", bound=RunConfig)


@dataclass(frozen=True)
class Inputs:
    sources: Sources
    env: TaskEnv
    library: Library
    problems: Sequence[Problem]
    """What the run trains on."""
    held_out: ProblemSet | None = None
    hashes: Mapping[str, str | None] = field(default_factory=dict)
    """The hashes of the training data and the pattern library, under their keys in the manifest."""
    examples: Sequence[Group] = ()
    """The tokenized examples of `sft`, unless an environment's expert plays them."""
    models: Mapping[str, NamedModel] = field(default_factory=dict)
    """The declarations of the models beside the policy."""

    @property
    def trained(self) -> Sources:
        return {name: source for name, source in self.sources.items() if name == POLICY or self.models[name].trains}

    @property
    def exported(self) -> Sources:
        """The models of which a finished run has a folder."""
        sources = self.sources.items()
        return {name: source for name, source in sources if name == POLICY or self.models[name].is_exported}

    @property
    def held_out_problems(self) -> Sequence[Problem]:
        return self.held_out.problems if self.held_out else ()


def completed(config: C, inputs: Inputs, start: Start, ranks: Ranks) -> C:
    """Fill in the steps of `epochs`, which depend on the inputs."""
    config = in_steps(config, len(inputs.examples or inputs.problems), start.order_offset)
    if (previous := start.previous) and config.length.epochs:
        ranks.lead(lambda: refuse_other_length(start.folder, config, previous))
    return config
