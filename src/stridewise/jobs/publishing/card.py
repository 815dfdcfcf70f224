"""Write an export's model card: its base, method, data, results and command."""

import json
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from stridewise.analysis.overlap import run_behind
from stridewise.config.mixtures import SOURCE
from stridewise.core.protocols import POLICY
from stridewise.jobs.publishing.markdown import code, code_block
from stridewise.jobs.publishing.names import cached_id, hub_id, public_model, public_setting
from stridewise.jobs.publishing.results import results_of, warnings_of
from stridewise.jobs.recorded import chosen_settings, directory_of, names_a_source
from stridewise.runs.bases import Base
from stridewise.runs.folder import RunFolder
from stridewise.runs.manifest import Manifest
from stridewise.utils import console
from stridewise.utils.errors import InputError

_WITH_FLAGS = ("model", "data", "eval_data", "method", "steps", "epochs", "lr", "seed")
"""The settings that the command gives first, by their own flags. The others follow with --set."""


@dataclass(frozen=True)
class ModelCard:
    folder: RunFolder
    model: str
    """The policy, or another model that the run's method names."""
    base: Base
    step: int
    dtype: str
    is_adapter: bool
    has_tower: bool

    def text(self) -> str:
        sections = {
            "Training": ["\n".join(f"- **{name}:** {value}" for name, value in self._facts())],
            "Results": self._results(),
            "Command": self._command(),
        }
        paragraphs = [f"---\n{self._metadata()}\n---", f"# {self._title()}", self._summary()]
        for heading, body in sections.items():
            paragraphs += [f"## {heading}", *body]
        return "\n\n".join(paragraphs) + "\n\n"

    @cached_property
    def _manifest(self) -> Manifest:
        return self.folder.manifest()

    @cached_property
    def _directory(self) -> Path:
        return directory_of(self.folder)

    @cached_property
    def _shown(self) -> dict[str, Any]:
        """The settings that the user chose, as strangers may see them."""
        sources = names_a_source(self._manifest)
        chosen = chosen_settings(self._manifest)
        shown = {name: public_setting(name, value, self._directory, name in sources) for name, value in chosen.items()}
        return shown | {"model": public_model(self._manifest.settings["model"])}

    @cached_property
    def _hub_base(self) -> str | None:
        """The model on the hub that the base is, or that earlier runs made the base from."""
        model = self.base.model
        seen = set()
        while model not in seen and Path(model).is_absolute() and (run := run_behind(model)):
            seen.add(model)
            model = run.manifest().settings["model"]
        return cached_id(model) if Path(model).is_absolute() else model

    @property
    def _base_is_on_hub(self) -> bool:
        return self._hub_base == public_model(self.base.model)

    def _metadata(self) -> str:
        from huggingface_hub import ModelCardData

        data = self._manifest.settings["data"]
        datasets = {found for source in _sources(data).values() if (found := hub_id(source, self._directory))}
        metadata: dict[str, Any] = {
            "library_name": "peft" if self.is_adapter else "transformers",
            "pipeline_tag": "image-text-to-text" if self.has_tower else "text-generation",
            "tags": ["stridewise", "sft" if self._manifest.job == "sft" else "rlvr"],
            "datasets": sorted(datasets) or None,
        }
        if self._hub_base and (self._base_is_on_hub or not self.is_adapter):
            metadata["base_model"] = self._hub_base
            metadata["base_model_relation"] = "adapter" if self.is_adapter else "finetune"
        return ModelCardData(**metadata).to_yaml()

    def _title(self) -> str:
        role = "" if self.model == POLICY else f", as the {code(self.model)} of a run"
        return f"{code(self._hub_base or public_model(self.base.model))}, trained with Stridewise{role}"

    def _summary(self) -> str:
        kind = "a LoRA adapter for PEFT" if self.is_adapter else "a model for `from_pretrained`"
        return f"This is {kind}, in {self.dtype}, from step {self.step} of its run. Its base's licence applies to it."

    def _facts(self) -> Iterator[tuple[str, str]]:
        settings = self._manifest.settings
        yield "Base", self._base()
        if self._manifest.job == "sft":
            yield "Method", "supervised fine-tuning"
        else:
            yield "Method", f"reinforcement learning with {code(self._shown.get('method', settings['method']))}"
        if rank := settings["lora"]:
            rounded = f", on the base in {settings['quantize']}" if settings["quantize"] else ""
            yield "Weights", f"LoRA of rank {rank}{rounded}" + ("" if self.is_adapter else ", merged")
        for label, name in (("Data", "data"), ("Evaluation data", "eval_data")):
            if sources := _sources(self._shown.get(name)):
                named = [f"{code(key)} from {code(source)}" if key else code(source) for key, source in sources.items()]
                yield label, ", ".join(named)
        for label, name in (("Reward", "reward"), ("Tools", "tools")):
            if functions := self._shown.get(name):
                yield label, ", ".join(map(code, functions))
        if self.model == POLICY:
            for label, name in (("System prompt", "system_prompt"), ("Prompt template", "prompt_template")):
                if text := self._shown.get(name):
                    yield label, code(text)
        yield "Seed", str(settings["seed"])
        versions = self._manifest.versions
        yield "Versions", code(", ".join(f"{name} {version}" for name, version in versions.items()))

    def _base(self) -> str:
        name = code(public_model(self.base.model))
        if self._base_is_on_hub:
            is_commit = self.base.revision.isalnum()
            return name + (f" at revision {code(self.base.revision)}" if is_commit else "")
        return f"a local model, {name}" + (f", itself trained from {code(self._hub_base)}" if self._hub_base else "")

    def _results(self) -> list[str]:
        if self.model != POLICY:
            return ["The run's evaluations score its policy, and say nothing of this model."]
        try:
            paragraphs = [*results_of(self.folder, self.step), *warnings_of(self.folder)]
        except InputError as error:  # The weights are exported all the same.
            console.warn(f"The model card has no results. {error}")
            return ["The run's evaluations could not be read."]
        if self.dtype != "float32" and self.step in self.folder.steps("evals"):
            paragraphs.append(f"The scores are from before the weights were rounded to {self.dtype}.")
        return paragraphs

    def _command(self) -> list[str]:
        values = {name: self._shown[name] for name in _WITH_FLAGS if name in self._shown} | self._shown
        lines = [f"stridewise {self._manifest.job}"]
        if origin := self._manifest.forked_from:
            lines.append(f"--from PARENT/checkpoints/step-{origin.step:06}")
        for name, value in _flat(values):
            if name in _WITH_FLAGS:
                lines.append(f"--{name.replace('_', '-')} {shlex.quote(_spelt(value))}")
            else:
                lines.append(f"--set {shlex.quote(f'{name}={_spelt(value)}')}")
        command = " \\\n  ".join([*lines, "--out RUN"])
        note = (
            "Local files and folders are shown by their last names. Angle brackets stand for what is not published: "
            "an object of a script, an address or a secret."
        )
        if origin:
            note += f" The run is a fork of another at step {origin.step}, whose settings may have differed."
        return [code_block(command, "sh"), note]


def _sources(data: Any) -> dict[str, str]:
    """Return the source of each set of a stored `data` by its name. A single set has no name."""
    if not isinstance(data, Mapping):
        return {"": data} if data else {}
    return {name: one[SOURCE] if isinstance(one, Mapping) else one for name, one in data.items()}


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _spelt(value: Any) -> str:
    """Spell a value as --set reads it. JSON's numbers, switches and lists are TOML's too."""
    if value is None:
        return "none"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
