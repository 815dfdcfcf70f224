"""`sft`: supervised warm-up, on the learner and in the run folder of `train`."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Unpack

from stridewise.commands.options import MoreSettings, SftOptions
from stridewise.config.recipes import SftRecipe
from stridewise.core.loss import Loss
from stridewise.core.protocols import Tokenizer
from stridewise.core.ranks import Ranks
from stridewise.core.types import Group, Metrics
from stridewise.runs.folder import RunFolder
from stridewise.session.data import (
    Task,
    environment_problems,
    fitting_problems,
    held_out_problems,
    is_environment,
    task_for,
    without,
)
from stridewise.session.driver import Work
from stridewise.session.experts import expert_batches
from stridewise.session.lessons import lessons
from stridewise.session.run import Run, evaluator_for, opened, run_recipe
from stridewise.tasks.data.demonstrations import from_records, from_rollouts
from stridewise.tasks.data.problems import ProblemSet
from stridewise.tasks.data.readers.cells import RowError
from stridewise.tasks.data.readers.rows import read_rows, scan_rows
from stridewise.tasks.graders.manager import RewardManager
from stridewise.trainer.data_order import Order
from stridewise.utils.errors import InputError
from stridewise.utils.paths import PathLike

if TYPE_CHECKING:
    from stridewise.engine.model.source import ModelSource


def sft(
    recipe: PathLike | None = None,
    *,
    out: PathLike | None = None,
    settings: MoreSettings = None,
    **options: Unpack[SftOptions],
) -> Run:
    """Imitate a file's responses, a run's right rollouts or a world's expert. The same call again resumes."""
    resolved, folder = run_recipe(SftRecipe, recipe, out, settings or {}, options)
    with opened(folder, "sft", resolved) as run, RewardManager(resolved) as reward_manager, ExitStack() as stack:
        resolved = run.recipe
        data = _read(resolved)
        held_out = held_out_problems(
            resolved.model_copy(update={"question_column": None, "answer_column": None}), reward_manager
        )
        source = run.source()
        env = stack.enter_context(task_for(resolved, source.tokenizer, reward_manager))
        if isinstance(data, ProblemSet):
            batches, digest = expert_batches(data, env, resolved, run.ranks), data.digest
        else:
            examples = _fitting(data(source.tokenizer), resolved, source.tokenizer.context)
            batches, digest = Order(examples, resolved.prompts, resolved.seed).batch, _digest(examples)
        held_out = held_out and fitting_problems(held_out, resolved, env)
        hashes = {"data": digest, "eval_data": held_out.digest if held_out else None}
        return run.finish(
            source, hashes, lambda: _work(resolved, source, env, reward_manager, batches, held_out, run.ranks)
        )


def _read(recipe: SftRecipe) -> ProblemSet | Callable[[Tokenizer], list[Group]]:
    """A world's problems, or examples to be tokenized. Their faults are found before a tokenizer loads."""
    if is_environment(recipe.data):
        return environment_problems(recipe.data, recipe, held_out=False, needs_expert=True)
    earlier = RunFolder(Path(recipe.data).expanduser())
    if earlier.begun:
        rows = (row for step in earlier.steps("rollouts") for row in read_rows(str(earlier.rollouts(step))))
        return lambda tokenizer: list(from_rollouts(rows, tokenizer))
    reading = recipe.reading(held_out=False)
    records = list(from_records(scan_rows(recipe.data, reading), recipe.question_column, recipe.answer_column))
    records = without(
        records, [(r, r.where, r.reason) for r in records if isinstance(r, RowError)], recipe.skip_bad_rows
    )
    taught = lessons([r for r in records if not isinstance(r, RowError)], recipe)
    return lambda tokenizer: [lesson.tokenized(tokenizer, recipe.system_prompt) for lesson in taught]


def _fitting(examples: Sequence[Group], recipe: SftRecipe, context: int) -> list[Group]:
    if not examples:
        raise InputError(
            f"{recipe.data} holds nothing to imitate. Give prompts with responses, or a run with right rollouts."
        )
    lengths = ((example, len(example.prompt) + len(example.rollouts[0].tokens)) for example in examples)
    faults = [
        (e, e.problem.id, f"it has {n:,} tokens, and the model's context is {context:,}")
        for e, n in lengths
        if n > context
    ]
    return without(examples, faults, recipe.skip_bad_rows)


def _digest(examples: Sequence[Group]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        for array in (example.prompt, example.rollouts[0].tokens, example.rollouts[0].mask):
            digest.update(len(array).to_bytes(8) + array.tobytes())
    return digest.hexdigest()


def _work(
    recipe: SftRecipe,
    source: "ModelSource",
    env: Task,
    reward_manager: RewardManager,
    batches: Callable[[int], Sequence[Group]],
    held_out: ProblemSet | None,
    ranks: Ranks,
) -> Work:
    from stridewise.engine.actors import actor_for
    from stridewise.engine.model.model import load_model

    network = load_model(source, recipe, recipe, recipe.seed)
    actor = actor_for(network, recipe, 1.0, recipe.cache_gb, needs_reference=False, ranks=ranks)

    def step(number: int, commit: Callable[[], None]) -> Metrics:
        started = perf_counter()
        batch = batches(number)
        commit()
        updated = actor.learner.update(batch, Loss(), number)
        actor.learner.publish()
        kept = {name: updated.get(name) for name in ("trained_tokens", "grad_norm", "lr")}
        return {"loss": updated.get("nll"), **kept, "sampled_tokens": 0, "seconds": perf_counter() - started}

    return Work(
        step, {"policy": actor.learner}, evaluator_for(recipe, actor.sampler, env, reward_manager, ranks), held_out
    )
