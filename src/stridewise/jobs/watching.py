"""What the terminal shows of a run besides its progress: the diagnoses as they arise, and now and then a group."""

from collections.abc import Iterable
from functools import cache

from stridewise.analysis.diagnosis.watch import Watch
from stridewise.analysis.report.stored import read_vocabulary
from stridewise.core.diagnostics import Diagnostic, IdleWatch
from stridewise.core.token_text import Vocabulary
from stridewise.runs.folder import RunFolder
from stridewise.trainer.completions import print_group
from stridewise.trainer.metrics import IdleSteps
from stridewise.trainer.trainer import StepResult, Trainer
from stridewise.utils import console, files


class DiagnosisPrinter:
    """A printer that shows each kind of diagnosis once. `Run.warnings` takes them from the records, as they end up."""

    def __init__(self) -> None:
        self._titles: set[str] = set()

    def show(self, diagnostics: Iterable[Diagnostic]) -> None:
        for diagnostic in diagnostics:
            if diagnostic.title not in self._titles:
                self._titles.add(diagnostic.title)
                console.note(f"warning: {diagnostic}")


class Watcher:
    """The first rank's view of a run. One that resumes repeats the diagnoses so far."""

    def __init__(self, folder: RunFolder, trainer: Trainer, log_completions: int, printer: DiagnosisPrinter) -> None:
        self._folder = folder
        self._trainer = trainer
        self._log_completions = log_completions
        self._printer = printer
        self._watch = Watch(folder)
        self._idle_method = IdleWatch(trainer.idle_checks, files.read_lines(folder.metrics))
        self._idle_steps = IdleSteps()
        self._vocabulary = cache(self._read_vocabulary)
        if self._watch.found:
            printer.show(diagnostic for diagnostic in self._watch.summary() if diagnostic.advice)

    def after_step(self, step: int, result: StepResult) -> None:
        if self._log_completions and step % self._log_completions == 0:
            print_group(step, result.groups, self._vocabulary(self._trainer.plan.phase(step).model))
        line = {"step": step, **result.metrics}
        self._printer.show(self._watch.add_step(line))
        self._printer.show(self._idle_method.add(line))
        if not self._watch.has_found_cause:
            self._idle_steps.count(result.groups, result.metrics)

    def after_evaluation(self, step: int) -> None:
        self._printer.show(self._watch.add_evaluation(step))

    def _read_vocabulary(self, model: str) -> Vocabulary:
        """`sft` stores no vocabulary, and has only the policy."""
        return read_vocabulary(self._folder.vocabulary(model)) or self._trainer.rollouts.tokenizer.token_bytes
