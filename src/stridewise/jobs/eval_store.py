"""The folder of `eval --out` keeps what is finished, and goes on only with the same inputs and the same scoring."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from stridewise.analysis.answers import Answered
from stridewise.analysis.evaluation import Retrial
from stridewise.config.configs import EvalConfig
from stridewise.config.mixtures import own_rewards
from stridewise.config.places import record_of
from stridewise.core.problems import Problem
from stridewise.jobs.code import columns_hash, refuse_edited_code, running_code
from stridewise.jobs.resume import tell_of_retired
from stridewise.jobs.scoring_changes import grader_disagrees, scored_by_user, user_scorers
from stridewise.runs.checksums import set_aside
from stridewise.runs.folder import EvalFolder
from stridewise.runs.locking import claim
from stridewise.runs.manifest import FORMAT, Manifest, refuse_changes, revision_key
from stridewise.tasks.data.problems import ProblemSet
from stridewise.tasks.envs.task import TaskEnv
from stridewise.trainer.rescoring import ScoredBatch, changed_scoring
from stridewise.utils import console, files
from stridewise.utils.errors import InputError

if TYPE_CHECKING:
    from stridewise.engine.model.source import ModelSource


class SetStore:
    """The files of one set of problems."""

    def __init__(
        self, folder: EvalFolder, place: int, problems: Sequence[Problem], settings: Mapping[str, Any]
    ) -> None:
        """`settings` are the evaluation's, as its manifest records them."""
        self._responses = folder.responses(place)
        self._scored = folder.path / "scored" / f"responses-{place + 1}.json"
        self._retrial = folder.path / f"retrial-{place + 1}.json"
        self._problems = problems
        self._settings = settings

    def answered(self) -> list[Answered]:
        """Return the problems that are done, and make the file ready for more."""
        lines = files.read_lines(self._responses)
        files.write_lines(self._responses, lines)  # without a torn last line
        return [Answered.restored(line, self._settings) for line in lines]

    def append(self, batch: Sequence[Answered]) -> None:
        files.append_lines(self._responses, (problem.stored() for problem in batch))

    def save_scored(self, batch: ScoredBatch) -> None:
        if scored_by_user(user_scorers(self._settings), self._problems):
            batch.save(self._scored, self._problems)

    def retrial(self, revisions: Mapping[str, str]) -> Retrial | None:
        """Return the stored retrial, if its models had these revisions."""
        stored = files.read_json(self._retrial) if self._retrial.is_file() else {}
        if not stored or any(stored.get(revision_key(name)) != revision for name, revision in revisions.items()):
            return None
        return TypeAdapter(Retrial).validate_python(stored["retrial"])

    def save_retrial(self, retrial: Retrial, revisions: Mapping[str, str]) -> None:
        hashes = {revision_key(name): revision for name, revision in revisions.items()}
        files.write_json(self._retrial, {**hashes, "retrial": asdict(retrial)})

    def refuse_changed_scoring(self, env: TaskEnv) -> None:
        batch = ScoredBatch.load(self._scored, self._problems) if self._responses.exists() else None
        if change := changed_scoring(batch, env, env.tokenizer):
            raise InputError(
                f"The reward or the environment of {self._responses.parent} has changed, or something that it reads: "
                f"{change}. Put that back, or choose another --out to evaluate again."
            )

    def set_aside_if_graded_otherwise(self, env: TaskEnv, settings: Mapping[str, Any]) -> None:
        lines = files.read_lines(self._responses)
        if lines and grader_disagrees(lines, settings, env, self._problems):
            console.warn(
                f"An earlier release graded {self._responses} by other rules, so these problems are answered again. "
                f"The earlier responses are in {set_aside(self._responses, 'earlier')}."
            )


def begun_manifest(folder: EvalFolder) -> Manifest | None:
    """Return the folder's manifest if it has responses. Until then, an evaluation may begin again otherwise."""
    file = folder.path / EvalFolder.MANIFEST
    manifest = Manifest.read(file) if file.is_file() else None
    has_responses = any(responses.stat().st_size for responses in folder.path.glob("responses-*.jsonl"))
    return manifest if has_responses or folder.results.exists() else None


@contextmanager
def open_stores(
    folder: EvalFolder,
    config: EvalConfig,
    source: "ModelSource",
    env: TaskEnv,
    sets: Sequence[ProblemSet],
) -> Iterator[list[SetStore]]:
    """Claim the folder, check what it holds, write its manifest, and yield a store for each set."""
    settings = record_of(config)
    stores = [SetStore(folder, place, found.problems, settings) for place, found in enumerate(sets)]
    hashes = [found.digest for found in sets]
    identity = {"model_revision": source.revision, "data_hashes": hashes, "chat_template_hash": source.template_hash}
    reads_columns = user_scorers(settings) or any(map(own_rewards, config.sets.data))
    columns = {"columns_hashes": [columns_hash(found.problems) for found in sets]} if reads_columns else {}
    with claim(folder.path, EvalFolder.MANIFEST), running_code(config) as code:
        before = begun_manifest(folder)
        if before:
            refuse_changes(folder.path, {key: before.hashes.get(key) for key in identity}, identity)
            refuse_changes(folder.path, {key: before.hashes.get(key, now) for key, now in columns.items()}, columns)
            refuse_edited_code(folder.path, before, code, "choose another --out to evaluate again")
            for store in stores:
                store.refuse_changed_scoring(env)
        stored_format = FORMAT
        if before and _has_every_response(folder, sets):
            stored_format = before.format  # Nothing is graded today.
        elif before and before.is_from_earlier_release:
            tell_of_retired(folder.path, before)
            for store in stores:
                store.set_aside_if_graded_otherwise(env, before.settings)
        manifest = Manifest(
            job="eval",
            settings=settings,
            hashes={**identity, **columns},
            given=tuple(sorted(config.given)),
            code=code,
            format=stored_format,
        )
        manifest.write(folder.path / EvalFolder.MANIFEST)
        yield stores


def _has_every_response(folder: EvalFolder, sets: Sequence[ProblemSet]) -> bool:
    return all(
        len(files.read_lines(folder.responses(place))) >= len(found.problems) for place, found in enumerate(sets)
    )
