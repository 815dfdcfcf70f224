"""`eval` measures how well a model does on one or several sets of problems."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Unpack

from stridewise.analysis.answers import Answered
from stridewise.analysis.duplicates import fingerprint
from stridewise.analysis.evaluation import Evaluation, Retrial, summarise
from stridewise.analysis.evaluator import Evaluator
from stridewise.analysis.overlap import included_note, run_behind, trained_on
from stridewise.analysis.retrial import RetrialRunner
from stridewise.commands.options import EvalOptions, MoreSettings
from stridewise.config.configs import EvalConfig
from stridewise.config.resolve import resolve
from stridewise.core.protocols import POLICY
from stridewise.jobs.data import fitting_problems, gradable_problems, task_for
from stridewise.jobs.eval_store import SetStore, begun_manifest, open_stores
from stridewise.jobs.models import sources_for
from stridewise.jobs.resume import dated, with_recorded
from stridewise.jobs.samplers import check_sampler, samplers_for, with_sampler
from stridewise.jobs.writers import refuse_unreadable_images
from stridewise.methods.phrase_files import finder_for, read_library
from stridewise.runs.folder import EvalFolder
from stridewise.tasks.data.problems import ProblemSet
from stridewise.tasks.graders.manager import RewardManager
from stridewise.trainer.play import Sampling
from stridewise.utils import console, files
from stridewise.utils.errors import InputError
from stridewise.utils.paths import PathLike


def evaluate(
    *, out: PathLike | None = None, settings: MoreSettings = None, **options: Unpack[EvalOptions]
) -> list[Evaluation]:
    """Evaluate each set in `data`. With `out`, the responses are kept there and the same call resumes."""
    folder = EvalFolder(Path(out).expanduser()) if out else None
    carried = resolve(EvalConfig, settings or {}, options).retrying.carried
    config = resolve(EvalConfig, carried, settings or {}, options)
    check_sampler(config)
    before = begun_manifest(folder) if folder else None
    config = dated(config, before)
    if folder and before:
        config = with_recorded(config, before, folder.path, ("model", "data"))
    library = read_library(config.patterns)
    if config.sets.samples > 1 and not config.sampling.temperature:
        raise InputError("Greedy responses are all the same. Use --samples 1, or a --temperature above 0.")
    with RewardManager(config.task.grading) as reward_manager, ExitStack() as stack, console.collected() as warnings:
        sets = [
            gradable_problems(source, config.task, reward_manager, True, config.sets.limit)
            for source in config.sets.data
        ]

        from stridewise.engine.model.source import ModelSource

        source = ModelSource(config.model)
        if not before:
            source.tokenizer.template.refuse_unread_kwargs()
        env = stack.enter_context(task_for(config.task, source.tokenizer, reward_manager))
        sets = [fitting_problems(found, config.task, config.sampling.max_new_tokens, env) for found in sets]
        in_training = _count_in_training(config.model.model, sets)
        retrying = config.retrying
        sources = sources_for(source, config.model, retrying.needs.models)
        problems = (problem for found in sets for problem in found.problems)
        refuse_unreadable_images(retrying.needs.models, sources, problems)
        config = with_sampler(config, source, before)
        stores: Sequence[SetStore | None] = [None] * len(sets)
        if folder:
            stores = stack.enter_context(open_stores(folder, config, source, env, sets))
        samplers = stack.enter_context(samplers_for(config, sources))
        sampling = Sampling(config.sets.samples, config.sampling.max_new_tokens, config.sampling.temperature)
        finder = finder_for(library, env.tokenizer)
        same_answer = reward_manager.same_answer
        evaluator = Evaluator(samplers[POLICY], env, env.tokenizer, same_answer, sampling, config.seed, finder)
        results = []
        for found, store, count in zip(sets, stores, in_training, strict=True):
            result = summarise(found.name, _answer(evaluator, found, store), sampling, config.seed)
            results.append(replace(result, in_training=count, held_out=not count))
            has_more_work = retrying.on or len(results) < len(sets)
            if has_more_work and result.score is not None:  # A later failure cannot lose it.
                console.note(f"{result.data}: {'reward' if result.accuracy is None else 'accuracy'} {result.score:.3f}")
        if retrying.on and any(result.accuracy is None for result in results):
            console.warn("Retries are left out, since they compare accuracies. Return acc, or set reward_threshold.")
        elif retrying.on:
            tokenizers = {name: model.tokenizer for name, model in sources.items()}
            runner = RetrialRunner(evaluator, retrying.retrier(samplers, tokenizers, env, sampling))
            revisions = {name: sources[name].revision for name in retrying.needs.models}
            results = [
                replace(result, retrial=_retry(runner, found, store, revisions))
                for result, found, store in zip(results, sets, stores, strict=True)
            ]
        if folder:
            files.write_lines(folder.results, map(asdict, results))
    return [replace(result, warnings=tuple(warnings)) for result in results]


def _count_in_training(model: str, sets: Sequence[ProblemSet]) -> list[int]:
    """Count each set's problems that the model was trained on, if it lies in its run's folder, and warn of them."""
    run = run_behind(model)
    trained = trained_on(run) if run else set()
    counts = [sum(fingerprint(problem) in trained for problem in found.problems) if trained else 0 for found in sets]
    for found, count in zip(sets, counts, strict=True):
        if count:
            console.warn(included_note(found.name, count, len(found.problems)))
    return counts


def _retry(runner: RetrialRunner, found: ProblemSet, store: SetStore | None, revisions: Mapping[str, str]) -> Retrial:
    if store and (retrial := store.retrial(revisions)):
        return retrial
    with console.Progress(f"{found.name}: retry and vote", 2 * len(found.problems), log_every=10) as progress:
        retrial = runner.compare(found.problems, progress.update)
    if store:
        store.save_retrial(retrial, revisions)
    return retrial


def _answer(evaluator: Evaluator, found: ProblemSet, store: SetStore | None) -> list[Answered]:
    answered = store.answered() if store else []
    if store:
        evaluator = replace(evaluator, on_first_batch=store.save_scored)
    with console.Progress(f"{found.name}: problem", len(found.problems), len(answered), log_every=10) as progress:
        for batch in evaluator.answer(found.problems, len(answered)):
            answered += batch
            if store:
                store.append(batch)
            progress.update(len(answered))
    return answered
