"""Migrations let this version open what earlier versions stored. They change nothing on disk."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stridewise.utils import console

TRAIN = ("train",)
RUNS = ("train", "sft")
RUNS_AND_EVAL = ("train", "sft", "eval")
GUIDED = ("train with a guide",)
"""Any other run never read the guide's settings, and takes today's defaults."""

ADDED_SETTINGS: list[tuple[str, Any, tuple[str, ...]]] = [
    ("credit_args", {}, TRAIN),
    ("models", {}, TRAIN),
    ("loss.kind", "ppo", TRAIN),
    ("loss.mini_batches", 1, TRAIN),
    ("loss.mask_cut_off", False, TRAIN),
    ("accept_edited_code", False, RUNS),
    ("reward_threshold", None, RUNS_AND_EVAL),
    ("reward_seconds", None, RUNS_AND_EVAL),
    ("reward_acc_key", "acc", RUNS_AND_EVAL),  # For work with no reward function; `migrate` has the rest.
    ("chat_template", "auto", RUNS_AND_EVAL),
    ("columns", None, RUNS_AND_EVAL),
    ("encoding", None, RUNS_AND_EVAL),
    ("prompt_template", None, RUNS_AND_EVAL),
    ("stop", [], RUNS_AND_EVAL),
    ("gym", {}, RUNS_AND_EVAL),
    ("gym_problems", 1000, RUNS_AND_EVAL),
    ("gym_eval_problems", 100, RUNS_AND_EVAL),
    ("tools", [], RUNS_AND_EVAL),
    ("tools_column", None, ("train", "eval")),
    ("tools_column", "tools", ("sft",)),
    ("max_tool_calls", 8, RUNS_AND_EVAL),
    ("tool_result_chars", 2000, RUNS_AND_EVAL),
    ("tool_seconds", 10.0, RUNS_AND_EVAL),
    ("tool_workers", 64, RUNS_AND_EVAL),
    ("epochs", None, RUNS),
    ("curriculum", False, TRAIN),
    ("keep_best", False, RUNS),
    ("store_entropy", True, RUNS),
    ("lr_schedule", "constant", RUNS),
    ("adam_betas", (0.9, 0.999), RUNS),
    ("lora_alpha", None, RUNS),
    ("lora_targets", ("all-linear",), RUNS),
    ("target_kl", None, RUNS),
    ("max_sampled_tokens", None, TRAIN),
    ("max_flops", None, RUNS),
    ("ctrl_r.exponent", 1.0, GUIDED),
    ("ctrl_r.deadline", 1.0, GUIDED),
    ("ctrl_r.sentence_start", False, GUIDED),
    ("feedback.keep_steps", True, RUNS_AND_EVAL),
    ("feedback.measured_problems", None, TRAIN),
    ("feedback.verifier_entropy", None, TRAIN),
    ("sandbox", "auto", RUNS_AND_EVAL),
    ("template_date", None, RUNS_AND_EVAL),  # `migrate` gives a run the day on which it began.
    ("sampler", None, ("eval",)),
    ("verifier_sampler", None, ("eval",)),
    ("requests", 128, ("eval",)),
    ("max_gap", 0.15, ("eval",)),
    ("patience_seconds", 60.0, ("eval",)),
    ("quantize", None, RUNS_AND_EVAL),
    ("optimizer", "adamw", RUNS),
    ("vllm_args", {}, RUNS_AND_EVAL),
    ("log_completions", 0, RUNS),
    ("keep_graphs", None, RUNS),
    ("environment_factory", {}, RUNS_AND_EVAL),
    ("agent", None, RUNS_AND_EVAL),
    ("agent_seconds", 300.0, RUNS_AND_EVAL),
    ("agent_episodes", 256, RUNS_AND_EVAL),
    ("unfinished_reward", None, RUNS_AND_EVAL),
    ("data_weights", {}, TRAIN),
    ("prefix_column", None, TRAIN),
    ("replay.size", 0, TRAIN),
    ("replay.share", 0.5, TRAIN),
]
"""Each line has a setting that the first release lacked, the value that gives the old behaviour, and its commands.

A changed default needs no line, because a stored run goes on with the values that it recorded. Neither does the table
of a new method, which no earlier run uses.
"""


@dataclass(frozen=True)
class Retired:
    """A value of a setting that only reproduced the first release, whose work all had it."""

    setting: str
    value: Any
    commands: tuple[str, ...]
    change: str
    """What work that had the value does now."""
    hash_key: str | None = None
    """The hash in the manifest that this changes."""
    setting_remains: bool = False


RETIRED = (
    Retired("pattern_version", 1, RUNS_AND_EVAL, "the built-in patterns have today's phrases", "patterns_hash"),
    Retired("whole_records", False, ("sft",), "records are taught as the chat template renders them", "data_hash"),
    Retired("teach_calls", False, ("sft",), "tool calls are taught too", "data_hash"),
    Retired("feedback.stuck_samples", 0, TRAIN, "stuck problems are a fixed set", setting_remains=True),
)
HAD_RETIRED = "had_retired"
"""The key, never stored, under which a migrated manifest names the settings in which it had a retired value."""

_WITHOUT_POTENTIALS = ("grpo", "het", "stride-ngram", "raft", "maxrl", "vineppo")
_CRITIQUES = ("critiques", "both")
_FIRST_PROMPTS = {
    "verifier_prompt": "Check this solution step by step.",
    "redirect_prompt": "{problem}\n\nAn earlier attempt, with a critique",
    "mend": "Step {step} is wrong. Keep the steps",
    "branch": "These steps are right. Keep them",
}
"""The beginnings of the first release's defaults. In format 1, any other prompt was the user's."""


def migrate(manifest: dict[str, Any], command: str) -> dict[str, Any]:
    """Fill in what the manifest of a run or an evaluation predates."""
    manifest.setdefault("given", [])  # format 1 did not record which settings the user gave
    manifest.setdefault("code", {})  # nor the fingerprints of the user's functions
    if manifest["settings"].get("reward"):
        manifest["settings"].setdefault("reward_acc_key", "")  # `acc` was ignored, and methods learn from it now.
    guided = manifest.get("settings", {}).get("ctrl_r", {}).get("guide")
    for name, value, commands in ADDED_SETTINGS:
        table, _, key = name.rpartition(".")
        if command in commands or (guided and commands == GUIDED):
            (manifest["settings"].setdefault(table, {}) if table else manifest["settings"]).setdefault(key, value)
    if (
        manifest["settings"].get("gradient_checkpointing") is False
        and "gradient_checkpointing" not in manifest["given"]
    ):
        manifest["settings"]["gradient_checkpointing"] = None  # That was the default, which a fork must not inherit.
    _drop_unread_defaults(manifest)
    _unset_default_potential(manifest)
    _drop_retired(manifest, command)
    if command in RUNS and manifest.get("created") and not manifest["settings"].get("template_date"):
        manifest["settings"]["template_date"] = manifest["created"].partition("T")[0]
    return manifest


def migrate_recipe(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored recipe's dotted values without those that are retired, and say what that changes."""
    kept = dict(values)
    for retired in RETIRED:
        if kept.get(retired.setting) == retired.value:
            del kept[retired.setting]
            console.warn(f"{retired.setting} = {str(retired.value).lower()} is gone, so {retired.change}. Remove it.")
        elif not retired.setting_remains:
            kept.pop(retired.setting, None)
    return kept


def _drop_retired(manifest: dict[str, Any], command: str) -> None:
    had = manifest[HAD_RETIRED] = []
    for retired in RETIRED:
        table, _, key = retired.setting.rpartition(".")
        values = manifest["settings"].get(table, {}) if table else manifest["settings"]
        had_it = values.get(key) == retired.value or (manifest["format"] == 1 and key not in values)
        if had_it and command in retired.commands and (not table or values.get("use")):
            had.append(retired.setting)
        if had_it or not retired.setting_remains:
            values.pop(key, None)
            manifest["given"] = [name for name in manifest["given"] if name != retired.setting]


def _unset_default_potential(manifest: dict[str, Any]) -> None:
    """The default potential was `sampled`, which today's default also is on every task that allowed it.

    Format 1 does not say whether the user gave the value, so it stays wherever the credit may have read it.
    """
    settings = manifest["settings"]
    table = settings.get("shape", {})
    was_default = table.get("potential") == "sampled" and "shape.potential" not in manifest["given"]
    if was_default and (manifest["format"] > 1 or settings.get("credit") in _WITHOUT_POTENTIALS):
        table["potential"] = None


def _drop_unread_defaults(manifest: dict[str, Any]) -> None:
    """Work with no verifier never read the verifier's defaults, so it takes today's where those have changed."""
    settings = manifest["settings"]
    table = settings.get("feedback", {})
    if table.get("use") or ("retries" in settings and table.get("verifier")) or settings.get("teach") in _CRITIQUES:
        return
    for key in (*_FIRST_PROMPTS, "keep_steps", "stuck_samples", "verifier_entropy"):
        unrecorded = manifest["format"] == 1 and not str(table.get(key)).startswith(_FIRST_PROMPTS.get(key, ""))
        if not (unrecorded or f"feedback.{key}" in manifest["given"]):
            table.pop(key, None)
