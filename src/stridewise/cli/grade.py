from collections import Counter
from typing import Annotated, Any

from typer import Argument

import stridewise
from stridewise.cli import options as o
from stridewise.cli.output import print_json
from stridewise.utils import console
from stridewise.utils.errors import InputError


@o.taking("grader", "strict", "reward")
def grade(
    file: Annotated[str, Argument(metavar="FILE", help="Records with 'answer' and 'response'.")],
    as_json: o.Json = False,
    **flags: Any,
) -> None:
    """Grade stored responses; one JSON line per record, with or without --json."""
    verdicts = stridewise.grade(file, **o.keywords(flags))
    for verdict in verdicts:
        line = {"correct": verdict.correct, "extracted": verdict.extracted, "reason": verdict.reason}
        optional = {"detail": verdict.detail, "logged": verdict.logged}
        print_json(line | {"reward": verdict.reward} | {name: value for name, value in optional.items() if value})
    reasons = Counter(verdict.stated_reason for verdict in verdicts)
    counts = ", ".join(f"{count:,} {reason}" for reason, count in reasons.most_common())
    rewards = [verdict.reward for verdict in verdicts if verdict.reward is not None]
    mean = f" Mean reward {sum(rewards) / len(rewards):.4g}." if rewards else ""
    console.note(f"{len(verdicts):,} graded: {counts}.{mean}")
    if verdicts and all(verdict.failures for verdict in verdicts):
        raise InputError(f"No response got a reward: {verdicts[0].detail.rstrip('.')}. Fix the reward function.")
