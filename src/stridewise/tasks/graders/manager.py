"""Turn responses into verdicts, by the built-in graders and by users' reward functions."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from stridewise.core.problems import Problem
from stridewise.core.verdicts import TRACKED_ACCURACY, TRACKED_NO_ANSWER, Reason, Verdict
from stridewise.tasks.graders.catalogue import GRADERS, Grader, name_for
from stridewise.tasks.graders.markers import AnswerText, without_thinking
from stridewise.tasks.graders.pool import Pool
from stridewise.tasks.graders.reward_arguments import Completion
from stridewise.tasks.graders.rewards import Rewards
from stridewise.tasks.graders.settings import UNGRADED, GradingSettings
from stridewise.tasks.graders.work import Work
from stridewise.utils import console
from stridewise.utils.errors import InputError, brief

__all__ = ["Completion", "RewardManager"]

_RUN_CODE = ("code", "code-output", "code-input", "reasoning-gym")
"""The graders that may run what a model wrote."""


class RewardManager:
    """Any thread may use it. Processes start when an answer first needs one, and end with the `with` block."""

    def __init__(self, settings: GradingSettings, pool: Pool | None = None) -> None:
        self._settings = settings
        self._rewards = Rewards(settings)
        self._pool = pool or Pool(settings)
        self._warnings = console.Warnings()
        self._tried = False
        self._tracks_accuracy = True
        self._changed: dict[GradingSettings, RewardManager] = {settings: self}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._pool.close()

    def with_changes(self, changes: Mapping[str, Any] | None) -> "RewardManager":
        """Return the manager of a set that has some grading settings of its own. It shares this one's processes."""
        if not changes:
            return self
        settings = self._settings.model_copy(update=changes)
        if settings not in self._changed:
            self._changed[settings] = RewardManager(settings, self._pool)
        return self._changed[settings]

    def of(self, problem: Problem) -> "RewardManager":
        return self.with_changes(problem.own_grading)

    @property
    def uses_grader(self) -> bool:
        """False if users' functions alone give the reward, so that problems need no gold answers."""
        return self._rewards.grader_weight is not None

    @property
    def has_functions(self) -> bool:
        """Whether `reward` is given."""
        return bool(self._settings.reward)

    @property
    def has_threshold(self) -> bool:
        return self._settings.reward_threshold is not None

    def judge(self, responses: Sequence[Completion]) -> list[Verdict]:
        """Judge each response by the rewards of its set. A function gets all of a set's responses in one call."""
        places: dict[RewardManager, list[int]] = {}
        for place, response in enumerate(responses):
            places.setdefault(self.of(response.problem), []).append(place)
        verdicts: dict[int, Verdict] = {}
        for manager, share in places.items():
            verdicts.update(zip(share, manager._judge_alike([responses[place] for place in share]), strict=True))
        return [verdicts[place] for place in range(len(responses))]

    def _judge_alike(self, responses: Sequence[Completion]) -> list[Verdict]:
        """In an environment, the grader is a term of the reward only if `reward` names it."""
        is_graded = self.uses_grader and (self.has_functions or responses[0].earned is None)
        verdicts = self.grade(responses) if is_graded else None
        if verdicts is None or self._settings.reward:
            verdicts = self._rewards.verdicts(responses, verdicts)
        for response, verdict in zip(responses, verdicts, strict=True):
            if verdict.reward is None:
                self._warn_once(response.problem, verdict.detail)
        return verdicts if is_graded else self._with_tracked_accuracy(responses, verdicts)

    def _with_tracked_accuracy(self, responses: Sequence[Completion], verdicts: list[Verdict]) -> list[Verdict]:
        """Add what the grader says to the metrics alone. The reward does not need it, so its failure stops nothing."""
        if not self._tracks_accuracy:
            return verdicts
        try:
            places = [place for place, response in enumerate(responses) if self._can_track(response.problem)]
            graded = self.grade([responses[place] for place in places]) if places else []
        except Exception as error:
            self._tracks_accuracy = False
            console.note(f"The grader's accuracy is not tracked beside the reward: {brief(error)}")
            return verdicts
        tracked = list(verdicts)
        for place, verdict in zip(places, graded, strict=True):
            if verdict.correct is not None:
                metrics = {
                    **verdicts[place].metrics,
                    TRACKED_ACCURACY: float(verdict.correct),
                    TRACKED_NO_ANSWER: float(verdict.reason is Reason.NO_ANSWER),
                }
                tracked[place] = replace(verdicts[place], metrics=metrics)
        return tracked

    def _can_track(self, problem: Problem) -> bool:
        """Say whether the problem has a gold answer, with a grader that runs nothing that the model wrote."""
        if problem.grader == UNGRADED or not problem.answer.strip():
            return False
        return name_for(problem, self._settings.grader) not in _RUN_CODE

    def try_functions(self, problems: Sequence[Problem]) -> None:
        """Refuse a reward that returns the wrong number of values, once, before a model loads."""
        if not self._tried:
            self._tried = True
            self._rewards.check_lengths(problems)

    def gold_faults(self, problems: Sequence[Problem]) -> list[str | None]:
        """Say why each problem's gold answer fails its own grader, or give None. Reward functions need no gold."""
        if self.has_threshold and not self.has_functions:
            raise InputError(
                "reward_threshold applies to reward functions and environments. Give --reward, or leave it out."
            )
        return self.grader_faults(problems) if self.uses_grader else [None] * len(problems)

    def grader_faults(self, problems: Sequence[Problem]) -> list[str | None]:
        faults = [self._fault(problem) for problem in problems]
        if any(name_for(problem, self._settings.grader) in _RUN_CODE for problem in problems):
            self._pool.sandbox.check()
        # Only an input can be well formed and still not give the stated output.
        jobs = {
            place: GRADERS["code-input"].compare(problem, problem.answer)
            for place, problem in enumerate(problems)
            if not faults[place] and problem.answer and name_for(problem, self._settings.grader) == "code-input"
        }
        for place, verdict in zip(jobs, self._resolve(list(jobs.values())), strict=True):
            if verdict.correct is False:
                faults[place] = f"it does not give the stated output ({verdict.detail or 'it is no list of arguments'})"
        self._try_scorer([p for p, fault in zip(problems, faults, strict=True) if not fault])
        return faults

    def _try_scorer(self, problems: Sequence[Problem]) -> None:
        """If reasoning-gym does not load in the sandbox, say so before a model loads."""
        if problem := next((p for p in problems if self._grader(p) is GRADERS["reasoning-gym"]), None):
            [verdict] = self._resolve([self._grader(problem).compare(problem, problem.answer)])
            if verdict.reward is None:
                raise InputError(
                    f"reasoning-gym's scorer cannot start ({verdict.detail}). The sandbox sees only this Python's own "
                    "environment, so install it there, and not with --user or on PYTHONPATH."
                )

    def same_answer(self, problem: Problem, a: str, b: str) -> bool:
        """Say whether two extracted answers count as one in a vote. Programs and inputs must have the same text."""
        grader = self._grader(problem)
        if a == b or not grader.needs_gold:
            return a == b
        kept = {key: value for key, value in problem.grading.items() if key == "options"}
        pairs = [(a, b), (b, a)]
        jobs = [grader.compare(replace(problem, answer=gold, grading=kept), other) for gold, other in pairs]
        return any(job is True for job in jobs) or bool(self._resolve(jobs[:1])[0].correct)

    def _grader(self, problem: Problem) -> Grader:
        return GRADERS[name_for(problem, self._settings.grader)]

    def _fault(self, problem: Problem) -> str | None:
        if problem.grader == UNGRADED:
            return None
        grader = self._grader(problem)
        return "it is empty" if grader.needs_gold and not problem.answer.strip() else grader.fault(problem)

    def grade(self, responses: Sequence[Completion]) -> list[Verdict]:
        """Grade with the built-in graders alone, and ignore any reward functions."""
        faults: dict[int, str | None] = {}
        answers: list[str | None] = []
        outcomes: list[Verdict | bool | Work] = []
        for response in responses:
            if response.problem.grader == UNGRADED:
                answers.append(None)
                outcomes.append(Verdict(Reason.SCORED, 0.0))
                continue
            problem, grader = response.problem, self._grader(response.problem)
            if id(problem) not in faults:
                faults[id(problem)] = self._fault(problem)
            text = without_thinking(response.text, response.thinking)
            answer = grader.find(AnswerText(text, response.cut_off, self.of(problem)._settings.strict, problem))
            answers.append(answer)
            if fault := faults[id(problem)]:
                outcomes.append(Verdict.of(Reason.GRADER_ERROR, detail=f"the gold answer cannot be used: {fault}"))
            elif answer is None:
                outcomes.append(Verdict.of(Reason.CUT_OFF if response.cut_off else Reason.NO_ANSWER))
            else:
                outcomes.append(grader.compare(problem, answer))
        verdicts = zip(self._resolve(outcomes), answers, strict=True)
        return [Verdict(verdict.reason, verdict.reward, answer, verdict.detail) for verdict, answer in verdicts]

    def _resolve(self, outcomes: Sequence[Verdict | bool | Work]) -> list[Verdict]:
        done = iter(self._pool.run([outcome for outcome in outcomes if isinstance(outcome, Work)]))
        known = {True: Verdict.of(Reason.RIGHT), False: Verdict.of(Reason.WRONG)}
        return [
            known[outcome] if isinstance(outcome, bool) else outcome if isinstance(outcome, Verdict) else next(done)
            for outcome in outcomes
        ]

    def _warn_once(self, problem: Problem, cause: str) -> None:
        kind = re.sub(r"\d+ values", "", cause.partition(": ")[0])
        self._warnings.once(kind, f"{problem.id}: {cause}. Such responses get no reward and are not trained on.")
