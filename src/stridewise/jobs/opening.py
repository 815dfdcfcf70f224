"""Compare a run's inputs with what its folder holds, and make the folder ready for work."""

from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from stridewise.analysis.earlier_training import record_earlier_runs
from stridewise.analysis.overlap import record_training
from stridewise.config.configs import RunConfig, TrainConfig
from stridewise.config.mixtures import own_rewards
from stridewise.config.places import nested, values_of, with_values
from stridewise.core.protocols import POLICY
from stridewise.core.ranks import Ranks
from stridewise.engine.settings import is_jinja
from stridewise.jobs.code import columns_hash
from stridewise.jobs.inputs import Inputs
from stridewise.jobs.launch import refuse_differences
from stridewise.jobs.length import unsampled_settings
from stridewise.jobs.resume import flat_values, hashed_inputs, model_setting, refuse_other_inputs, tell_of_retired
from stridewise.jobs.scores import begin_curve_anew, unlike_scoring
from stridewise.jobs.scoring_changes import regraded
from stridewise.jobs.start import Start
from stridewise.runs.bases import held_copy, hold, inherited_place
from stridewise.runs.folder import RunFolder
from stridewise.runs.manifest import Fingerprints, Manifest, revision_key
from stridewise.trainer.rescoring import HELD_OUT
from stridewise.utils import console
from stridewise.utils.errors import InputError


def checked_manifest(config: RunConfig, inputs: Inputs, code: Fingerprints, start: Start, ranks: Ranks) -> Manifest:
    """Return the run's manifest. Inputs that differ from the stored work's, or between ranks, are refused."""
    hashes = _hashes(config, inputs)
    if previous := start.previous:
        expected = dict(previous.hashes)
        if previous.settings["eval_limit"] != config.evaluation.eval_limit:  # The limit changes these hashes.
            expected |= {key: value for key, value in hashes.items() if key.startswith("eval_data")}
        refuse_other_inputs(start.folder, config, replace(previous, hashes=expected), hashes)
    refuse_differences({key: hashes[key] for key in hashed_inputs(config).values()}, ranks)
    _check_template_arguments(inputs, start)
    return Manifest(
        job=config.job,
        settings=_recorded_settings(config, inputs, start),
        hashes=hashes,
        given=tuple(sorted(config.given)),
        unsampled=unsampled_settings(config),
        code=code,
        created=previous.created if previous else datetime.now(UTC).isoformat(timespec="seconds"),
        forked_from=start.origin,
        directory=str(Path.cwd()),
    )


def with_recorded_sampler(manifest: Manifest, config: RunConfig) -> Manifest:
    """Of the planned settings only the sampler is recorded. A run that resumes chooses the others anew."""
    if not isinstance(config, TrainConfig):
        return manifest
    return replace(manifest, settings={**manifest.settings, "sampler": values_of(config)["sampler"]})


def is_finished(config: RunConfig, manifest: Manifest, inputs: Inputs, start: Start) -> bool:
    """Return whether no work is left. A damaged export is set aside first, so that it is written again."""
    folder = start.folder
    folder.set_aside_damaged(inputs.exported)
    if not start.previous or unlike_scoring(start.previous, manifest):
        return False
    last = folder.last_step(manifest)
    evaluated = not config.evaluation.eval_data or folder.evaluation(last).exists()
    exported = all(folder.exported(name).exists() for name in inputs.exported)
    return folder.model_step == last and evaluated and exported


def begin_work(manifest: Manifest, inputs: Inputs, start: Start, ranks: Ranks) -> None:
    """Check the weights and the checkpoints, and write the manifest."""
    for source in inputs.sources.values():
        source.verify(ranks)
    ranks.lead(lambda: _prepare_folder(manifest, inputs, start))

    saved_step = ranks.lead(lambda: start.folder.saved_step)
    checkpoint = start.fork.checkpoint if start.fork else start.folder.checkpoint(saved_step)
    for name, source in inputs.trained.items():
        if (checkpoint / name).is_dir():
            source.continue_from(checkpoint / name)  # A model adapts the layers that its checkpoint has.


def write_descriptions(config: RunConfig, inputs: Inputs, start: Start) -> None:
    """Write what reading a run's records takes: its vocabularies, and which problems it trains on."""
    folder = start.folder
    for name, source in inputs.sources.items():
        is_written = start.previous and folder.vocabulary(name).is_file()
        if isinstance(config, TrainConfig) and not is_written:  # Only `train` stores rollouts.
            folder.write_vocabulary(name, source.tokenizer.token_bytes)
    record_training(folder, inputs.problems, inputs.held_out_problems)
    record_earlier_runs(folder)


def _prepare_folder(manifest: Manifest, inputs: Inputs, start: Start) -> None:
    folder = start.folder
    if folder.model.exists() and not folder.saved_step:
        raise InputError(f"{folder.path} has no checkpoint left. Train on from {folder.model} in another --out.")
    folder.fall_back()
    if start.fork:
        start.fork.check(manifest)
        start.fork.copy_fitted(folder)
    elif start.origin and folder.saved_step < start.origin.step:
        raise InputError(f"{folder.path} has no whole checkpoint since it was forked. Fork again, into another --out.")

    if previous := start.previous:
        changes = unlike_scoring(previous, manifest) or regraded(folder, previous, inputs.env, inputs.held_out_problems)
        if changes:
            begin_curve_anew(folder, changes)
            folder.scored(HELD_OUT).unlink(missing_ok=True)
        tell_of_retired(folder.path, previous)
    else:
        folder.forget_start()
    manifest.write(folder.path / RunFolder.MANIFEST)
    for name, source in inputs.sources.items():
        hold(source.name, folder.held_base(name))
    if start.origin:
        _hold_inherited_weights(manifest, inputs, start)


def _hold_inherited_weights(manifest: Manifest, inputs: Inputs, start: Start) -> None:
    """A model that a fork freezes stays as the parent left it. No later checkpoint has it, so it is held."""
    fork = start.fork
    holder = fork.parent if fork else start.folder
    checkpoint = fork.checkpoint if fork else holder.checkpoint(holder.saved_step)
    for name in inputs.sources.keys() - inputs.trained.keys():
        if fork and fork.manifest.revision(name) != manifest.revision(name):
            continue
        weights = held_copy(inherited_place(holder, name)) or checkpoint / name
        if any(weights.glob("weights*")):
            hold(str(weights), inherited_place(start.folder, name))


def _hashes(config: RunConfig, inputs: Inputs) -> dict[str, str | None]:
    hashes: dict[str, str | None] = dict.fromkeys(hashed_inputs(config).values())
    hashes |= {revision_key(name): source.revision for name, source in inputs.sources.items()}
    hashes |= inputs.hashes
    hashes["chat_template_hash"] = inputs.sources[POLICY].template_hash
    if inputs.held_out:
        hashes["eval_data_hash"] = inputs.held_out.digest
        if config.task.grading.reward or config.task.agent.agent or own_rewards(config.evaluation.eval_data):
            hashes["eval_data_columns_hash"] = columns_hash(inputs.held_out.problems)
    return hashes


def _recorded_settings(config: RunConfig, inputs: Inputs, start: Start) -> dict[str, Any]:
    """Models and templates are recorded with absolute paths, so that `export` finds them from anywhere."""
    stated = flat_values(config)
    paths = {}
    for name, source in inputs.sources.items():
        setting = model_setting(config, name)
        if setting and stated[setting] and not source.commit:
            paths[setting] = str(Path(source.name).resolve())
    values = values_of(with_values(config, {**paths, **start.model_names}))
    template = config.model.chat_template
    if not is_jinja(template) and (file := Path(template).expanduser()).is_file():
        values["chat_template"] = str(file.resolve())
    return nested(values)


def _check_template_arguments(inputs: Inputs, start: Start) -> None:
    """Refuse an argument that the chat template never reads, unless stored work already had it."""
    template = inputs.sources[POLICY].tokenizer.template
    earlier_arguments = start.earlier.settings["chat_template_kwargs"] if start.earlier else {}
    if not set(template.unread_kwargs) <= set(earlier_arguments):
        template.refuse_unread_kwargs()
    elif unread := ", ".join(template.unread_kwargs):
        console.warn(f"The chat template never reads {unread} of chat_template_kwargs, so that has done nothing.")
