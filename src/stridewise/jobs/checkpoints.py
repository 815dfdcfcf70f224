"""The one owner of a run's checkpoints: it writes, prunes and restores them."""

from functools import partial

from stridewise.config.parts import CheckpointSettings
from stridewise.core.protocols import Summarised
from stridewise.jobs.export import stamp_of
from stridewise.jobs.scores import HeldOutScores
from stridewise.jobs.scoring_changes import scored_by_user, user_scorers
from stridewise.runs.checksums import write_checksums
from stridewise.runs.folder import STAMP, RunFolder, load_part
from stridewise.runs.manifest import Manifest
from stridewise.trainer.rescoring import TRAINING, ScoredBatch
from stridewise.trainer.trainer import Trainer
from stridewise.utils import console, files


class Checkpoints:
    """All ranks call each method together, except `describe`."""

    def __init__(self, folder: RunFolder, settings: CheckpointSettings, manifest: Manifest, trainer: Trainer) -> None:
        self.folder = folder
        self._settings = settings
        self._trainer = trainer
        self._ranks = trainer.rollouts.ranks
        self._scores = HeldOutScores(folder)
        self._stamps = {name: stamp_of(manifest, name) for name in trainer.learners}
        self._keeps_scored = scored_by_user(user_scorers(manifest.settings), trainer.rollouts.order.records)

    def is_due(self, step: int) -> bool:
        return step % self._settings.save_every == 0

    def is_best(self, step: int) -> bool:
        """Return whether `keep_best` calls for a checkpoint of this step, which has just been evaluated."""
        return self._settings.keep_best and self._ranks.lead(lambda: self._scores.best_saved(step)) == step

    def save(self, step: int, scored: ScoredBatch | None, prune: bool = True) -> None:
        """Write the step's checkpoint unless it has one. A resume scores the responses in `scored` again."""
        if self._ranks.lead(lambda: step > self.folder.saved_step):
            self.write(step)
            if scored and self._keeps_scored:
                problems = self._trainer.rollouts.order.records
                self._ranks.lead(partial(scored.save, self.folder.scored(TRAINING), problems))
            self._ranks.lead(self._summarise)
        if prune:
            self._ranks.lead(self._prune)

    def write(self, step: int) -> None:
        """All ranks write a learner. A method's state is the same on all, so the first rank writes it."""
        ranks = self._ranks
        checkpoint = self.folder.checkpoint(step)
        with files.writing(checkpoint), ranks.leading(lambda: files.atomic_write(checkpoint)) as scratch:
            for name in self._trainer.state:
                ranks.lead(partial((scratch / name).mkdir, parents=True))
            for name, learner in self._trainer.learners.items():
                learner.save(scratch / name)
            for name, part in self._trainer.plan.state.items():
                ranks.lead(partial(part.save, scratch / name))
            for name, stamp in self._stamps.items():
                ranks.lead(partial(files.write_json, scratch / name / STAMP, {"step": step, **stamp}))
            ranks.gather(None)  # Every rank has written its shards.
            ranks.lead(lambda: write_checksums(scratch))

    def restore(self) -> int:
        """Load the last checkpoint and drop the records of later steps, which will run again. Return its step."""
        step = self._ranks.lead(lambda: self.folder.saved_step)
        if step:
            for name, part in self._trainer.state.items():
                load_part(part, self.folder.checkpoint(step) / name)
        self._ranks.lead(lambda: self.folder.drop_records_after(step))
        self._ranks.lead(self._prune)
        if step:
            console.note(f"Resuming {self.folder.path} from the checkpoint of step {step}.")
            self._ranks.lead(self._summarise)
        return step

    def describe(self) -> str:
        """Say what is saved, for a message."""
        step = self.folder.saved_step
        return f"The checkpoint of step {step} is whole." if step else "No checkpoint had been saved yet."

    def _prune(self) -> None:
        best = self._scores.best_saved() if self._settings.keep_best else None
        self.folder.prune(self._settings.keep_checkpoints, best)

    def _summarise(self) -> None:
        for part in self._trainer.plan.state.values():
            if isinstance(part, Summarised):
                part.summarise(self.folder.path, self._trainer.rollouts.tokenizer)
