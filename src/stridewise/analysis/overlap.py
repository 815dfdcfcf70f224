"""Record what a run trains on, so that problems which are also in training stay out of its held-out score.

Every problem of `eval_data` is answered and stored. Those that are in training are left out when the answers are read,
so all of a run's evaluations cover the same problems, and runs with different training data can still be paired.

Training data includes that of any run which the starting model came from, and of a run whose rollouts `sft` imitates. A
model that was copied out of its run's folder has no such record.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from stridewise.analysis.answers import Answered, problem_key
from stridewise.analysis.duplicates import fingerprint
from stridewise.analysis.evaluation import Evaluation, summarise
from stridewise.core.problems import Message, Problem
from stridewise.runs.folder import RunFolder
from stridewise.trainer.play import Sampling
from stridewise.utils import console, files
from stridewise.utils.errors import InputError
from stridewise.utils.secrets import redacted

FINGERPRINTS = "trained-on.npy"
"""The fingerprints of a run's training problems, with those of the runs that it began from."""
OVERLAP = "overlap.json"
"""The key and the id of each problem of `eval_data` that is among them."""


def record_training(run: RunFolder, training: Iterable[Problem], eval_problems: Sequence[Problem]) -> None:
    """Write both records into a run that has its manifest, and warn of any overlap."""
    trained = {fingerprint(problem) for problem in training}
    if run.has_steps:
        trained |= trained_on(run)
    if not (run.has_steps and (run.path / FINGERPRINTS).is_file()):
        trained |= _inherited(run)
    with files.atomic_write(run.path / FINGERPRINTS) as scratch, scratch.open("wb") as stream:
        np.save(stream, np.array(sorted(trained), np.int64))
    shared = [problem for problem in eval_problems if fingerprint(problem) in trained]
    files.write_json(run.path / OVERLAP, {problem_key(problem): redacted(problem.id) for problem in shared})
    if shared:
        console.warn(overlap_note(len(shared), held_out=len(shared) < len(eval_problems)))


def overlap_note(in_training: int, held_out: bool) -> str:
    counted = f"{in_training:,} of the evaluated problems {'is' if in_training == 1 else 'are'} also in training"
    if held_out:
        return f"{counted}, and left out of the held-out score."
    return f"{counted}, which leaves too few others. The score includes them, so it is not a held-out score."


def included_note(data: str, in_training: int, problems: int) -> str:
    """Return what `eval` says of an overlap, since it scores every problem that it is given."""
    return (
        f"{in_training:,} of the {problems:,} problems of {data} were also in training. The score includes them, so it "
        "is not a held-out score."
    )


def trained_on(run: RunFolder) -> set[int]:
    """Return the fingerprints of what a run has been trained on. Without the record, its rollouts tell."""
    if (run.path / FINGERPRINTS).is_file():
        with suppress(ValueError, EOFError):
            return set(np.load(run.path / FINGERPRINTS).tolist())
    return {fingerprint(Problem("", (Message("user", question),), "")) for question, _ in _rolled_out(run)}


def run_behind(source: str) -> RunFolder | None:
    """Return the run that a path names, or whose model or checkpoint it names."""
    with suppress(OSError, RuntimeError):
        path = Path(source).expanduser().resolve()
        candidates = [path, path.parent, *(above.parent for above in path.parents[:2] if above.name == "checkpoints")]
        if path.is_dir():
            return next((RunFolder(candidate) for candidate in candidates if RunFolder(candidate).begun), None)
    return None


def keys_in_training(run: RunFolder) -> frozenset[str]:
    """Return the keys of the run's evaluated problems that are in its training too."""
    if (run.path / OVERLAP).is_file():
        return frozenset(files.read_json(run.path / OVERLAP))
    # A run without the record has only its hashes and its rollouts to go by.
    hashes = run.manifest().hashes
    lines = [line for step in run.steps("evals")[:1] for line in files.read_lines(run.evaluation(step))]
    if not lines or (hashes.get("data_hash") and hashes["data_hash"] == hashes.get("eval_data_hash")):
        return frozenset(line["key"] for line in lines)
    seen = set(_rolled_out(run))
    return frozenset(line["key"] for line in lines if (line["question"], line["answer"]) in seen)


def summarise_held_out(
    data: str, answered: Sequence[Answered], in_training: Collection[str], sampling: Sampling, seed: int
) -> Evaluation:
    """Summarise the problems whose keys are not `in_training`, or all of them if none would be left."""
    unseen = [problem for problem in answered if problem.key not in in_training]
    result = summarise(data, unseen or answered, sampling, seed)
    return replace(result, in_training=len(answered) - len(unseen), held_out=bool(unseen))


def _inherited(run: RunFolder) -> set[int]:
    """Return what a run's starting weights were trained on, and the run whose rollouts it imitates, if any."""
    manifest = run.manifest()
    sources = [manifest.settings["model"]]
    if manifest.job == "sft":
        sources.append(manifest.settings["data"])
    if manifest.forked_from:
        sources.append(manifest.forked_from.checkpoint)
    earlier = [found for source in sources if (found := run_behind(source)) and found.path != run.path.resolve()]
    return set().union(*map(trained_on, earlier))


def _rolled_out(run: RunFolder) -> Iterator[tuple[str, str]]:
    """Yield the question and the gold answer of each stored rollout that has no image."""
    from stridewise.analysis.report.stored import read_table

    for step in run.steps("rollouts"):
        with suppress(InputError):
            rows = read_table(run.rollouts(step), ["question", "answer", "images"]).to_pylist()
            yield from {(row["question"], row["answer"]) for row in rows if not row.get("images")}
