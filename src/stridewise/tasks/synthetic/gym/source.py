"""Ask a child process for the problems of reasoning-gym's tasks.

Its generators print, seed NumPy's global generator, may depend on Python's hash seed and may never return.

The problems do not depend on the run's seed, and are generated at every start, on every rank. Each question asks for
`<answer>` tags, unless a prompt template replaces that. Reward functions get the columns `question`, `answer`, `task`
and `metadata`. A few tasks, such as `graph_color`, have no gold answer, so no answer can be forced on them.
"""

import os
from collections.abc import Mapping
from contextlib import closing
from importlib.util import find_spec
from itertools import chain, zip_longest
from typing import Any

from pydantic import Field

from stridewise.core.problems import Message, Problem
from stridewise.core.settings import Settings
from stridewise.utils import console
from stridewise.utils.errors import InputError, import_extra, suggest
from stridewise.utils.processes import REPRODUCIBLE, START_SECONDS, Child, module_command

NAME = "reasoning-gym"
INSTRUCTION = "Put your final answer, and nothing else, between <answer> and </answer>."
PROBLEM_SECONDS = 120.0
"""A generator has this long for each problem."""


class GymSettings(Settings):
    gym: dict[str, dict[str, Any]] = Field({})
    """Options of reasoning-gym's tasks, as in `gym.chain_sum.max_terms = 3`."""
    gym_problems: int = Field(1000, ge=1, le=1_000_000)
    """The number of training problems for each reasoning-gym task."""
    gym_eval_problems: int = Field(100, ge=1, le=1_000_000)
    """The number of held-out problems for each reasoning-gym task."""


def is_gym(source: str) -> bool:
    return source.partition(":")[0].lower().replace("_", "-") == NAME


def problems(source: str, settings: GymSettings, held_out: bool, instructed: bool) -> list[Problem]:
    """The tasks take turns, so that the first problems of a mix cover all of them."""
    if not find_spec("reasoning_gym"):
        import_extra("reasoning_gym", NAME, source)
    tasks = list(dict.fromkeys(filter(None, map(str.strip, source.partition(":")[2].split(",")))))
    try:
        with closing(Child(module_command(f"{__package__}.generator"), os.environ | REPRODUCIBLE)) as child:
            known = child.receive(START_SECONDS)
            if not tasks:
                raise InputError(f"{source} names no task. Write {NAME}:NAME[,NAME], with any of: {', '.join(known)}.")
            if unknown := next((task for task in (*tasks, *settings.gym) if task not in known), None):
                raise InputError(f"{NAME} has no task '{unknown}'. {suggest(unknown, known)}")
            if not held_out and (unused := [task for task in settings.gym if task not in tasks]):
                console.warn(f"The options in gym.{unused[0]} do not affect training, since {source} lacks that task.")
            made = [_generate(child, task, settings, held_out, instructed) for task in tasks]
    except OSError as error:
        raise InputError(f"{NAME} cannot generate problems: {error}. Check its options and installation.") from None
    return list(filter(None, chain(*zip_longest(*made))))


def _generate(child: Child, task: str, settings: GymSettings, held_out: bool, instructed: bool) -> list[Problem]:
    split, setting = ("held-out", "gym_eval_problems") if held_out else ("training", "gym_problems")
    count, options = getattr(settings, setting), settings.gym.get(task, {})
    made: list[Problem] = []
    try:
        child.send([task, options, held_out, count])
        with console.Progress(f"{task}: {split} problem", count, log_every=10) as progress:
            while "question" in (reply := child.receive(PROBLEM_SECONDS)):
                where = f"{NAME}:{task}, {split} problem {len(made) + 1}"
                made.append(_problem(where, task, options, reply, instructed))
                progress.update(len(made))
    except TypeError as error:
        raise InputError(f"gym.{task}: {error}. Give numbers, texts, switches or lists of them.") from None
    except TimeoutError:
        raise InputError(f"{task} made no problem in {PROBLEM_SECONDS:g} s. Make it easier in gym.{task}.") from None
    if "error" in reply:
        raise InputError(reply["error"])
    if not made:
        raise InputError(f"{task} has so few distinct problems that none is a {split} problem. Widen gym.{task}.")
    if len(made) < count:
        console.warn(
            f"{task} gave only {len(made):,} distinct {split} problems, and {setting} is {count:,}. "
            f"For more, widen its options in gym.{task}."
        )
    return made


def _problem(where: str, task: str, options: Mapping[str, Any], made: Mapping[str, Any], instructed: bool) -> Problem:
    question, answer = made["question"], made["answer"]
    return Problem(
        where,
        (Message("user", f"{question}\n\n{INSTRUCTION}" if instructed else question),),
        answer,
        NAME,
        grading={"task": task, "config": options, "entry": made["entry"]},
        columns={"question": question, "answer": answer, "task": task, "metadata": made["metadata"]},
        subject=task,
    )
