"""The `report` command."""

from collections.abc import Iterable, Sequence
from copy import copy
from itertools import tee
from pathlib import Path
from typing import Any

from stridewise.analysis.report.audit import audit_page
from stridewise.analysis.report.page import is_report, render
from stridewise.analysis.report.run import BestStep, run_page
from stridewise.analysis.report.study import study_page
from stridewise.analysis.report.watch import Page, watch_until_interrupted
from stridewise.config.resolve import flatten
from stridewise.jobs.scores import HeldOutScores
from stridewise.runs.audit_folder import AuditFolder
from stridewise.runs.folder import RunFolder, StudyFolder
from stridewise.utils import files
from stridewise.utils.errors import InputError, WriteError
from stridewise.utils.paths import PathLike
from stridewise.utils.secrets import without_secrets


def report(
    folder: PathLike,
    *,
    out: PathLike | None = None,
    steps: Iterable[int] = (),
    problems: str | Iterable[str] = (),
    watch: bool = False,
) -> Path:
    """Write one HTML page about a run, a study or a saved audit, finished or not, and return its path.

    `steps` and `problems` choose the rollouts. A problem is named by text from its id or its question.
    With `watch`, the page is first served on loopback and kept up to date, until Ctrl-C.
    """
    path = Path(folder).expanduser()
    target = Path(out).expanduser() if out else path / "report.html"
    if target.suffix.lower() not in (".html", ".htm") or target.is_dir():
        raise InputError(f"{target} cannot be the page. Give --out the name of a file that ends in .html.")
    texts = [problems] if isinstance(problems, str) else list(problems)
    if "" in texts:
        raise InputError("--problem is empty. Give it text from a problem's id or question.")
    [lazy_steps] = tee(steps, 1)  # Each copy reads them from the start. A mistyped range may be too long for a list.

    def build() -> Page:
        return _page(path, copy(lazy_steps), texts)

    if watch:
        watch_until_interrupted(path, build)
    _write(build(), target)
    return target


def _page(path: Path, steps: Iterable[int], problems: Sequence[str]) -> Page:
    if (path / StudyFolder.MANIFEST).is_file():
        if problems or any(True for _ in steps):
            raise InputError(f"{path} is a study, whose page has no rollouts to choose. Name a run: {path}/ARM/seed-N.")
        return study_page(path)
    if (run := RunFolder(path)).begun:
        return run_page(run, _shown_settings(run), steps, problems, _best(run))
    if (audit := AuditFolder(path)).begun:
        return audit_page(audit, _shown_settings(audit), steps, problems)
    raise InputError(
        f"{path} is not a run or a study, nor an audit: it has no {RunFolder.MANIFEST}, {StudyFolder.MANIFEST} or "
        f"{AuditFolder.MANIFEST}. Name the folder that train, sft, study or audit wrote."
    )


def _write(page: Page, target: Path) -> None:
    try:
        if target.exists() and target.stat().st_size and not is_report(target):
            raise InputError(f"{target} exists and is not a report, so it is left as it is. Choose another --out.")
        with files.atomic_write(target.resolve()) as scratch:
            scratch.write_bytes(render(page.name, page).encode())
    except (OSError, WriteError) as error:
        cause = error.__cause__ or error
        reason = getattr(cause, "strerror", None) or cause
        raise InputError(f"{target} cannot be written: {reason}. Choose another --out.") from None


def _shown_settings(folder: RunFolder) -> dict[str, Any]:
    return dict(flatten(without_secrets(folder.manifest().settings)))


def _best(run: RunFolder) -> BestStep | None:
    """Return the trained step that `export --step best` would choose, if there is more than one to choose from."""
    scores = {step: score for step, score in HeldOutScores(run).by_step().items() if step}
    if len(scores) < 2:
        return None
    step = max(scores, key=scores.__getitem__)
    return BestStep(step, scores[step], saved=step in (*run.steps("checkpoints"), run.model_step))
