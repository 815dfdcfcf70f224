"""A run of `train` or `sft`, from top to bottom: resolve, check, plan, build, loop and export.

Every rank goes through all of this. `ranks.lead` marks what the first rank does alone, for all of them.
"""

from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from stridewise.analysis.diagnosis.watch import diagnose_run
from stridewise.analysis.evaluation import Evaluation
from stridewise.config.configs import RunConfig, SftConfig, TrainConfig
from stridewise.core.ranks import Ranks
from stridewise.engine.cpu.memory import keeping_freed_memory, release_freed_memory
from stridewise.jobs import imitation, reinforcement
from stridewise.jobs.checkpoints import Checkpoints
from stridewise.jobs.code import running_code
from stridewise.jobs.export import export_result
from stridewise.jobs.held_out import HeldOutCurve
from stridewise.jobs.inputs import Inputs, completed
from stridewise.jobs.launch import ranks_of, refuse_unshared
from stridewise.jobs.loop import Loop
from stridewise.jobs.opening import begin_work, checked_manifest, is_finished, with_recorded_sampler, write_descriptions
from stridewise.jobs.restoring import restore
from stridewise.jobs.scores import stored_evaluation
from stridewise.jobs.start import Start, resolve_start
from stridewise.jobs.watching import DiagnosisPrinter, Watcher
from stridewise.runs.folder import RunFolder
from stridewise.runs.locking import claim
from stridewise.runs.manifest import Manifest
from stridewise.trainer.on_step import OnStep
from stridewise.trainer.trainer import Trainer
from stridewise.utils import console
from stridewise.utils.errors import InputError
from stridewise.utils.paths import PathLike


@dataclass(frozen=True)
class Run:
    """A run that has finished, or that `on_step` has stopped."""

    folder: Path
    model: Path
    """The folder that `from_pretrained` loads."""
    steps: int
    before: Evaluation | None
    """The starting model's score on the held-out problems, if the run has any. `after` is the trained model's."""
    after: Evaluation | None
    warnings: tuple[str, ...] = field(default=(), compare=False)
    """The diagnoses of the whole run, the likeliest cause first, and then the other warnings of this call."""


def run(
    config: RunConfig,
    folder: RunFolder,
    on_step: OnStep | None = None,
    from_checkpoint: PathLike | None = None,
    shared_starts: Path | None = None,
) -> Run:
    """Begin, resume or fork the run in `folder`.

    Runs that are given the same folder `shared_starts` evaluate a starting model only once between them.
    """
    with ExitStack() as stack:
        ranks = stack.enter_context(ranks_of(config.model.device, config.learner.patience_seconds))
        stack.enter_context(ranks.leading(partial(claim, folder.path, RunFolder.MANIFEST)))
        refuse_unshared(folder.path, ranks)
        warnings = stack.enter_context(console.collected())
        printer = DiagnosisPrinter()

        # Resolve: what the folder already holds decides where the run starts, and with which settings.
        start, config = resolve_start(config, folder, from_checkpoint, ranks)
        code = stack.enter_context(running_code(config))

        # Check: everything but the weights is read, so that bad input fails before they load.
        inputs = _read_inputs(config, start, stack)
        config = completed(config, inputs, start, ranks)
        manifest = checked_manifest(config, inputs, code, start, ranks)

        if ranks.lead(lambda: is_finished(config, manifest, inputs, start)):
            ranks.lead(lambda: write_descriptions(config, inputs, start))
        else:
            # Plan: the memory settings that are unset take the fastest values that fit.
            config = _planned(config, inputs, start, ranks)
            manifest = with_recorded_sampler(manifest, config)

            begin_work(manifest, inputs, start, ranks)
            _train(config, manifest, inputs, start, ranks, stack, on_step, shared_starts, printer)
            release_freed_memory()
            ranks.lead(lambda: export_result(folder, inputs.sources))

        steps = ranks.lead(lambda: folder.model_step)
        before = after = None
        if inputs.held_out:
            before = ranks.lead(lambda: stored_evaluation(folder, 0))
            after = ranks.lead(lambda: stored_evaluation(folder, steps))
        diagnoses = ranks.lead(lambda: diagnose_run(folder))
        printer.show(diagnostic for diagnostic in diagnoses if str(diagnostic) not in warnings)
        texts = [str(diagnostic) for diagnostic in diagnoses]
        texts += [warning for warning in warnings if warning not in texts]
        return Run(folder.path, folder.model, steps, before, after, tuple(texts))


def _train(
    config: RunConfig,
    manifest: Manifest,
    inputs: Inputs,
    start: Start,
    ranks: Ranks,
    stack: ExitStack,
    on_step: OnStep | None,
    shared_starts: Path | None,
    printer: DiagnosisPrinter,
) -> None:
    """Build and loop. The models are freed when this returns, or the export would hold them twice."""
    try:
        trainer = _build_trainer(config, inputs, start, ranks, stack)
    except InputError:
        if not (ranks.index or start.previous):
            start.folder.withdraw()
        raise
    ranks.lead(lambda: write_descriptions(config, inputs, start))

    checkpoints = Checkpoints(start.folder, config.checkpoints, manifest, trainer)
    curve = HeldOutCurve.of(config, inputs, start.folder, trainer, shared_starts)
    with keeping_freed_memory() if _is_on_cpu(config) else nullcontext():
        done = restore(config, manifest, inputs, start, trainer, checkpoints, curve)
        watcher = None if ranks.index else Watcher(start.folder, trainer, config.records.log_completions, printer)
        loop = Loop(trainer, checkpoints, curve, config.length, on_step, done, watcher)
        loop.run(config.records.tracker, manifest)


def _read_inputs(config: RunConfig, start: Start, stack: ExitStack) -> Inputs:
    if isinstance(config, SftConfig):
        return imitation.read_inputs(config, start, stack)
    assert isinstance(config, TrainConfig)
    return reinforcement.read_inputs(config, start, stack)


def _planned(config: RunConfig, inputs: Inputs, start: Start, ranks: Ranks) -> RunConfig:
    from stridewise.jobs.planning.stage import with_plan  # It needs torch, which bad input should not wait for.

    return with_plan(config, inputs, start.previous, ranks)


def _is_on_cpu(config: RunConfig) -> bool:
    from stridewise.engine.model.model import chosen_device

    return chosen_device(config.model.device).type == "cpu"


def _build_trainer(config: RunConfig, inputs: Inputs, start: Start, ranks: Ranks, stack: ExitStack) -> Trainer:
    if isinstance(config, SftConfig):
        return imitation.build_trainer(config, inputs, ranks)
    assert isinstance(config, TrainConfig)
    services = reinforcement.start_services(config, inputs, start.folder, ranks, stack)
    return reinforcement.build_trainer(config, inputs, ranks, services, start.folder.path, start.order_offset)
