"""A run's evaluations form one curve, on which the best step is chosen. So all of them must be scored alike.

If a run resumes with other held-out settings or an accepted edit, the curve begins anew, and the old evaluations move
to `earlier-N-evals/`.
"""

from collections.abc import Collection
from typing import Any

from stridewise.analysis.answers import Answered
from stridewise.analysis.evaluation import Evaluation
from stridewise.analysis.overlap import keys_in_training, overlap_note, summarise_held_out
from stridewise.config.configs import TaskConfig
from stridewise.config.parts import HeldOutSettings
from stridewise.config.places import fields_of, objects_of
from stridewise.core.settings import Hashed, Role
from stridewise.jobs.resume import recorded_config
from stridewise.runs.checksums import set_aside
from stridewise.runs.folder import RunFolder
from stridewise.runs.manifest import Manifest
from stridewise.utils import console, files
from stridewise.utils.errors import InputError
from stridewise.utils.secrets import without_secrets

_NO_PART_IN_A_SCORE = ("seed", "patterns", "template_date", "temperature", "max_new_tokens")
"""The last two count only through the held-out sampling, which may have its own."""


def stored_evaluation(folder: RunFolder, step: int) -> Evaluation:
    """Summarise a step's evaluation, without the problems that are also in training."""
    return _summary(folder, folder.manifest(), step, keys_in_training(folder))


def _summary(folder: RunFolder, manifest: Manifest, step: int, in_training: Collection[str]) -> Evaluation:
    config = recorded_config(manifest)
    answered = [Answered.restored(line, manifest.settings) for line in files.read_lines(folder.evaluation(step))]
    name = str(config.evaluation.eval_data or "")
    return summarise_held_out(name, answered, in_training, config.held_out_sampling, config.seed)


class HeldOutScores:
    """A step's score is its accuracy, or its mean reward if the run has no accuracy. Each evaluation is read once."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._read: dict[int, float | None] = {}

    def by_step(self) -> dict[int, float]:
        steps = self._folder.steps("evals")
        if unread := set(steps) - self._read.keys():
            manifest = self._folder.manifest()
            in_training = keys_in_training(self._folder)
            self._read |= {step: _summary(self._folder, manifest, step, in_training).score for step in unread}
        return {step: score for step in steps if (score := self._read[step]) is not None}

    def best_saved(self, unsaved: int = 0) -> int | None:
        """Return the best step that has a checkpoint, or is about to get one. The first of a tie is the best."""
        scores, saved = self.by_step(), {*self._folder.steps("checkpoints"), unsaved} - {0}
        return max((step for step in scores if step in saved), key=scores.__getitem__, default=None)


def best_step(folder: RunFolder) -> int:
    """Return the trained step with the best score, and refuse to let another pass for it."""
    reader, reached = HeldOutScores(folder), max(folder.saved_step, folder.model_step)
    scores = reader.by_step()
    best = max((step for step in scores if 0 < step <= reached), key=scores.__getitem__, default=None)
    if best is None:
        raise InputError(
            f"{folder.path} has no held-out score of a trained step. Train with --eval-data, or name a step."
        )
    result = stored_evaluation(folder, best)
    score_name = "held-out score" if result.held_out else "score"
    if result.in_training:
        console.warn(overlap_note(result.in_training, result.held_out))
    if best not in (*folder.steps("checkpoints"), folder.model_step):
        kept = reader.best_saved()
        other = f", or export --step {kept}, the best that is left ({scores[kept]:.3f})" if kept else ""
        raise InputError(
            f"Step {best} of {folder.path} has the best {score_name} ({scores[best]:.3f}), but no checkpoint. "
            f"Train with --keep-best{other}."
        )
    console.note(f"Step {best} has the best {score_name} of the trained steps: {scores[best]:.3f}.")
    if 0 in scores and scores[0] >= scores[best]:
        console.warn(f"The starting model scored {scores[0]:.3f}, so no trained step has improved on it.")
    return best


def unlike_scoring(then: Manifest, now: Manifest) -> list[str]:
    """Name what differs between two manifests in how held-out problems are scored."""
    ours = scoring_of(now)
    theirs = scoring_of(then)
    comparable = then.code and then.versions["python"] == now.versions["python"]
    return [name for name in ours if ours[name] != theirs[name] and (comparable or name != "the reward's code")]


def begin_curve_anew(folder: RunFolder, changed: list[str]) -> None:
    """Set the evaluations aside. The checkpoint that was best by them is kept for good."""
    if not folder.steps("evals"):
        return
    best = HeldOutScores(folder).best_saved() if folder.manifest().settings["keep_best"] else None
    if best:
        folder.pin(best)
    moved = set_aside(folder.evaluation(0).parent, "earlier")
    console.warn(
        f"Held-out problems are now scored otherwise ({', '.join(changed)}), so the curve and the choice of the best "
        f"step begin anew. The evaluations so far are in {moved}."
        + (f" Their best, step {best}, stays." if best else "")
    )


def scoring_of(manifest: Manifest) -> dict[str, Any]:
    """Return everything in a run's manifest that decides how its held-out problems are scored."""
    config = recorded_config(manifest)
    values = objects_of(config)
    scoring = {f"eval_{name}": value for name, value in vars(config.held_out_sampling).items()}
    for name, field in [*fields_of(TaskConfig), ("eval_data", HeldOutSettings.model_fields["eval_data"])]:
        if Role.FREE not in field.metadata and name not in _NO_PART_IN_A_SCORE:
            hashes = [manifest.hashes.get(role.key) for role in field.metadata if isinstance(role, Hashed)]
            scoring[name] = hashes or values[name]
    limit = config.evaluation.eval_limit
    return without_secrets(scoring) | {"eval_limit": limit, "the reward's code": manifest.reward_code}
