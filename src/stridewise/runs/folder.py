"""Where everything lies in an output folder."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from stridewise.core.protocols import POLICY, Stateful
from stridewise.runs.checksums import added_to, damage_in, set_aside, unused_name
from stridewise.runs.manifest import Manifest
from stridewise.utils import console, files
from stridewise.utils.errors import InputError, brief

STAMP = "stridewise.json"
"""The file that says which step an export or a model in a checkpoint is from, and what it was trained from."""
PINNED = "keep"
"""A checkpoint that holds a file of this name is never pruned."""


def checkpoint_damage(checkpoint: Path, model: str | None = None) -> str | None:
    """Say what is damaged in a checkpoint, or in one model's weights alone. Return None if nothing is."""
    if damage := damage_in(checkpoint, f"{model}/weights*" if model else "*"):
        return damage
    needed = [f"{model}/weights"] if model else [f"{POLICY}/weights", f"{POLICY}/optimizer"]
    absent = [name for name in needed if not any(checkpoint.glob(f"{name}*"))]  # It may have no checksums to tell.
    return f"{checkpoint / absent[0]}.safetensors is missing" if absent else None


class RunFolder:
    MANIFEST = "run.json"

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics = path / "metrics.jsonl"
        self.model = path / "model"
        self.patterns = path / "patterns.jsonl"
        self.images = path / "images"
        self.weight_sync = path / ".outbox"

    @property
    def begun(self) -> bool:
        return (self.path / self.MANIFEST).is_file()

    @property
    def has_steps(self) -> bool:
        return self.begun and bool(self.saved_step or files.read_lines(self.metrics))

    def manifest(self) -> Manifest:
        if not self.begun:
            raise InputError(f"{self.path} is not a run: it has no {self.MANIFEST}. Name the folder that --out named.")
        return Manifest.read(self.path / self.MANIFEST)

    def last_step(self, manifest: Manifest) -> int:
        """Return the step at which the run ends: `steps`, unless it has already spent a budget."""
        for metric in ("sampled_tokens", "flops"):
            if budget := manifest.settings.get(f"max_{metric}"):
                lines = files.read_lines(self.metrics)
                if sum(line.get(metric) or 0 for line in lines) >= budget:
                    return len(lines)
        return manifest.settings["steps"]

    def withdraw(self) -> None:
        """A run that was refused before it made anything leaves nothing."""
        self.forget_start()
        if [entry.name for entry in self.path.glob("[!.]*")] == [self.MANIFEST]:
            (self.path / self.MANIFEST).unlink()

    def forget_start(self) -> None:
        """Remove what a run made before its first step, since it may begin again with other settings."""
        held = map(self.held_base, self.models_with_held_bases())
        for path in [self.evaluation(0), self.scored("held_out"), *held]:
            if path.exists():
                files.remove(path)
                with suppress(OSError):
                    path.parent.rmdir()

    def held_base(self, model: str) -> Path:
        """Return the folder in which the run keeps what a model began from, if that came from another run."""
        return self.path / "bases" / model

    def models_with_held_bases(self) -> list[str]:
        return sorted(place.name for place in self.path.glob("bases/[!.]*"))

    def scored(self, kind: str) -> Path:
        """Return the file of `training` or `held_out` episodes that are scored again when the run resumes."""
        return self.path / "scored" / f"{kind}.json"

    def exported(self, model: str) -> Path:
        return self.model if model == POLICY else self.path / model

    def rollouts(self, step: int) -> Path:
        return self.path / "rollouts" / f"step-{step:06}.parquet"

    def evaluation(self, step: int) -> Path:
        return self.path / "evals" / f"step-{step:06}.jsonl"

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:06}"

    def vocabulary(self, model: str) -> Path:
        """Return the file of the bytes of each token id, so that a model's rollouts can be shown with no tokenizer."""
        return self.path / "vocabulary" / f"{model}.parquet"

    def write_vocabulary(self, model: str, token_bytes: Sequence[bytes]) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        with files.atomic_write(self.vocabulary(model)) as scratch:
            pq.write_table(pa.table({"piece": pa.array(token_bytes, pa.binary())}), scratch, compression="zstd")

    def steps(self, kind: str) -> list[int]:
        """Return the steps that have `rollouts`, `evals` or `checkpoints`, in order."""
        path_of = {"rollouts": self.rollouts, "evals": self.evaluation, "checkpoints": self.checkpoint}[kind]
        numbers = {entry.stem.removeprefix("step-") for entry in (self.path / kind).glob("step-*")}
        steps = {int(number) for number in numbers if number.isdecimal()}
        return sorted(step for step in steps if path_of(step).exists())  # A user's step-N.zip is none of them.

    @property
    def saved_step(self) -> int:
        return max(self.steps("checkpoints"), default=0)

    @property
    def model_step(self) -> int:
        """`model/` holds the weights of this step. It is 0 if there is no model, or its stamp is damaged."""
        try:
            return int(files.read_json(self.model / STAMP)["step"])
        except (OSError, ValueError, LookupError, TypeError):
            return 0

    def fall_back(self) -> None:
        """Set damaged checkpoints aside until the last one is whole. If none is, change nothing and raise an error."""
        damaged = {}
        for step in reversed(self.steps("checkpoints")):
            if not (damage := checkpoint_damage(self.checkpoint(step))):
                break
            damaged[step] = damage
        else:
            if damaged:
                raise InputError(
                    f"{self.path} has no whole checkpoint: {'; '.join(damaged.values())}. "
                    "Restore one from a copy, or begin again in another --out."
                )
        for step, damage in damaged.items():
            moved = set_aside(self.checkpoint(step))
            console.warn(f"{damage}. That checkpoint is now {moved}, and the run goes on from an earlier one.")

    def set_aside_damaged(self, models: Iterable[str]) -> None:
        """Set the exported models aside if they are damaged, so that they are written again."""
        for path in map(self.exported, models):
            if damage := damage_in(path):
                if not self.saved_step:
                    raise InputError(f"{damage}. The run has no checkpoint left, so restore that from a copy.")
                console.warn(f"{damage}. That model is now {set_aside(path)}, and is written again from a checkpoint.")

    def pin(self, step: int) -> None:
        (self.checkpoint(step) / PINNED).touch()

    def prune(self, keep: int, best: int | None = None) -> None:
        """Keep the last checkpoints and the best. The very last is whole: it has just been saved or checked."""
        for step in self.steps("checkpoints")[:-keep]:
            if step != best and not (self.checkpoint(step) / PINNED).exists():
                _remove_checkpoint(self.checkpoint(step))

    def drop_records_after(self, step: int) -> None:
        files.write_lines(self.metrics, [line for line in files.read_lines(self.metrics) if line["step"] <= step])
        for kind, path in (("rollouts", self.rollouts), ("evals", self.evaluation)):
            for later in self.steps(kind):
                if later > step:
                    path(later).unlink()


def _remove_checkpoint(checkpoint: Path) -> None:
    """Delete the files that were saved. Any that others have added move to a folder beside it."""
    added = added_to(checkpoint)
    if added is None:  # Before there were checksums, a checkpoint held only these kinds of file, in its subfolders.
        saved = {*checkpoint.glob("*/**/*.safetensors"), *checkpoint.glob("*/**/*.json")}
        added = [entry for entry in checkpoint.rglob("*") if entry.is_file() and entry not in saved]
    if added:
        kept = unused_name(checkpoint, "kept")
        with files.atomic_write(kept) as scratch:
            for file in added:
                files.link(file, scratch / file.relative_to(checkpoint))
        console.note(f"{checkpoint} is pruned. The files that were added to it are now in {kept}.")
    files.remove(checkpoint)


def load_part(part: Stateful, folder: Path) -> None:
    try:
        part.load(folder)
    except OSError as error:
        raise InputError(
            f"{folder} cannot be read: {brief(error)}. Remove its checkpoint to use the one before."
        ) from None


class EvalFolder:
    MANIFEST = "eval.json"

    def __init__(self, path: Path) -> None:
        self.path = path
        self.results = path / "results.jsonl"

    def responses(self, place: int) -> Path:
        """Return the file of the responses to the problems of the set at this place in `data`."""
        return self.path / f"responses-{place + 1}.jsonl"


class StudyFolder:
    MANIFEST = "study.json"

    def __init__(self, path: Path) -> None:
        self.path = path
        self.starts = path / ".starts"
        """Runs share the evaluations of their starting models through this folder."""

    def run(self, arm: str, seed: int) -> RunFolder:
        return RunFolder(self.path / arm / f"seed-{seed}")

    def tuning(self, arm: str, setting: str, value: float, number: int) -> RunFolder:
        return RunFolder(self.path / "tuning" / arm / f"{setting}-{value!r}" / f"try-{number}")
