"""Turn the endings of an agent's episodes into verdicts, by its own rewards, the grader and the reward functions.

Reward functions score the answer, or else the model's last message, and add to the agent's own reward. Their
`completion_messages` has the model's turns without the agent's messages. `turn_rewards` are parts of `reward`, whose
rest goes to the last turn.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from stridewise.core.env import Attempt
from stridewise.core.problems import Problem
from stridewise.core.verdicts import AGENT, Reason, Verdict
from stridewise.tasks.agents.chat_responses import ChatResponse
from stridewise.tasks.agents.outcomes import Ending, Failed, Returned, Unfinished
from stridewise.tasks.graders.manager import RewardManager
from stridewise.tasks.graders.reward_arguments import Completion, Earned
from stridewise.utils.console import Warnings
from stridewise.utils.errors import InputError
from stridewise.utils.secrets import without_secrets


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

        # Without reward functions, answers go to the grader, and the agent's own rewards do not.
        batches: dict[bool, dict[Attempt, Completion]] = {True: {}, False: {}}
        for attempt, ending in ended.items():
            has_functions = self._reward_manager.of(attempt.problem).has_functions
            if isinstance(ending.outcome, Returned) or (has_functions and isinstance(ending.outcome, Unfinished)):
                completion = _completion(attempt, ending)
                batches[has_functions or completion.earned is None][attempt] = completion
        scored: dict[Attempt, Verdict] = {}
        for batch in batches.values():
            scored.update(zip(batch, self._reward_manager.judge(list(batch.values())), strict=True))
        return {attempt: self.verdict(attempt.problem, ended[attempt], scored.get(attempt)) for attempt in ended}

    def verdict(self, problem: Problem, ending: Ending, scored: Verdict | None = None) -> Verdict:
        """`scored` is the reward manager's verdict, if the episode has one."""
        outcome = ending.outcome
        if isinstance(outcome, Failed):
            verdict = self._failed(problem, outcome)
        elif isinstance(outcome, Unfinished):
            verdict = self._unfinished(problem, outcome, scored)
        else:
            assert scored, "An agent returns a result only after a turn."
            verdict = _returned(problem, outcome, scored)
        counts = {
            "agent/calls": len(ending.responses),
            "agent/rows": ending.rows,
            "agent/failed": float(isinstance(outcome, Failed)),
            "agent/unfinished": float(isinstance(outcome, Unfinished)),
        }
        return replace(verdict, metrics={**verdict.metrics, **counts})

    def _failed(self, problem: Problem, failure: Failed) -> Verdict:
        cause = f"the agent {failure.cause.rstrip('.')}"
        kind = re.sub(r"\d+", "", cause.partition(": ")[0])
        self._warnings.once(kind, f"{problem.id}: {cause}. Such episodes are counted and left out.")
        return Verdict(failure.reason, None, detail=cause, failures={AGENT: cause})

    def _unfinished(self, problem: Problem, outcome: Unfinished, scored: Verdict | None) -> Verdict:
        if self._unfinished_reward is None and self._has_paid_below_zero:
            raise InputError(
                f"{problem.id}: an episode {outcome.cause}, and the agent gave it no reward. Its rewards go below 0, "
                "so a reward of 0 would pay the model for that. Begin again with the lowest, as in "
                "--set unfinished_reward=-1."
            )
        scored = scored or Verdict(Reason.CUT_OFF, 0.0)
        if scored.reward is None:
            return scored
        reward = scored.reward + (self._unfinished_reward or 0.0)
        return replace(scored, reason=Reason.CUT_OFF, reward=reward, detail=outcome.cause, inferred=False)


def _returned(problem: Problem, returned: Returned, scored: Verdict) -> Verdict:
    """Beside an answer with no reward, the turns' rewards are added to what the answer has earned."""
    if scored.reward is None:
        if scored.failures or problem.answer:
            return scored
        cause = "the agent returned an answer, and the record has no gold answer to grade it by"
        return replace(scored, failures={AGENT: cause})

    if scored.inferred and returned.turn_rewards:  # A sum of 1 is no win.
        scored = replace(scored, reason=Reason.SCORED, inferred=False)
    added = math.fsum(returned.turn_rewards) if returned.reward is None else 0.0
    logged = without_secrets(returned.logged)
    metrics = {f"logged/{name}": value for name, value in logged.items() if type(value) in (bool, int, float)}
    return replace(
        scored,
        reward=(scored.reward or 0.0) + added,
        extracted=scored.extracted if returned.reward is None else scored.extracted or returned.answer,
        metrics={**scored.metrics, **metrics},
        logged={**scored.logged, **logged},
        turn_rewards=returned.turn_rewards,
    )


def _completion(attempt: Attempt, ending: Ending) -> Completion:
    """The text is the agent's answer. If it returned only a reward, the model's last message stands for one."""
    outcome = ending.outcome
    last = ending.responses[-1]
    text = ""
    earned = None
    if isinstance(outcome, Returned):
        text = last.content if outcome.answer is None else outcome.answer
        if outcome.reward is not None:
            acc = outcome.logged.get("acc")
            earned = Earned(AGENT, outcome.reward, won=bool(acc) if acc in (0, 1) else None)
    return Completion(
        attempt.problem,
        text,
        cut_off=last.cut_off or isinstance(outcome, Unfinished),
        tokens=attempt.rollout.tokens,
        trainer_state=attempt.episode.trainer_state,
        messages=_as_messages(ending.responses),
        earned=earned,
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
