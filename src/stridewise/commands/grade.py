"""`grade` gives verdicts on stored responses."""

from collections.abc import Sequence

from stridewise.commands.options import MoreSettings, Reward
from stridewise.config.resolve import resolve
from stridewise.core.verdicts import Verdict
from stridewise.tasks.data.problems import ReadingSettings
from stridewise.tasks.data.responses import read_responses
from stridewise.tasks.graders.manager import RewardManager
from stridewise.tasks.graders.settings import GradingSettings
from stridewise.utils import console
from stridewise.utils.paths import PathLike

_BATCH = 256


class _GradeSettings(GradingSettings, ReadingSettings):
    pass


def grade(
    file: PathLike,
    *,
    grader: str | None = None,
    strict: bool | None = None,
    reward: Reward | Sequence[Reward] | None = None,
    settings: MoreSettings = None,
) -> list[Verdict]:
    """Return a verdict for each record of a file that has the columns `answer` and `response`, in the file's order."""
    chosen = resolve(_GradeSettings, settings or {}, {"grader": grader, "strict": strict, "reward": reward})
    with RewardManager(chosen) as reward_manager:
        responses = read_responses(str(file), chosen, chosen.grader, reward_manager.uses_grader)
        verdicts: list[Verdict] = []
        with console.Progress("record", len(responses), log_every=10) as progress:
            for start in range(0, len(responses), _BATCH):
                verdicts += reward_manager.judge(responses[start : start + _BATCH])
                progress.update(len(verdicts))
    return verdicts
