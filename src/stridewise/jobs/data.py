"""Load problems and find what is wrong with them, before any weights load."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import TypeVar

from stridewise.config.configs import TrainConfig
from stridewise.config.mixtures import Data, Mixture, sources_of
from stridewise.config.parts import HeldOutSettings, TaskSettings
from stridewise.config.places import with_values
from stridewise.core.problems import Problem
from stridewise.core.protocols import AnswerProbe, Tokenizer
from stridewise.jobs.mixtures import mixed, set_tasks
from stridewise.tasks.agents.env import AgentEnv
from stridewise.tasks.agents.problems import agent_problems
from stridewise.tasks.data.conversations import hashed_extras
from stridewise.tasks.data.problems import ProblemSet, load_problems, skips_bad_rows
from stridewise.tasks.envs.factory_records import FactoryRecord, factory_problems
from stridewise.tasks.envs.sources import is_environment, list_env_problems, maker_of
from stridewise.tasks.envs.task import TaskEnv
from stridewise.tasks.graders.manager import RewardManager
from stridewise.tasks.graders.probes import GraderProbe, why_unprobeable
from stridewise.tasks.graders.settings import UNGRADED
from stridewise.tasks.tools.env import ToolEnv
from stridewise.tasks.tools.toolbox import Toolbox
from stridewise.utils import console
from stridewise.utils.errors import InputError
from stridewise.utils.user_code import Spec, split_weight

T = TypeVar("T")


@contextmanager
def task_for(task: TaskSettings, tokenizer: Tokenizer, reward_manager: RewardManager) -> Iterator[TaskEnv]:
    """Open the Env of the task's problems."""
    questions = ToolEnv(
        tokenizer, reward_manager, task.system_prompt, toolbox=toolbox_for(task), tools_column=task.reading.tools_column
    )
    with closing(questions), ExitStack() as stack:
        agent = None
        if task.agent.agent:
            agent = stack.enter_context(closing(AgentEnv(task.agent, questions, task.environment.max_turns)))
        yield stack.enter_context(closing(TaskEnv(questions, task.environment, agent)))


def toolbox_for(task: TaskSettings) -> Toolbox:
    from stridewise.engine.model.tool_format import schema_of

    return Toolbox(task.tools, task.grading, schema_of)


def has_environment(data: Data, task: TaskSettings) -> bool:
    """Say whether an environment answers the turns of any of these problems."""
    return bool(task.environment.environment_factory) or any(map(is_environment, sources_of(data)))


def environment_problems(source: Spec, task: TaskSettings, held_out: bool, needs_expert: bool = False) -> ProblemSet:
    """List the problems of an environment, or read the records of an `environment_factory`."""
    factories = task.environment.environment_factory
    if task.agent.agent:
        raise InputError("An agent runs its own environment. Give it records as --data, and no environment_factory.")
    uses_grader = any(split_weight(term)[0] == "grader" for term in task.grading.reward)
    if not is_environment(source):
        return factory_problems(source, factories, task.reading, held_out, need_answers=uses_grader)
    if factories:
        raise InputError(f"{source} is an environment itself. Give it or environment_factory, and not both.")
    if uses_grader:
        raise InputError(
            f"{source} has no gold answers for the grader. Leave `grader` out of --reward: an environment's own "
            "rewards always count."
        )
    if task.reading.prompt_template:
        console.warn(f"prompt_template does not apply to {source}, which writes its own observations.")
    return list_env_problems(source, task.reading.reading(held_out), task.environment.world_seconds, needs_expert)


def gradable_problems(
    source: Data,
    task: TaskSettings,
    reward_manager: RewardManager,
    held_out: bool,
    limit: int | None = None,
    optional: bool = False,
) -> ProblemSet:
    """With `optional`, the method learns without rewards, so questions that cannot be graded are left ungraded."""
    if isinstance(source, Mixture):
        tasks = set_tasks(source, task, reward_manager)
        sets = [gradable_problems(t.source, t.task, t.reward_manager, held_out, limit, optional) for t in tasks]
        return mixed(source, tasks, sets)
    if has_environment(source, task):
        found = environment_problems(source, task, held_out)
        found = replace(found, problems=found.problems[:limit])
        if not (reward_manager.uses_grader and reward_manager.has_functions):
            return found
        faults = reward_manager.gold_faults([_as_read(problem) for problem in found.problems])
        return _without_ungradable(found, faults, skips_bad_rows(source, task.reading))
    if task.agent.agent:
        found = agent_problems(source, task.agent, task.reading, held_out, has_tools=bool(task.tools.tools))
        found = replace(found, problems=found.problems[:limit])
        reward_manager.try_functions(found.problems)
        return found
    try:
        return _graded_questions(source, task, reward_manager, held_out, limit)
    except InputError as error:
        if not optional or reward_manager.has_functions or reward_manager.has_threshold:
            raise
        found = load_problems(source, task.reading, held_out, need_answers=False)  # Any other fault is raised again.
        console.warn(
            f"The responses to {found.name} are not graded, which this method does not need. Grading fails: {error}"
        )
        ungraded = [replace(problem, grader=UNGRADED) for problem in found.problems[:limit]]
        return replace(_hashed_with_tools(found, task), problems=ungraded)


def _graded_questions(
    source: Spec, task: TaskSettings, reward_manager: RewardManager, held_out: bool, limit: int | None
) -> ProblemSet:
    found = load_problems(source, task.reading, held_out, need_answers=reward_manager.uses_grader)
    found = replace(_hashed_with_tools(found, task), problems=found.problems[:limit])
    reward_manager.try_functions(found.problems)
    return _without_ungradable(found, reward_manager.gold_faults(found.problems), skips_bad_rows(source, task.reading))


def _without_ungradable(found: ProblemSet, faults: Sequence[str | None], skip: bool) -> ProblemSet:
    pairs = zip(found.problems, faults, strict=True)
    ungradable = [(problem, f"its gold answer cannot be graded: {fault}") for problem, fault in pairs if fault]
    return _without(found, ungradable, skip)


def _as_read(problem: Problem) -> Problem:
    maker = maker_of(problem)
    return maker.problem if isinstance(maker, FactoryRecord) else problem


def fitting_problems(found: ProblemSet, task: TaskSettings, max_new_tokens: int, env: TaskEnv) -> ProblemSet:
    """Asking the Env about each problem opens its environment, so a broken one shows before any weights load."""
    found = _without(found, _prompt_faults(found.problems, env), task.reading.skip_bad_rows)
    questions = [problem for problem in found.problems if not env.has_state(problem)]
    context = env.tokenizer.context
    tight = env.questions.longer_than(questions, context - max_new_tokens)
    over = [
        (p, f"its prompt has {n:,} tokens, and the model's context is {context:,}") for p, n in tight if n >= context
    ]
    found = _without(found, over, task.reading.skip_bad_rows)
    if count := len(tight) - len(over):
        console.warn(
            f"{count:,} prompts of {found.name} leave less than max_new_tokens={max_new_tokens} of the model's "
            f"context of {context:,}. Their responses will be cut off sooner."
        )
    return found


def _prompt_faults(problems: Sequence[Problem], env: TaskEnv) -> list[tuple[Problem, str]]:
    """Check the questions, and the records of factories with a stand-in for what `reset` will add."""
    prompted: list[tuple[Problem, Problem]] = []
    for problem in problems:
        maker = maker_of(problem)
        if not env.has_state(problem):
            prompted.append((problem, problem))
        elif isinstance(maker, FactoryRecord):
            prompted.append((problem, maker.posed("1")))
    faults = {id(posed): fault for posed, fault in env.questions.prompt_faults([posed for _, posed in prompted])}
    return [(problem, faults[id(posed)]) for problem, posed in prompted if id(posed) in faults]


def held_out_problems(
    evaluation: HeldOutSettings, task: TaskSettings, reward_manager: RewardManager
) -> ProblemSet | None:
    if not evaluation.eval_data:
        return None
    return gradable_problems(evaluation.eval_data, unsplit(task), reward_manager, True, evaluation.eval_limit)


def unsplit(task: TaskSettings) -> TaskSettings:
    """Return the settings for held-out problems, since `split` speaks of the training data alone."""
    return with_values(task, {"split": None})


def answer_probe_for(config: TrainConfig, env: TaskEnv, problems: Sequence[Problem]) -> AnswerProbe | None:
    """Return what forces answers, if the method has a use for that and every problem allows it."""
    needs = config.method.needs
    if not (needs.forced_answers or needs.may_force_answers):
        return None
    grader = config.task.grading.grader
    if played := next(filter(env.has_state, problems), None):
        obstacle: str | None = f"{played.id} is played in an environment or by an agent"
    else:
        obstacle = why_unprobeable(problems, env.reward_manager, grader)
    if obstacle and needs.forced_answers:
        raise InputError(
            f"{obstacle}, so no answer can be forced in the middle of a response. "
            "Leave out shape.potential, or make it rollout."
        )
    return None if obstacle else GraderProbe(env.tokenizer, env.reward_manager, grader)


def without(records: Sequence[T], faults: Sequence[tuple[T, str, str]], skip: bool) -> list[T]:
    """Refuse the faulty records, or leave them out. A fault is the record, where it is, and what is wrong."""
    if not faults:
        return list(records)
    _, where, fault = faults[0]
    message = f"{where}: {fault.rstrip('.')}." + (f" {len(faults) - 1:,} more are like it." if faults[1:] else "")
    if len(faults) == len(records):
        raise InputError(f"{message} No usable record is left: fix the data.")
    if not skip:
        raise InputError(f"{message} Fix such records, or leave them out with --set skip_bad_rows=true.")
    console.warn(f"{message} Left out {len(faults):,} of {len(records):,} rows.")
    bad = {id(record) for record, _, _ in faults}
    return [record for record in records if id(record) not in bad]


def _hashed_with_tools(found: ProblemSet, task: TaskSettings) -> ProblemSet:
    """A record's tools and calls are part of its prompt, so a run does not resume with other ones."""
    digest = found.digest
    for place, problem in enumerate(found.problems):
        if extras := hashed_extras(problem, task.reading.tools_column):
            described = json.dumps([digest, place, *extras], default=str)
            digest = hashlib.sha256(described.encode()).hexdigest()
    return replace(found, digest=digest)


def _without(found: ProblemSet, faults: Sequence[tuple[Problem, str]], skip: bool) -> ProblemSet:
    return replace(found, problems=without(found.problems, [(p, p.id, why) for p, why in faults], skip))
