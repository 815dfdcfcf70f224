"""`eval`: how well a model does on one or several sets of problems."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from stridewise.analysis.evaluation import Answered, Evaluation, Evaluator, Retrial, summarise
from stridewise.analysis.retrial import Retrier
from stridewise.commands.options import EvalOptions, MoreSettings
from stridewise.commands.verify import carried_prompts
from stridewise.config.recipes import EvalRecipe
from stridewise.config.resolve import flatten, resolve
from stridewise.methods.feedback.client import VerifierClient
from stridewise.methods.feedback.redirection import Redirector
from stridewise.methods.feedback.schedule import Cast
from stridewise.runs.folder import EvalFolder
from stridewise.runs.manifest import FORMAT, claim, read_manifest, refuse_changes, versions
from stridewise.session.data import fitting_problems, gradable_problems, is_environment, task_for
from stridewise.methods.phrase_files import finder_for, read_library
from stridewise.tasks.data.problems import ProblemSet
from stridewise.tasks.graders.manager import RewardManager
from stridewise.trainer.rollout import Sampling
from stridewise.utils import console, files
from stridewise.utils.errors import InputError
from stridewise.utils.paths import PathLike

if TYPE_CHECKING:
    from stridewise.engine.model.source import ModelSource


def evaluate(
    *, out: PathLike | None = None, settings: MoreSettings = None, **options: Unpack[EvalOptions]
) -> list[Evaluation]:
    """One Evaluation for each set in `data`. With `out`, the responses are kept there and the same call resumes."""
    out = Path(out).expanduser() if out else None
    verifier = resolve(EvalRecipe, settings or {}, options).feedback.verifier
    recipe = resolve(EvalRecipe, carried_prompts(verifier), settings or {}, options)
    library = read_library(recipe.patterns)
    if recipe.samples > 1 and not recipe.temperature:
        raise InputError("Greedy responses are all the same. Use --samples 1, or a --temperature above 0.")
    with RewardManager(recipe) as reward_manager, ExitStack() as stack:
        sets = [gradable_problems(source, recipe, reward_manager, True, recipe.limit) for source in recipe.data]

        from stridewise.engine.actors import sampler_for
        from stridewise.engine.model.model import load_model
        from stridewise.engine.model.source import ModelSource

        source = ModelSource(recipe)
        env = stack.enter_context(task_for(recipe, source.tokenizer, reward_manager))
        sets = [fitting_problems(found, recipe, env) for found in sets]
        client = _verifier_source(recipe, sets) if verifier else None
        with _store(out, recipe, source.revision, sets) as stores:
            sampler = sampler_for(load_model(source, recipe), recipe.cache_gb)
            sampling = Sampling(recipe.samples, recipe.max_new_tokens, recipe.temperature)
            evaluator = Evaluator(
                sampler,
                env,
                env.tokenizer,
                reward_manager.same_answer,
                sampling,
                recipe.seed,
                finder_for(library, env.tokenizer),
            )
            results = [
                summarise(found.name, _answer(evaluator, found, store), sampling, recipe.seed)
                for found, store in zip(sets, stores, strict=True)
            ]
            if client:
                cast = Cast(
                    VerifierClient(recipe.feedback, client.tokenizer, recipe.max_new_tokens),
                    Redirector(recipe.feedback, env, env.tokenizer, recipe.max_new_tokens),
                )
                retrier = Retrier(
                    evaluator, sampler_for(load_model(client, recipe), recipe.cache_gb), cast, recipe.retries
                )
                results = [replace(r, retrial=_retry(retrier, found)) for r, found in zip(results, sets, strict=True)]
            if out:
                files.write_lines(EvalFolder(out).results, map(asdict, results))
    return results


def _verifier_source(recipe: EvalRecipe, sets: Sequence[ProblemSet]) -> "ModelSource":
    from stridewise.engine.model.source import ModelSource

    if any(map(is_environment, recipe.data)) or any(problem.images for found in sets for problem in found.problems):
        raise InputError("A verifier reads text questions with one answer, not images or worlds. Leave out --verifier.")
    return ModelSource(recipe.model_copy(update={"model": recipe.feedback.verifier, "revision": None}))


def _retry(retrier: Retrier, found: ProblemSet) -> Retrial:
    with console.Progress(f"{found.name}: retry and vote", 2 * len(found.problems), log_every=10) as progress:
        return retrier.compare(found.problems, progress.update)


@contextmanager
def _store(
    out: Path | None, recipe: EvalRecipe, revision: str, sets: Sequence[ProblemSet]
) -> Iterator[Sequence[Path | None]]:
    """The file for each set's responses."""
    if out is None:
        yield [None] * len(sets)
        return
    identity = {"model_revision": revision, "data_hashes": [found.digest for found in sets]}
    settings = recipe.model_dump(mode="json")
    with claim(out, EvalFolder.MANIFEST):
        if (out / EvalFolder.MANIFEST).exists():
            before = read_manifest(out / EvalFolder.MANIFEST)
            then = {**settings, **before["settings"], **{key: before[key] for key in identity}}
            moved = {"model": None, "data": None}
            refuse_changes(out, dict(flatten(then | moved)), dict(flatten(settings | identity | moved)))
        files.write_json(
            out / EvalFolder.MANIFEST, {"format": FORMAT, **identity, "settings": settings, "versions": versions()}
        )
        yield [EvalFolder(out).responses(place) for place in range(len(sets))]


def _answer(evaluator: Evaluator, found: ProblemSet, store: Path | None) -> list[Answered]:
    answered = []
    if store:
        lines = files.read_lines(store)
        files.write_lines(store, lines)  # without a torn last line
        answered = [Answered.restored(line) for line in lines]
    with console.Progress(f"{found.name}: problem", len(found.problems), len(answered), log_every=10) as progress:
        for batch in evaluator.answer(found.problems, len(answered)):
            answered += batch
            if store:
                files.append_lines(store, (problem.stored() for problem in batch))
            progress.update(len(answered))
    return answered
