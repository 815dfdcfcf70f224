"""Load the sets of a mixture, each under its own settings, as one set of problems."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stridewise.config.mixtures import Data, Mixture
from stridewise.config.parts import TaskSettings
from stridewise.core.problems import Problem
from stridewise.tasks.data.problems import ProblemSet
from stridewise.tasks.graders.manager import RewardManager
from stridewise.utils.user_code import Spec


@dataclass(frozen=True)
class SetTask:
    """One source, with the settings and the reward manager under which it is read and graded."""

    source: Spec
    task: TaskSettings
    reward_manager: RewardManager
    name: str | None = None
    """The set's name in a mixture."""
    own_grading: Mapping[str, Any] | None = None

    def labelled(self, problem: Problem) -> Problem:
        """Mark a problem as one of this set. Its id has the set's name, since two sets may share a file."""
        if self.name is None:
            return problem
        return replace(problem, id=f"{self.name}: {problem.id}", subject=self.name, own_grading=self.own_grading)


def set_tasks(data: Data, task: TaskSettings, reward_manager: RewardManager) -> list[SetTask]:
    if not isinstance(data, Mixture):
        return [SetTask(data, task, reward_manager)]
    tasks = []
    for named in data:
        own_parts = {"reading": named.applied_to(task.reading), "grading": named.applied_to(task.grading)}
        manager = reward_manager.with_changes(named.grading)
        tasks.append(SetTask(named.source, task.model_copy(update=own_parts), manager, named.name, named.grading))
    return tasks


def mixed(mixture: Mixture, tasks: Sequence[SetTask], sets: Sequence[ProblemSet]) -> ProblemSet:
    """Join the sets. The digest covers how each is graded, but not where its reward functions lie."""
    problems: list[Problem] = []
    described = []
    for task, found in zip(tasks, sets, strict=True):
        problems += map(task.labelled, found.problems)
        grading = dict(task.own_grading or {})
        if "reward" in grading:
            grading["reward"] = [Path(str(spec)).name for spec in grading["reward"]]
        described.append([task.name, found.digest, grading])
    return ProblemSet(str(mixture), problems, hashlib.sha256(json.dumps(described).encode()).hexdigest())
