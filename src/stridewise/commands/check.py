"""`check` finds the faults of data and reward before any training."""

import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Unpack

from stridewise.analysis.cheats import PROBLEMS_TRIED, paid_cheats
from stridewise.analysis.duplicates import ProblemIndex
from stridewise.commands.options import MoreSettings, TrainOptions
from stridewise.config.recipes import TrainRecipe
from stridewise.config.resolve import recipe_values, resolve
from stridewise.core.types import Problem, as_tokens
from stridewise.session.build import build_trainer, inputs_for, library_for
from stridewise.session.data import check_method_supports_task, environment_problems, task_for
from stridewise.tasks.data.problems import scan_problems
from stridewise.tasks.envs.question import QuestionEnv
from stridewise.tasks.envs.sources import is_environment
from stridewise.tasks.graders.manager import Completion, RewardManager
from stridewise.trainer.metrics import why_no_signal
from stridewise.trainer.reward_failures import RewardFailures
from stridewise.trainer.trainer import OnStep
from stridewise.utils import console
from stridewise.utils.paths import PathLike

if TYPE_CHECKING:
    from stridewise.engine.model.source import ModelSource

FAULTS_SHOWN = 20
TRIAL_GROUPS = 8
_BATCH = 256


class CheckRecipe(TrainRecipe):
    model: str = ""
    """Without one, only the data and the reward are checked."""


@dataclass(frozen=True)
class CheckReport:
    """What `check` found. The counts of unusable records cover the held-out data too."""

    ok: bool
    """Training would start with these settings."""
    problems: int
    """This counts the usable records of the training data."""
    graders: Mapping[str, int]
    """It says how many of them each grader has."""
    unreadable: int
    ungradable: int
    """This counts records whose gold answer fails its own grader."""
    duplicates: int
    eval_problems: int | None
    overlap: int | None
    """This counts held-out problems that are in the training data too."""
    faults: tuple[str, ...]
    """These are the first unusable records, each with its place and its fix."""
    warnings: tuple[str, ...]
    prompt: str | None
    """The first problem, as the model is given it if there is one."""
    answer: str | None
    too_long: int | None = None
    """This counts prompts that fill the model's context. This and what follows need a model."""
    stop_tokens: tuple[str, ...] | None = None
    groups: int | None = None
    """This counts the groups of a trial step."""
    groups_with_signal: int | None = None
    """This counts the groups whose responses did not all earn the same."""
    reward: float | None = None
    step_seconds: float | None = None
    """This is an estimate for a step in which no group is skipped."""


def check(
    recipe: PathLike | None = None,
    *,
    out: PathLike | None = None,
    settings: MoreSettings = None,
    on_step: OnStep | None = None,
    **options: Unpack[TrainOptions],
) -> CheckReport:
    """Find what is wrong with the data, and with a `model` try one step. It takes the arguments of `train`.

    Nothing is written, so `out` and `on_step` are ignored. Unusable records are reported. Data that cannot be read at
    all, or that the method or the model cannot take, raises InputError.
    """
    values = recipe_values(recipe) if recipe else {}
    values.pop("out", None)
    resolved = resolve(CheckRecipe, values, settings or {}, options, origin=recipe)
    with RewardManager(resolved) as reward_manager, ExitStack() as stack, console.collected() as printed:
        source = _source(resolved)
        env = stack.enter_context(task_for(resolved, source.tokenizer, reward_manager)) if source else None
        survey = _Survey(resolved, reward_manager, env)
        report = survey.report()
        failures = _try_reward(reward_manager, survey.sample, not source) if resolved.reward and survey.sample else []
        if survey.wide_sample and not is_environment(resolved.data):
            report = _with_warnings(report, paid_cheats(reward_manager, survey.wide_sample, bool(resolved.reward)))
        report = _with_warnings(report, failures)
        if source and env and survey.first and report.ok:
            report = _try_step(report, resolved, source, env, survey.first, survey.sample)
    return replace(report, warnings=tuple(dict.fromkeys([*printed, *report.warnings])))


def _source(recipe: CheckRecipe) -> "ModelSource | None":
    if not recipe.model:
        return None
    from stridewise.engine.model.source import ModelSource

    return ModelSource(recipe)


class _Survey:
    """A survey reads the data once, and keeps counts, fingerprints and a few problems."""

    def __init__(self, recipe: CheckRecipe, reward_manager: RewardManager, env: QuestionEnv | None) -> None:
        self._recipe, self._reward_manager, self._env = recipe, reward_manager, env
        self._counts: Counter[str] = Counter()
        self._faults: list[str] = []
        self.first: Problem | None = None
        self.sample: list[Problem] = []
        self.wide_sample: list[Problem] = []

    def report(self) -> CheckReport:
        recipe, counts = self._recipe, self._counts
        seen, graders = ProblemIndex(), Counter[str]()
        draw = random.Random(recipe.seed).random
        for number, problem in enumerate(self._usable(recipe.data, held_out=False)):
            if problem.images or not number:
                check_method_supports_task(recipe, [problem])
            seen.add(problem)
            graders[recipe.grader or problem.grader] += 1
            self.first = self.first or problem
            place = number if number < TRIAL_GROUPS else int(draw() * (number + 1))
            if place < TRIAL_GROUPS:
                self.sample[place : place + 1] = [problem]
            if (place := number if number < PROBLEMS_TRIED else place) < PROBLEMS_TRIED:
                self.wide_sample[place : place + 1] = [problem]
        held_out = None
        if recipe.eval_data:
            held_out = Counter(problem in seen for problem in self._usable(recipe.eval_data, True, recipe.eval_limit))
        empty = [recipe.data] * (not graders) + [recipe.eval_data] * (held_out is not None and not held_out)
        return CheckReport(
            ok=not empty and (recipe.skip_bad_rows or not self._faults),
            problems=graders.total(),
            graders=dict(graders),
            unreadable=counts["unreadable"],
            ungradable=counts["ungradable"],
            duplicates=seen.duplicates,
            eval_problems=None if held_out is None else held_out.total(),
            overlap=None if held_out is None else held_out[True],
            faults=(*self._faults, *(f"{source} has no usable problem." for source in empty)),
            warnings=tuple(self._warnings(seen, held_out[True] if held_out else 0)),
            prompt=f"{self.first.question}\n\n{self.first.prefill}".removesuffix("\n\n") if self.first else None,
            answer=self.first.answer if self.first else None,
            too_long=counts["too long"] if self._env else None,
        )

    def _usable(self, source: str, held_out: bool, limit: int | None = None) -> Iterator[Problem]:
        if is_environment(source):
            yield from environment_problems(source, self._for(held_out), held_out).problems[:limit]
            return
        problems = self._readable(source, held_out)
        taken = islice(problems, limit)
        while batch := list(islice(taken, _BATCH)):
            gradable = []
            for problem, fault in zip(batch, self._reward_manager.gold_faults(batch), strict=True):
                if fault:
                    self._refuse("ungradable", f"{problem.id}: its gold answer cannot be graded: {fault}.")
                else:
                    gradable.append(problem)
            yield from self._fitting(gradable, self._env) if self._env else gradable
        for _ in problems:  # training reads all of the file, even where it evaluates only its start
            pass

    def _for(self, held_out: bool) -> CheckRecipe:
        return self._recipe.model_copy(update={"split": None}) if held_out else self._recipe

    def _readable(self, source: str, held_out: bool) -> Iterator[Problem]:
        recipe = self._for(held_out)
        for found in scan_problems(source, recipe, held_out, need_answers=not recipe.reward):
            if isinstance(found, Problem):
                yield found
            else:
                self._refuse("unreadable", str(found))

    def _fitting(self, problems: Sequence[Problem], env: QuestionEnv) -> list[Problem]:
        context, over = env.tokenizer.context, set()
        for problem, length in env.longer_than(problems, context - self._recipe.max_new_tokens):
            if length < context:
                self._counts["tight"] += 1
                continue
            over.add(id(problem))
            fault = f"{problem.id}: its prompt has {length:,} tokens, and the model's context is {context:,}."
            self._refuse("too long", fault)
        return [problem for problem in problems if id(problem) not in over]

    def _refuse(self, kind: str, fault: str) -> None:
        self._counts[kind] += 1
        if self._counts[kind] <= FAULTS_SHOWN:
            self._faults.append(fault)

    def _warnings(self, seen: ProblemIndex, overlap: int) -> Iterator[str]:
        yield from self._recipe.warnings()
        if seen.duplicates:
            yield f"{seen.duplicates:,} problems repeat an earlier one, and will be drawn more often."
        if seen.conflicts:
            yield f"{seen.conflicts:,} repeats have another answer than before. The first is {seen.first_conflict}."
        if overlap:
            yield f"{overlap:,} held-out problems occur in training too, which flatters the held-out score."
        if tight := self._counts["tight"]:
            yield f"{tight:,} prompts leave less than max_new_tokens={self._recipe.max_new_tokens} of the context."


def _with_warnings(report: CheckReport, warnings: Sequence[str]) -> CheckReport:
    return replace(report, warnings=(*report.warnings, *warnings))


def _try_reward(reward_manager: RewardManager, problems: Sequence[Problem], decisive: bool) -> list[str]:
    """Call the reward functions on responses that just state the gold answer. A model's own responses say more."""
    texts = [f"The answer is \\boxed{{{problem.answer}}}." for problem in problems]
    verdicts = reward_manager.judge(
        [Completion(p, t, False, False, as_tokens([0])) for p, t in zip(problems, texts, strict=True)]
    )
    if decisive:
        RewardFailures().count([[verdict] for verdict in verdicts], enough=True)
    failed = [verdict.detail for verdict in verdicts if verdict.reward is None]
    return (
        [f"The reward gave no score to {len(failed)} of {len(verdicts)} made-up responses: {failed[0]}"]
        if failed
        else []
    )


def _try_step(
    report: CheckReport,
    recipe: CheckRecipe,
    source: "ModelSource",
    env: QuestionEnv,
    first: Problem,
    sample: Sequence[Problem],
) -> CheckReport:
    """Run a real step on a few groups, whose update is thrown away with the model."""
    count = min(recipe.prompts, TRIAL_GROUPS)
    console.note(f"Trying a step of {count} groups of {recipe.group_size} responses.")
    trial = recipe.model_copy(update={"prompts": count, "keep_uniform": True})
    groups, metrics = build_trainer(trial, inputs_for(trial, source, library_for(trial, sample)), env, sample).step(1)
    signal = round(count * (1 - float(metrics["uniform_groups"] or 0)))
    warnings = []
    if not signal:
        warnings.append(f"No group would teach anything. {why_no_signal(groups) if groups else ''}".strip())
    elif float(metrics["cut_off"] or 0) > 0.5:
        warnings.append("Most responses were cut off: raise --max-new-tokens.")
    tokenizer = source.tokenizer.hf
    prompt = (
        groups[0].prompt if is_environment(recipe.data) else env.prompt(first)
    )  # an environment has one only in an episode
    return replace(
        _with_warnings(report, warnings),
        prompt=tokenizer.decode(prompt.tolist(), clean_up_tokenization_spaces=False),
        stop_tokens=tuple(tokenizer.decode([token]) for token in sorted(env.tokenizer.stop_ids)),
        groups=count,
        groups_with_signal=signal,
        reward=None if metrics["reward"] is None else float(metrics["reward"]),
        step_seconds=float(metrics["seconds"] or 0) * recipe.prompts / count,
    )
