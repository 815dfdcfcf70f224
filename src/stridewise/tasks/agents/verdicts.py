"""Turn the endings of an agent's episodes into verdicts, by its own rewards, the grader and the reward functions."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from stridewise.core.env import Attempt
from stridewise.core.problems import Problem
from stridewise.core.verdicts import Reason, Verdict
from stridewise.tasks.agents.chat_responses import ChatResponse
from stridewise.tasks.agents.outcomes import Ending, Failed, Returned, Unfinished
from stridewise.tasks.graders.manager import Completion, RewardManager
from stridewise.utils.console import Warnings
from stridewise.utils.errors import InputError
from stridewise.utils.secrets import without_secrets

_REASONS: dict[Any, Reason] = {1: Reason.RIGHT, 0: Reason.WRONG}
_FAILURE = "agent"
"""The key of an agent's failure in `Verdict.failures`, by which a job whose every episode fails is stopped."""


class AgentJudge:
    def __init__(self, reward_manager: RewardManager, unfinished_reward: float | None) -> None:
        self._reward_manager = reward_manager
        self._unfinished_reward = unfinished_reward
        self._warnings = Warnings()
        self._has_paid_below_zero = False

    def verdicts(self, ended: Mapping[Attempt, Ending]) -> dict[Attempt, Verdict]:
        """Judge the episodes together, so that a reward function gets them in one call."""
        outcomes = [ending.outcome for ending in ended.values()]
        if any(isinstance(outcome, Returned) and (outcome.reward or 0) < 0 for outcome in outcomes):
            self._has_paid_below_zero = True
        asked = {attempt: _completion(attempt, ending) for attempt, ending in ended.items() if self._is_graded(ending)}
        graded = dict(zip(asked, self._reward_manager.judge(list(asked.values())), strict=True))
        return {attempt: self.verdict(attempt.problem, ended[attempt], graded.get(attempt)) for attempt in ended}

    def verdict(self, problem: Problem, ending: Ending, graded: Verdict | None = None) -> Verdict:
        outcome = ending.outcome
        if isinstance(outcome, Failed):
            verdict = self._failed(problem, outcome)
        elif isinstance(outcome, Unfinished):
            verdict = self._unfinished(problem, outcome, graded)
        else:
            verdict = _returned(problem, outcome, graded)
        counts = {
            "agent/calls": len(ending.responses),
            "agent/rows": ending.rows,
            "agent/failed": float(isinstance(outcome, Failed)),
            "agent/unfinished": float(isinstance(outcome, Unfinished)),
        }
        return replace(verdict, metrics={**verdict.metrics, **counts})

    def _is_graded(self, ending: Ending) -> bool:
        """The grader reads an answer that comes with no reward. Reward functions score every episode."""
        if isinstance(ending.outcome, Failed):
            return False
        has_only_answer = isinstance(ending.outcome, Returned) and ending.outcome.reward is None
        return has_only_answer or self._reward_manager.has_functions

    def _failed(self, problem: Problem, failure: Failed) -> Verdict:
        cause = f"the agent {failure.cause.rstrip('.')}"
        kind = re.sub(r"\d+", "", cause.partition(": ")[0])
        self._warnings.once(kind, f"{problem.id}: {cause}. Such episodes are counted and left out.")
        return Verdict(failure.reason, None, detail=cause, failures={_FAILURE: cause})

    def _unfinished(self, problem: Problem, outcome: Unfinished, graded: Verdict | None) -> Verdict:
        if self._unfinished_reward is None and self._has_paid_below_zero:
            raise InputError(
                f"{problem.id}: an episode {outcome.cause}, and the agent gave it no reward. Its rewards go below 0, "
                "so a reward of 0 would pay the model for that. Give the lowest, as in --set unfinished_reward=-1."
            )
        reward = self._unfinished_reward or 0.0
        if graded is None:
            return Verdict(Reason.CUT_OFF, reward, detail=outcome.cause)
        total = None if graded.reward is None else graded.reward + reward
        return replace(graded, reward=total, detail=graded.detail or outcome.cause)


def _returned(problem: Problem, returned: Returned, graded: Verdict | None) -> Verdict:
    """The agent's reward, or else the sum of its turns' rewards, is added to what its answer has earned."""
    if graded and graded.reward is None:
        if graded.failures or problem.answer:
            return graded
        cause = "the agent returned an answer, and the record has no gold answer to grade it by"
        return replace(graded, failures={_FAILURE: cause})

    logged = without_secrets(returned.logged)
    metrics = {f"logged/{name}": value for name, value in logged.items() if type(value) in (bool, int, float)}
    reward = math.fsum(returned.turn_rewards) if returned.reward is None else returned.reward
    if returned.reward is not None:
        metrics["reward/agent"] = reward

    verdict = graded or Verdict(Reason.SCORED, 0.0, returned.answer)
    if stated := _REASONS.get(metrics.get("logged/acc")):
        verdict = replace(verdict, reason=stated, inferred=False)
    elif graded is None and not returned.turn_rewards and reward in _REASONS:
        verdict = replace(verdict, reason=_REASONS[reward], inferred=True)
    elif verdict.inferred and returned.reward is not None:
        verdict = replace(verdict, reason=Reason.SCORED, inferred=False)  # The function is no longer the only term.
    return replace(
        verdict,
        reward=(verdict.reward or 0.0) + reward,
        metrics={**verdict.metrics, **metrics},
        logged={**verdict.logged, **logged},
        turn_rewards=returned.turn_rewards,
    )


def _completion(attempt: Attempt, ending: Ending) -> Completion:
    """The text is the agent's answer. If it returned only a reward, the model's last message stands for one."""
    last = ending.responses[-1]
    text = ""
    if isinstance(ending.outcome, Returned):
        text = last.content if ending.outcome.answer is None else ending.outcome.answer
    messages = _as_messages(ending.responses)
    return Completion(
        attempt.problem,
        text,
        cut_off=last.cut_off or isinstance(ending.outcome, Unfinished),
        tokens=attempt.rollout.tokens,
        trainer_state=attempt.episode.trainer_state,
        messages=messages,
    )


def _as_messages(responses: Sequence[ChatResponse]) -> list[dict[str, Any]]:
    """Return the model's turns in transformers' layout, in which a call's arguments are an object."""
    messages = []
    for response in responses:
        message: dict[str, Any] = {"role": "assistant", "content": response.content}
        if response.calls:
            message["tool_calls"] = [call.as_json() for call in response.calls]
        messages.append(message)
    return messages
