"""Say in plain words what went wrong in a run, from its metrics. Each method declares its own checks beside these."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from stridewise.analysis.report.curves import GENERATOR, known, phase_of
from stridewise.core.diagnostics import Diagnostic, Line

COLLAPSED = 0.25
"""Entropy has collapsed when it falls below this share of its starting value."""
MANY_CUT_OFF = 0.2
MANY_UNIFORM = 0.5
NOTABLE_GAP, LARGE_GAP = 1e-3, 0.1


@dataclass(frozen=True)
class Trend:
    """A metric's mean over the first and the last tenth of the steps: at least five, but the two do not overlap."""

    early: float
    late: float
    steps: int

    @property
    def lately(self) -> str:
        return "the last step" if self.steps == 1 else f"the last {self.steps} steps"


def trend(lines: Sequence[Line], key: str) -> Trend | None:
    values = _values(lines, key)
    count = max(1, min(max(5, len(values) // 10), len(values) // 2))
    return Trend(fmean(values[:count]), fmean(values[-count:]), count) if values else None


def diagnose(lines: Sequence[Line]) -> Iterator[Diagnostic]:
    if (entropy := trend(lines, "entropy")) and entropy.late < COLLAPSED * entropy.early:
        yield Diagnostic(
            "Entropy collapsed",
            f"It fell from {entropy.early:.2g} to {entropy.late:.2g} nats a token, so the model explores little.",
            "Unless it has learned the task, lower --lr, raise --temperature, or set loss.entropy.",
            "entropy",
        )
    accuracy = trend(lines, "accuracy")
    if (cut := trend(lines, "cut_off")) and cut.late > MANY_CUT_OFF:
        result = "most such responses count as wrong" if accuracy else "were scored unfinished"
        yield Diagnostic(
            "Many responses were cut off",
            f"{cut.late:.0%} reached the length limit in {cut.lately}, and {result}.",
            "Raise --max-new-tokens, or ask for brevity with --system-prompt.",
            "cut_off",
        )
    has_teacher = any(_values(lines, "distill/kl"))  # A teacher gives a signal whatever the rewards.
    if (uniform := trend(lines, "uniform_groups")) and uniform.late > MANY_UNIFORM and not has_teacher:
        problems = "other" if accuracy is None else "harder" if accuracy.late > 0.5 else "easier"
        yield Diagnostic(
            "Many groups gave no signal",
            f"In {uniform.late:.0%} of the groups of {uniform.lately}, every response earned the same reward.",
            f"Use {problems} problems, or raise --group-size.",
            "uniform_groups",
        )
    if count := int(sum(_values(lines, "time_outs"))):
        yield Diagnostic(
            "The grader timed out",
            f"It, or a reward function, gave up on {_responses(count)}, which earned nothing even if right.",
            "Read them under the outcome 'time-out', and raise grading_seconds or reward_seconds if they are sound.",
            "time_outs",
        )
    if count := int(sum(_values(lines, "missing_rewards"))):
        yield Diagnostic(
            "Some responses got no reward",
            f"{_responses(count)} could not be judged, since a grader, a reward function, an environment or an agent "
            "failed. Training and the scores leave such responses out.",
            "Read them under the outcome 'not judged', and run `stridewise check` with the same settings.",
            "missing_rewards",
        )
    replays = any(_values(lines, "replay/share"))  # Older weights sampled those groups, so a gap is expected.
    if replays or not (gap := trend(lines, "logprob_gap")):
        return
    growing = gap.late > max(2 * gap.early, NOTABLE_GAP)
    if growing or gap.late > LARGE_GAP:
        yield Diagnostic(
            f"The log-prob gap is {'growing' if growing else 'large'}",
            f"The sampler and the learner differed by {gap.early:.2g} nats a token at first, and by {gap.late:.2g} in "
            f"{gap.lately}. The update assumes that they agree.",
            "Try --set dtype=float32, or a lower --lr.",
            "logprob_gap",
        )


def _values(lines: Sequence[Line], key: str) -> list[float]:
    return [line[key] for line in lines if phase_of(line) == GENERATOR and known(line.get(key))]


def _responses(count: int) -> str:
    return "1 response" if count == 1 else f"{count:,} responses"
