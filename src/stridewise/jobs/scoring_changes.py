"""Find out, when a run goes on, whether responses still score as they did. If not, an edit would show as learning.

Only the responses of the last saved step and of the last evaluation's first batch are scored again, so a change that
affects none of them is not noticed.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from stridewise.analysis.answers import Answered
from stridewise.analysis.scoring_settings import judged_by_grader
from stridewise.core.problems import Problem
from stridewise.core.verdicts import Reason
from stridewise.runs.folder import RunFolder
from stridewise.runs.manifest import Manifest
from stridewise.tasks.envs.question import opens_reasoning
from stridewise.tasks.envs.sources import maker_of
from stridewise.tasks.envs.task import TaskEnv
from stridewise.tasks.graders.manager import Completion
from stridewise.trainer.context import RolloutContext
from stridewise.trainer.rescoring import HELD_OUT, TRAINING, ScoredBatch, changed_scoring
from stridewise.utils import files
from stridewise.utils.errors import InputError
from stridewise.utils.user_code import Spec


def user_scorers(settings: Mapping[str, Any]) -> list[str]:
    """Return the reward functions and the agent that stored settings name."""
    return [*settings["reward"], *filter(None, [settings.get("agent")])]


def scored_by_user(rewards: Sequence[Spec], problems: Sequence[Problem]) -> bool:
    """Return whether anything but the built-in graders scores these problems."""
    return any(rewards or maker_of(problem) or (problem.own_grading or {}).get("reward") for problem in problems)


def held_out_change(folder: RunFolder, rollouts: RolloutContext, held_out: Sequence[Problem]) -> list[str]:
    """Describe how the folder's held-out responses score otherwise now. The list is empty if they do not."""
    change = changed_scoring(ScoredBatch.load(folder.scored(HELD_OUT), held_out), rollouts.env, rollouts.tokenizer)
    return [change] if change else []


def refuse_changed_scoring(folder: RunFolder, rollouts: RolloutContext, held_out: Sequence[Problem]) -> None:
    for kind, problems in {TRAINING: rollouts.order.records, HELD_OUT: held_out}.items():
        batch = ScoredBatch.load(folder.scored(kind), problems)
        if change := changed_scoring(batch, rollouts.env, rollouts.tokenizer):
            raise InputError(
                f"The reward or the environment of {folder.path} has changed, or something that it reads: {change}. "
                "Put that back, choose another --out, or go on with the new scores by --set accept_edited_code=true."
            )


def regraded(folder: RunFolder, manifest: Manifest, env: TaskEnv, held_out: Sequence[Problem]) -> list[str]:
    """Name the change if an earlier release graded the folder's evaluations, and today's grader disagrees with it."""
    if not manifest.is_from_earlier_release:
        return []
    for step in folder.steps("evals"):
        if grader_disagrees(files.read_lines(folder.evaluation(step)), manifest.settings, env, held_out):
            return ["the rules of the grader"]
    return []


def grader_disagrees(
    lines: Sequence[Mapping[str, Any]], settings: Mapping[str, Any], env: TaskEnv, problems: Sequence[Problem]
) -> bool:
    """Return whether today's grader may judge the responses in an evaluation's lines otherwise than they were."""
    if not (lines and problems and judged_by_grader(settings)) or env.has_state(problems[0]):
        return False
    if settings["tools"]:  # The grader reads the last turn, which a stored text does not mark.
        return True
    completions = []
    stored = []
    for problem, line in zip(problems, lines, strict=False):
        thinking = opens_reasoning(env.tokenizer, env.prompt(problem), problem.prefill)
        for reply in Answered.restored(line, settings).responses:
            if reply.correct is not None and reply.reason != Reason.TIME_OUT:
                completions.append(Completion(problem, reply.text, reply.cut_off, thinking))
                stored.append(reply.correct)
    return [verdict.correct for verdict in env.reward_manager.grade(completions)] != stored
