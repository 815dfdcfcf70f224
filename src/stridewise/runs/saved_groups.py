"""Graded groups as a checkpoint keeps them: their arrays in one safetensors file, and the rest as lines of JSON."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from stridewise.core.guidance import Guidance
from stridewise.core.problems import Problem
from stridewise.core.rollouts import Group, Phrase, Rollout
from stridewise.core.seeds import derive
from stridewise.core.verdicts import Reason, Verdict
from stridewise.utils import files

_RECORDS = "groups.jsonl"
_ARRAYS = "groups.safetensors"
_TOKEN_ARRAYS = ("tokens", "mask", "logprobs", "entropy")


def as_saved(group: Group) -> Group:
    """Return the group as `load_groups` would: sampled and graded, with nothing that a method has added."""
    rollouts = (_restored(_record(rollout), _arrays(rollout)) for rollout in group.rollouts)
    return Group(group.problem, group.prompt, tuple(rollouts), group.seed)


def save_groups(folder: Path, groups: Iterable[Group], problems: Sequence[Problem]) -> None:
    """A group's problem is stored as its place in `problems`."""
    places = {id(problem): place for place, problem in enumerate(problems)}
    arrays = {}
    records = []
    for number, group in enumerate(groups):
        arrays[f"{number}/prompt"] = group.prompt
        for member, rollout in enumerate(group.rollouts):
            arrays |= {f"{number}/{member}/{name}": array for name, array in _arrays(rollout).items()}
        rollouts = [_record(rollout) for rollout in group.rollouts]
        place = places[id(group.problem)]
        records.append({"place": place, "key": problem_key(group.problem), "seed": group.seed, "rollouts": rollouts})
    save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, folder / _ARRAYS)
    files.write_lines(folder / _RECORDS, records)


def load_groups(folder: Path, problems: Sequence[Problem]) -> list[Group] | None:
    """Return the saved groups, or None if their problems are no longer at the same places."""
    arrays = load_file(folder / _ARRAYS)
    groups = []
    for number, record in enumerate(files.read_lines(folder / _RECORDS)):
        if record["place"] >= len(problems) or problem_key(problems[record["place"]]) != record["key"]:
            return None
        rollouts = []
        for member, rollout in enumerate(record["rollouts"]):
            names = (*_TOKEN_ARRAYS, "logratios") if rollout["patterns"] is not None else _TOKEN_ARRAYS
            rollouts.append(_restored(rollout, {name: arrays[f"{number}/{member}/{name}"] for name in names}))
        groups.append(Group(problems[record["place"]], arrays[f"{number}/prompt"], tuple(rollouts), record["seed"]))
    return groups


def problem_key(problem: Problem) -> int:
    return derive(problem.question, problem.answer)


def _arrays(rollout: Rollout) -> dict[str, Any]:
    arrays = {name: getattr(rollout, name) for name in _TOKEN_ARRAYS}
    if rollout.guidance:
        arrays["logratios"] = rollout.guidance.logratios
    return arrays


def _record(rollout: Rollout) -> dict[str, Any]:
    verdict = rollout.verdict
    assert verdict
    return {
        "cut_off": rollout.cut_off,
        "text": rollout.text,
        "verdict": {
            "reason": verdict.reason.value,
            "reward": verdict.reward,
            "extracted": verdict.extracted,
            "inferred": verdict.inferred,
            "metrics": dict(verdict.metrics),
            "logged": dict(verdict.logged),
            "turn_rewards": verdict.turn_rewards,
        },
        "patterns": rollout.guidance.patterns if rollout.guidance else None,
        "phrases": None if rollout.phrases is None else [astuple(phrase) for phrase in rollout.phrases],
        "weights_version": rollout.weights_version,
        "row_starts": rollout.row_starts,
        "revealed": rollout.revealed,
    }


def _restored(record: Mapping[str, Any], arrays: Mapping[str, Any]) -> Rollout:
    stored = record["verdict"]
    verdict = replace(Verdict(**stored), reason=Reason(stored["reason"]), turn_rewards=tuple(stored["turn_rewards"]))
    patterns = record["patterns"]
    phrases = record["phrases"]
    return Rollout(
        **{name: arrays[name] for name in _TOKEN_ARRAYS},
        cut_off=record["cut_off"],
        text=record["text"],
        verdict=verdict,
        guidance=None if patterns is None else Guidance(tuple(patterns), arrays["logratios"]),
        phrases=None if phrases is None else tuple(Phrase(*phrase) for phrase in phrases),
        weights_version=record["weights_version"],
        row_starts=tuple(record["row_starts"]),
        revealed=record["revealed"],
    )
