"""What `train` and `sft` share: open a run folder, refuse a changed run, drive it, and write its model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from stridewise.analysis.evaluation import Evaluation, Evaluator
from stridewise.commands.export import write_run_model
from stridewise.config.recipes import RunRecipe
from stridewise.config.resolve import flatten, recipe_values, resolve
from stridewise.core.protocols import POLICY, Sampler
from stridewise.core.ranks import Ranks
from stridewise.engine.cpu.memory import keeping_freed_memory
from stridewise.methods.phrases import Library
from stridewise.methods.feedback.client import VERIFIER
from stridewise.runs import trackers
from stridewise.runs.folder import RunFolder
from stridewise.runs.manifest import FORMAT, claim, versions
from stridewise.session.data import Task
from stridewise.session.driver import Driver, Work, stored_evaluation
from stridewise.session.launch import ranks_of, refuse_differences, refuse_unshared
from stridewise.methods.phrase_files import finder_for, read_library
from stridewise.session.resume import check_resume, hashed_inputs, refuse_other_inputs, values_of
from stridewise.tasks.graders.manager import RewardManager
from stridewise.utils import files
from stridewise.utils.errors import InputError
from stridewise.utils.paths import PathLike

if TYPE_CHECKING:
    from stridewise.engine.model.source import ModelSource

R = TypeVar("R", bound=RunRecipe)


@dataclass(frozen=True)
class Run:
    """A finished run."""

    folder: Path
    model: Path
    """For `from_pretrained`."""
    steps: int
    before: Evaluation | None
    """On the held-out problems, if the run has any."""
    after: Evaluation | None


def run_recipe(
    kind: type[R], recipe: PathLike | None, out: PathLike | None, *overrides: Mapping[str, Any]
) -> tuple[R, RunFolder]:
    """A recipe may name its own `out`, which is not one of the run's settings."""
    values = recipe_values(recipe) if recipe else {}
    named = values.pop("out", None)
    settings = resolve(kind, values, *overrides, origin=recipe)
    if not (out or named):
        raise InputError('There is no folder for the run. Give --out, or put out = "..." in the recipe.')
    trackers.require(settings.tracker)
    return settings, RunFolder(Path(str(out or named)).expanduser())


@contextmanager
def opened(folder: RunFolder, job: str, recipe: RunRecipe) -> Iterator["OpenRun"]:
    with ranks_of(recipe) as ranks, ranks.leading(lambda: claim(folder.path, RunFolder.MANIFEST)):
        refuse_unshared(folder.path, ranks)
        yield OpenRun(folder, job, recipe, ranks)


class OpenRun:
    def __init__(self, folder: RunFolder, job: str, recipe: RunRecipe, ranks: Ranks) -> None:
        self._folder, self._job, self._recipe, self.ranks = folder, job, recipe, ranks
        refuse_differences({k: v for k, v in values_of(recipe).items() if k not in hashed_inputs(recipe)}, ranks)
        self._given = sorted(recipe.given)
        self._recipe, self._before = ranks.lead(lambda: check_resume(folder, job, recipe))
        self.recipe: Any = self._recipe

    def source(self) -> "ModelSource":
        from stridewise.engine.model.source import ModelSource

        same_name = self._before and self._before["settings"]["model"] == self._recipe.model
        return ModelSource(self._recipe, self._before["model_revision"] if self._before and same_name else None)

    @property
    def verifier_commit(self) -> str | None:
        """Holds a verifier from the hub to the version with which the run began."""
        now, then = (
            _inputs(s)["feedback.verifier"] for s in (self._settings, self._before and self._before["settings"])
        )
        return self._before.get("verifier_revision") if self._before and now == then else None

    @property
    def _settings(self) -> dict[str, Any]:
        return self._recipe.model_dump(mode="json")

    def finish(
        self,
        source: "ModelSource",
        hashes: Mapping[str, str | None],
        start: Callable[[], Work],
        verifier: "ModelSource | None" = None,
        furnish: Callable[[], None] = lambda: None,
    ) -> Run:
        """`hashes` has those of the other inputs. `start` loads the weights, if any work is left.

        `furnish` writes what readers of the folder need, whether or not there is.
        """
        folder, recipe, ranks = self._folder, self._recipe, self.ranks
        manifest = self._manifest(source, verifier, hashes)
        refuse_differences({key: manifest.get(key) for key in hashed_inputs(recipe).values()}, ranks)
        if not ranks.lead(self._is_finished):
            ranks.lead(lambda: self._begin(manifest))  # first, since `start` may write into the folder
            try:
                work = start()
            except InputError:
                if not (ranks.index or self._before):
                    folder.withdraw()
                raise
            ranks.lead(furnish)
            with keeping_freed_memory():
                Driver(folder, recipe, work, ranks).run(manifest)
                del work  # or the model would be held twice while it is written
            if verifier:
                ranks.lead(lambda: write_run_model(folder, verifier, recipe.lora, folder.verifier, model=VERIFIER))
            ranks.lead(lambda: write_run_model(folder, source, recipe.lora, folder.model))
        else:
            ranks.lead(lambda: None if folder.vocabulary(POLICY).is_file() else furnish())
        return ranks.lead(self._result)

    def _is_finished(self) -> bool:
        folder, recipe = self._folder, self._recipe
        evaluated = not recipe.eval_data or folder.evaluation(recipe.steps).exists()
        return bool(self._before and folder.model_step == recipe.steps and evaluated)

    def _result(self) -> Run:
        folder, recipe = self._folder, self._recipe
        before, after = (stored_evaluation(folder, recipe, s) if recipe.eval_data else None for s in (0, recipe.steps))
        return Run(folder.path, folder.model, recipe.steps, before, after)

    def _begin(self, manifest: Mapping[str, Any]) -> None:
        folder = self._folder
        if folder.model_step and not folder.saved_step:
            raise InputError(f"{folder.path} has no checkpoint left. Train on from {folder.model} in another --out.")
        if not self._before:
            folder.evaluation(0).unlink(missing_ok=True)
        files.write_json(folder.path / RunFolder.MANIFEST, manifest)

    def _manifest(
        self, source: "ModelSource", verifier: "ModelSource | None", hashes: Mapping[str, str | None]
    ) -> dict[str, Any]:
        identity = {"model_revision": source.revision, **{f"{name}_hash": value for name, value in hashes.items()}}
        identity["verifier_revision"] = verifier.revision if verifier else None
        settings = self._settings
        if self._before:
            refuse_other_inputs(self._folder.path, self._recipe, self._before, identity)
        if verifier and not verifier.commit and settings["feedback"]["verifier"]:
            settings["feedback"]["verifier"] = str(Path(verifier.name).resolve())
        if not source.commit:
            settings["model"] = str(Path(self._recipe.model).resolve())  # so that `export` finds it from anywhere
        created = self._before["created"] if self._before else datetime.now(UTC).isoformat(timespec="seconds")
        return {
            "format": FORMAT,
            "job": self._job,
            "created": created,
            **identity,
            "settings": settings,
            "given": self._given,
            "versions": versions(),
        }


def _inputs(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    values = dict(flatten(settings or {}))
    return {"feedback.verifier": values.get("feedback.verifier")}


def evaluator_for(
    recipe: RunRecipe,
    sampler: Sampler,
    env: Task,
    reward_manager: RewardManager,
    ranks: Ranks,
    library: Library | None = None,
) -> Evaluator:
    finder = finder_for(library or read_library(recipe.patterns), env.tokenizer)
    return Evaluator(
        sampler, env, env.tokenizer, reward_manager.same_answer, recipe.held_out_sampling, recipe.seed, finder, ranks
    )
