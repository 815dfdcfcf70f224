"""Tell from a folder's stored settings what judged its held-out responses."""

from collections.abc import Mapping
from typing import Any


def judged_by_grader(settings: Mapping[str, Any]) -> bool:
    """Say whether the grader decides right and wrong under these stored settings."""
    rewards = settings["reward"]
    has_grader = not rewards or any(spec.partition("=")[0].strip() == "grader" for spec in rewards)
    has_own_rewards = settings.get("agent") or (settings.get("environment_factory") and not rewards)
    sets_have_own = any(table.get("reward") or table.get("reward_threshold") for table in _set_tables(settings))
    return has_grader and not (has_own_rewards or sets_have_own) and settings["reward_threshold"] is None


def may_have_accuracy(settings: Mapping[str, Any]) -> bool:
    """Without reward functions, the grader, an environment or an agent says what is right."""
    if not settings["reward"] or settings.get("environment_factory") or _set_tables(settings):
        return True
    return judged_by_grader(settings) or settings["reward_threshold"] is not None or bool(settings["reward_acc_key"])


def _set_tables(settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return the tables of the named sets on which a run or an evaluation is scored."""
    scored_on = [settings["eval_data"]] if "eval_data" in settings else settings.get("data", ())
    mixtures = [data for data in scored_on if isinstance(data, Mapping)]
    return [table for mixture in mixtures for table in mixture.values() if isinstance(table, Mapping)]
