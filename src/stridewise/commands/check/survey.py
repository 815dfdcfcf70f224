"""Read the data once, and count what is wrong with it."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

from stridewise.analysis.cheats import PROBLEMS_TRIED
from stridewise.analysis.duplicates import ProblemIndex
from stridewise.analysis.overlap import overlap_note
from stridewise.commands.check.report import CheckConfig, CheckReport
from stridewise.commands.check.trial import TRIAL_GROUPS
from stridewise.config.mixtures import Data
from stridewise.core.problems import Problem
from stridewise.jobs.data import gradable_problems, has_environment, unsplit
from stridewise.jobs.mixtures import SetTask, set_tasks
from stridewise.jobs.planning.workload import with_most_text
from stridewise.tasks.data.problems import scan_problems, skips_bad_rows
from stridewise.tasks.envs.question import QuestionEnv
from stridewise.tasks.graders.manager import RewardManager

FAULTS_SHOWN = 20
_BATCH = 256


class Survey:
    """A survey reads the data once, and keeps counts, fingerprints and a few problems."""

    def __init__(self, config: CheckConfig, reward_manager: RewardManager, env: QuestionEnv | None) -> None:
        self._config, self._reward_manager, self._env = config, reward_manager, env
        self._counts: Counter[str] = Counter()
        self._faults: list[str] = []
        self._left_out: list[str] = []
        """Training would go on without the records that have these faults."""
        self.first: Problem | None = None
        self.sample: list[Problem] = []
        self.wide_sample: list[Problem] = []
        self.longest: list[Problem] = []
        """The problems with the most text, among others."""

    def report(self) -> CheckReport:
        config, counts = self._config, self._counts
        seen, graders = ProblemIndex(), Counter[str]()
        draw = random.Random(config.seed).random
        for number, problem in enumerate(self._usable(config.batches.data, held_out=False)):
            seen.add(problem)
            graders[(problem.own_grading or {}).get("grader") or config.task.grading.grader or problem.grader] += 1
            self.first = self.first or problem
            self.longest.append(problem)
            if len(self.longest) > _BATCH:
                self.longest = with_most_text(self.longest)
            place = number if number < TRIAL_GROUPS else int(draw() * (number + 1))
            if place < TRIAL_GROUPS:
                self.sample[place : place + 1] = [problem]
            if (place := number if number < PROBLEMS_TRIED else place) < PROBLEMS_TRIED:
                self.wide_sample[place : place + 1] = [problem]
        held_out = None
        if config.evaluation.eval_data:
            held_out = Counter(
                problem in seen
                for problem in self._usable(config.evaluation.eval_data, True, config.evaluation.eval_limit)
            )
        empty = [config.batches.data] * (not graders) + [config.evaluation.eval_data] * (
            held_out is not None and not held_out
        )
        return CheckReport(
            ok=not empty and not self._faults,
            problems=graders.total(),
            graders=dict(graders),
            unreadable=counts["unreadable"],
            ungradable=counts["ungradable"],
            duplicates=seen.duplicates,
            eval_problems=None if held_out is None else held_out.total(),
            overlap=None if held_out is None else held_out[True],
            faults=(*self._faults, *self._left_out, *(f"{source} has no usable problem." for source in empty)),
            warnings=tuple(self._warnings(seen, held_out)),
            prompt=f"{self.first.question}\n\n{self.first.prefill}".removesuffix("\n\n") if self.first else None,
            answer=self.first.answer if self.first else None,
            too_long=counts["too long"] if self._env else None,
        )

    def _usable(self, data: Data, held_out: bool, limit: int | None = None) -> Iterator[Problem]:
        task = unsplit(self._config.task) if held_out else self._config.task
        for one in set_tasks(data, task, self._reward_manager):
            yield from map(one.labelled, self._usable_in(one, held_out, limit))

    def _usable_in(self, one: SetTask, held_out: bool, limit: int | None) -> Iterator[Problem]:
        if one.task.agent.agent or has_environment(one.source, one.task):
            if self._env:
                self._env.prompt_faults([])  # It raises a fault that every prompt would have.
            yield from gradable_problems(one.source, one.task, one.reward_manager, held_out, limit).problems
            return
        if self._config.method.needs.rewards_optional and not held_out:
            found = gradable_problems(one.source, one.task, one.reward_manager, held_out, optional=True)
            yield from self._showable(found.problems)
            return
        skipped = skips_bad_rows(one.source, one.task.reading)
        problems = self._readable(one, held_out, skipped)
        taken = islice(problems, limit)
        while batch := list(islice(taken, _BATCH)):
            gradable = []
            for problem, fault in zip(batch, one.reward_manager.gold_faults(batch), strict=True):
                if fault:
                    self._refuse("ungradable", f"{problem.id}: its gold answer cannot be graded: {fault}.", skipped)
                else:
                    gradable.append(problem)
            yield from self._showable(gradable)
        for _ in problems:  # training reads all of the file, even where it evaluates only its start
            pass

    def _readable(self, one: SetTask, held_out: bool, skipped: bool) -> Iterator[Problem]:
        need_answers = one.reward_manager.uses_grader
        for found in scan_problems(one.source, one.task.reading, held_out, need_answers=need_answers):
            if isinstance(found, Problem):
                yield found
            else:
                self._refuse("unreadable", str(found), skipped)

    def _showable(self, problems: Sequence[Problem]) -> Sequence[Problem]:
        """Return the problems whose prompts reach the model whole and fit its context, or all if there is no model."""
        return self._fitting(self._shown_whole(problems, self._env), self._env) if self._env else problems

    def _shown_whole(self, problems: Sequence[Problem], env: QuestionEnv) -> list[Problem]:
        faults = env.prompt_faults(problems)
        for problem, reason in faults:
            self._refuse("unreadable", f"{problem.id}: {reason}", self._config.task.reading.skip_bad_rows)
        refused = {id(problem) for problem, _ in faults}
        return [problem for problem in problems if id(problem) not in refused]

    def _fitting(self, problems: Sequence[Problem], env: QuestionEnv) -> list[Problem]:
        context, over = env.tokenizer.context, set()
        for problem, length in env.longer_than(problems, context - self._config.sampling.max_new_tokens):
            if length < context:
                self._counts["tight"] += 1
                continue
            over.add(id(problem))
            fault = f"{problem.id}: its prompt has {length:,} tokens, and the model's context is {context:,}."
            self._refuse("too long", fault, self._config.task.reading.skip_bad_rows)
        return [problem for problem in problems if id(problem) not in over]

    def _refuse(self, kind: str, fault: str, skipped: bool) -> None:
        self._counts[kind] += 1
        self._counts["left out"] += skipped
        if self._counts[kind] <= FAULTS_SHOWN or not (skipped or self._faults):
            (self._left_out if skipped else self._faults).append(fault)

    def _warnings(self, seen: ProblemIndex, held_out: Counter[bool] | None) -> Iterator[str]:
        """`held_out` counts the held-out problems by whether they occur in training too."""
        yield from self._config.warnings()
        if self._left_out and not self._config.task.reading.skip_bad_rows:
            yield f"{self._counts['left out']:,} unusable rows of a benchmark will be left out."
        if seen.duplicates:
            yield f"{seen.duplicates:,} problems repeat an earlier one, and will be drawn more often."
        if seen.conflicts:
            yield f"{seen.conflicts:,} repeats have another answer than before. The first is {seen.first_conflict}."
        if held_out and held_out[True]:
            yield overlap_note(held_out[True], held_out=bool(held_out[False]))
        if tight := self._counts["tight"]:
            limit = self._config.sampling.max_new_tokens
            yield f"{tight:,} prompts leave less than max_new_tokens={limit} of the context."
