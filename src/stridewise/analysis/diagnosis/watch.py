"""Follow a run's records as they are written. The report replays the same records, and so finds the same."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from stridewise.analysis.answers import Answered
from stridewise.analysis.diagnosis.collapse import collapse
from stridewise.analysis.diagnosis.cut_off import many_cut_off
from stridewise.analysis.diagnosis.entropy import collapsed_entropy
from stridewise.analysis.diagnosis.failures import missing_rewards, time_outs
from stridewise.analysis.diagnosis.gain import gain_in_form
from stridewise.analysis.diagnosis.gamed import gamed_reward
from stridewise.analysis.diagnosis.gap import logprob_gap
from stridewise.analysis.diagnosis.no_signal import no_signal
from stridewise.analysis.diagnosis.records import WINDOW, Records
from stridewise.analysis.diagnosis.unmoved import unmoved_policy
from stridewise.analysis.overlap import keys_in_training
from stridewise.analysis.scoring_settings import may_have_accuracy
from stridewise.core.diagnostics import Diagnostic, Line
from stridewise.methods.registry import idle_parts
from stridewise.runs.folder import RunFolder
from stridewise.runs.record_migrations import migrate_metrics
from stridewise.utils import files

Diagnosis = Callable[[Records], Diagnostic | None]

CAUSES: tuple[Diagnosis, ...] = (gamed_reward, collapse)
"""The first of these that holds explains the later one, and all of `EFFECTS`, whose advice might feed it."""
EFFECTS: tuple[Diagnosis, ...] = (many_cut_off, collapsed_entropy, no_signal, unmoved_policy, gain_in_form)
FAULTS: tuple[Diagnosis, ...] = (missing_rewards, time_outs, logprob_gap)
FEWEST_STEPS = 2 * WINDOW
"""A shorter run is diagnosed only at its end."""


class Watch:
    def __init__(self, folder: RunFolder) -> None:
        """Replay what the folder holds."""
        manifest = folder.manifest()
        self._folder = folder
        self._settings = manifest.settings
        self._forked_at = manifest.forked_from.step if manifest.forked_from else 0
        self._may_have_accuracy = may_have_accuracy(manifest.settings)
        self._in_training = keys_in_training(folder)
        self._records = Records(manifest.settings, folder)
        self.found: dict[Diagnosis, tuple[int, Diagnostic]] = {}
        """The step at which each diagnosis first held, and what it said then."""

        evaluated = set(folder.steps("evals"))
        if 0 in evaluated:
            self.add_evaluation(0)
        for line in files.read_lines(folder.metrics):
            self.add_step(line)
            if line["step"] in evaluated:
                self.add_evaluation(line["step"])

    def add_step(self, line: Line) -> list[Diagnostic]:
        """Return what holds for the first time. A fork's first steps are its parent's, whose settings may differ."""
        if line["step"] <= self._forked_at:
            return []
        self._records.add_step(migrate_metrics(line, self._may_have_accuracy))
        return self._newly_found(line["step"])

    def add_evaluation(self, step: int) -> list[Diagnostic]:
        """Read the step's stored evaluation, and return what holds for the first time."""
        answered = [Answered.restored(line, self._settings) for line in files.read_lines(self._folder.evaluation(step))]
        held_out = [problem for problem in answered if problem.key not in self._in_training]
        self._records.add_evaluation(step, held_out or answered)
        return self._newly_found(step)

    @property
    def has_found_cause(self) -> bool:
        return any(cause in self.found for cause in CAUSES)

    def summary(self) -> list[Diagnostic]:
        """Return what holds now, the likeliest cause first, and then what held only earlier."""
        holding = dict(self._diagnose(known=()))
        explained = (*CAUSES, *EFFECTS) if any(cause in holding for cause in CAUSES) else ()
        passed = [
            replace(diagnostic, finding=f"At step {step}, but no longer: {diagnostic.finding}", advice="")
            for diagnosis, (step, diagnostic) in self.found.items()
            if diagnosis not in holding and diagnosis not in explained
        ]
        return [*holding.values(), *passed]

    def _newly_found(self, step: int) -> list[Diagnostic]:
        if len(self._records.steps) < FEWEST_STEPS:
            return []
        new = dict(self._diagnose(known=tuple(self.found)))
        self.found |= {diagnosis: (step, diagnostic) for diagnosis, diagnostic in new.items()}
        return list(new.values())

    def _diagnose(self, known: tuple[Diagnosis, ...]) -> Iterator[tuple[Diagnosis, Diagnostic]]:
        """Those that are `known` are taken to hold, and are not made again, since some read rollouts when they do."""
        effects = EFFECTS
        for cause in CAUSES:
            diagnostic = None if cause in known else cause(self._records)
            if diagnostic:
                yield cause, diagnostic
            if diagnostic or cause in known:
                effects = ()
                break
        for diagnosis in (*effects, *FAULTS):
            if diagnosis not in known and (diagnostic := diagnosis(self._records)):
                yield diagnosis, diagnostic


def diagnose_run(folder: RunFolder) -> list[Diagnostic]:
    """Return the diagnoses of a stored run. Those of its method come first, unless a cause explains them too."""
    watch = Watch(folder)
    idle = idle_parts(folder.manifest().settings, files.read_lines(folder.metrics))
    return [*watch.summary(), *idle] if watch.has_found_cause else [*idle, *watch.summary()]
