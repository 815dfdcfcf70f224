"""Load problems and find what is wrong with them, before any weights load."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from stridewise import display
from stridewise.errors import InputError
from stridewise.recipe import RunRecipe, TaskRecipe, TrainRecipe
from stridewise.records import Problem
from stridewise.seams import Codec, Forcer
from stridewise.tasks.forcing import AnswerForcer, refuse_unprobeable
from stridewise.tasks.graders.judge import Judge
from stridewise.tasks.problems import ProblemSet, load_problems
from stridewise.tasks.question import QuestionEnv

T = TypeVar("T")
Task = QuestionEnv


@contextmanager
def task_for(recipe: TaskRecipe, codec: Codec, judge: Judge) -> Iterator[Task]:
    """The Env of the recipe's problems."""
    yield QuestionEnv(codec, judge, recipe.system_prompt)


def refuse_unfit(recipe: TrainRecipe, problems: Sequence[Problem]) -> None:
    """A method that cannot work on these problems says so before any weights load."""


def gradable_problems(
    source: str, recipe: TaskRecipe, judge: Judge, held_out: bool, limit: int | None = None
) -> ProblemSet:
    found = load_problems(source, recipe, held_out, need_answers=not recipe.reward)
    found = replace(found, problems=found.problems[:limit])
    faults = zip(found.problems, judge.gold_faults(found.problems), strict=True)
    return _without(found, [(p, f"its gold answer cannot be graded: {fault}") for p, fault in faults if fault], recipe)


def fitting_problems(found: ProblemSet, recipe: TaskRecipe, env: QuestionEnv) -> ProblemSet:
    context = env.codec.context
    tight = env.longer_than(found.problems, context - recipe.max_new_tokens)
    over = [
        (p, f"its prompt has {n:,} tokens, and the model's context is {context:,}") for p, n in tight if n >= context
    ]
    found = _without(found, over, recipe)
    if count := len(tight) - len(over):
        display.warn(
            f"{count:,} prompts of {found.name} leave less than max_new_tokens={recipe.max_new_tokens} of the model's "
            f"context of {context:,}. Their responses will be cut off sooner."
        )
    return found


def held_out_problems(recipe: RunRecipe, judge: Judge) -> ProblemSet | None:
    """`split` speaks of the training data alone."""
    unsplit = recipe.model_copy(update={"split": None})
    return gradable_problems(recipe.eval_data, unsplit, judge, True, recipe.eval_limit) if recipe.eval_data else None


def forcer_for(recipe: TrainRecipe, env: QuestionEnv, problems: Sequence[Problem]) -> tuple[Forcer, Codec] | None:
    """What the recipe's credit needs for its probes, if it has any. Problems that cannot be probed are refused."""
    if not recipe.credit_kind.probes:
        return None
    refuse_unprobeable(problems, env.judge, recipe.grader)
    return AnswerForcer(env.codec, env.judge, recipe.grader), env.codec


def without(records: Sequence[T], faults: Sequence[tuple[T, str, str]], skip: bool) -> list[T]:
    """Refuse the faulty records, or leave them out. A fault is the record, where it is, and what is wrong."""
    if not faults:
        return list(records)
    _, where, fault = faults[0]
    message = f"{where}: {fault.rstrip('.')}." + (f" {len(faults) - 1:,} more are like it." if faults[1:] else "")
    if len(faults) == len(records):
        raise InputError(f"{message} No usable record is left: mend the data.")
    if not skip:
        raise InputError(f"{message} Mend such records, or leave them out with --set skip_bad_rows=true.")
    display.warn(f"{message} Left out.")
    bad = {id(record) for record, _, _ in faults}
    return [record for record in records if id(record) not in bad]


def _without(found: ProblemSet, faults: Sequence[tuple[Problem, str]], recipe: TaskRecipe) -> ProblemSet:
    return replace(found, problems=without(found.problems, [(p, p.id, why) for p, why in faults], recipe.skip_bad_rows))
