"""Bring a study's manifest up to date with its plan and with the runs in its folder."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from datetime import date
from typing import Any

from stridewise.analysis.study_changes import has_finished
from stridewise.config.configs import LENGTHS, TrainConfig
from stridewise.config.places import values_of
from stridewise.config.resolve import resolve
from stridewise.jobs.resume import dated, recorded_config
from stridewise.jobs.study_plan import StudyPlan
from stridewise.jobs.study_stage import train_config, without_stage
from stridewise.runs.folder import RunFolder, StudyFolder
from stridewise.runs.manifest import FORMAT
from stridewise.runs.study_manifest import Claim, PlanChanges, RecordedClaim, SeedsByArm, StudyManifest
from stridewise.utils.errors import InputError


def updated_manifest(plan: StudyPlan, folder: StudyFolder) -> StudyManifest:
    """Return the manifest of a study that begins, or goes on, with this plan. Nothing is written."""
    if (folder.path / folder.MANIFEST).exists():
        stored = StudyManifest.read(folder)
    else:
        stored = StudyManifest(arms=(), seeds=(), tuning_seeds=plan.settings.tuning_seeds)

    runs = {arm: {seed: folder.run(arm, seed) for seed in stored.counted_seeds(arm)} for arm in stored.arms}
    now_finished = {arm: [seed for seed, run in runs[arm].items() if has_finished(run)] for arm in runs}
    finished = _joined(stored.finished, now_finished)
    deleted = {arm: [seed for seed in finished.get(arm, ()) if not folder.run(arm, seed).begun] for arm in plan.arms}
    evaluated = [arm for arm in runs if any(any(run.steps("evals")) for run in runs[arm].values())]
    seen = dict.fromkeys([*finished, *evaluated, *stored.changes.dropped_arms])

    return replace(
        stored,
        format=FORMAT,
        arms=list(plan.arms),
        seeds=plan.seeds,
        fewer_seeds=plan.fewer_seeds,
        tuning_seeds=plan.settings.tuning_seeds if "tuning_seeds" in plan.settings.given else stored.tuning_seeds,
        template_date=stored.template_date or _template_date(plan, folder, stored),
        claims=_claims(plan, folder, stored, seen),
        finished=finished,
        repeated=_joined(stored.repeated, deleted),
        recorded_changes=_changes(plan, folder, stored, finished, seen) if seen else stored.recorded_changes,
    )


def with_finished(manifest: StudyManifest, arm: str, seed: int) -> StudyManifest:
    """Note that a run has finished, so that it counts from now on, whatever becomes of the plan or of its folder."""
    return replace(manifest, finished=_joined(manifest.finished, {arm: [seed]}))


def _claims(
    plan: StudyPlan, folder: StudyFolder, stored: StudyManifest, seen: Collection[str]
) -> dict[str, RecordedClaim]:
    """Refuse to change or drop a claim once one of its arms has been `seen` to have a result."""

    def has_results(claim: Claim) -> bool:
        return claim.arm in seen or claim.against in seen

    claims = {name: RecordedClaim(claim, named_first=not has_results(claim)) for name, claim in plan.claims.items()}
    for name, before in stored.claims.items():
        if has_results(before.claim):
            stated = before.claim.model_dump(exclude_none=True)
            claim = plan.claims.get(name)
            if claim and "at" not in claim.given:  # The default may have been another when the claim was named.
                claim = claim.model_copy(update={"at": before.claim.at})
            if not claim or claim.model_dump(exclude_none=True) != stated:
                listed = ", ".join(f"{key} = {value!r}" for key, value in stated.items())
                raise InputError(
                    f"The claim '{name}' has results in {folder.path}, so it must stay as it was named: {listed}. "
                    "Put it back, and add another claim if you need one."
                )
            claims[name] = before
    return claims


def _changes(
    plan: StudyPlan, folder: StudyFolder, stored: StudyManifest, finished: SeedsByArm, seen: Collection[str]
) -> PlanChanges:
    """Return how the plan has changed since the study first had a result."""
    earlier = stored.changes
    last_planned = {arm: stored.planned_seeds(arm) for arm in stored.arms}
    once_planned = _joined(last_planned, earlier.dropped_seeds, finished)
    known_seeds = {arm: once_planned.get(arm, stored.seeds) for arm in plan.arms}
    new_seeds = [seed for arm in plan.arms for seed in plan.seeds_of(arm) if seed not in known_seeds[arm]]
    counted = _joined({arm: plan.seeds_of(arm) for arm in plan.arms}, finished)
    dropped_seeds = {arm: [seed for seed in once_planned.get(arm, ()) if seed not in counted[arm]] for arm in plan.arms}
    changed = [
        name
        for arm, settings in plan.arms.items()
        for seed in once_planned.get(arm, ())
        for name in _changed_settings(folder.run(arm, seed), settings)
    ]
    return PlanChanges(
        added_seeds=sorted({*earlier.added_seeds, *new_seeds}),
        dropped_seeds=_joined(dropped_seeds),
        added_arms=[arm for arm in plan.arms if arm in earlier.added_arms or arm not in (*stored.arms, *seen)],
        dropped_arms=[arm for arm in seen if arm not in plan.arms],
        changed_settings=sorted({*earlier.changed_settings, *changed}),
    )


def _changed_settings(run: RunFolder, settings: Mapping[str, Any]) -> list[str]:
    """Name the changes that a run accepts when it resumes, and that move the point or the means of comparison."""
    if not run.has_steps:
        return []
    before = recorded_config(run.manifest())
    now = train_config(run.path, settings)
    names = [*(("epochs",) if now.length.epochs else LENGTHS), "max_sampled_tokens", "max_flops", "eval_limit"]
    changed = [name for name in names if values_of(before)[name] != values_of(now)[name]]
    sampling = vars(before.held_out_sampling)
    if sampling != vars(now.held_out_sampling):
        changed.append("the held-out sampling")
    if now.checkpoints.accept_edited_code and not before.checkpoints.accept_edited_code:
        changed.append("accept_edited_code")
    return changed


def _template_date(plan: StudyPlan, folder: StudyFolder, stored: StudyManifest) -> date:
    """Return the day on which the study began, which the chat template reads in all new runs."""
    runs = (folder.run(arm, seed) for arm in stored.arms for seed in stored.counted_seeds(arm))
    manifest = next((run.manifest() for run in runs if run.has_steps), None)
    config = dated(resolve(TrainConfig, without_stage(next(iter(plan.arms.values())))), manifest)
    assert config.model.template_date
    return config.model.template_date


def _joined(*tables: SeedsByArm) -> dict[str, list[int]]:
    """Return each arm's seeds in any of the tables, without the arms that have none."""
    arms = dict.fromkeys(arm for table in tables for arm in table if table[arm])
    return {arm: sorted({seed for table in tables for seed in table.get(arm, ())}) for arm in arms}
