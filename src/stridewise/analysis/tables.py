"""Lay a comparison's claims and standings out as tables of text for readers, and as records of numbers.

In a record, `amount` is the steps, tokens or FLOPs at which the arms are compared, and `sd` is the spread over seeds.
`low` and `high` bound the `difference`, and hold for so many `comparisons` at once.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from stridewise.analysis.claims import Finding
from stridewise.analysis.differences import Difference
from stridewise.analysis.estimates import Interval
from stridewise.analysis.standings import Standing
from stridewise.runs.study_manifest import At
from stridewise.utils.table_formats import Record, Table

COLUMNS = (
    *("view", "amount", "set", "problems", "claim", "arm", "against", "seeds", "measure"),
    *("mean", "sd", "difference", "low", "high", "comparisons", "verdict", "sampled_tokens", "flops", "seconds"),
)
"""The keys of the records."""


@dataclass(frozen=True)
class Ranking:
    """The arms in one view, on all problems or on one named set. The baseline comes first."""

    at: At
    amount: int
    subject: str | None
    problems: int
    standings: Sequence[Standing]

    @property
    def where(self) -> str:
        """The view and its amount, in words."""
        return {
            "steps": f"At {self.amount:,} steps",
            "tokens": f"At {self.amount:,} sampled tokens",
            "compute": f"At equal compute, {self.amount:.3g} FLOPs",
        }[self.at]


def claims_table(claims: Sequence[Finding], score: str, caption: str) -> Table:
    units = {"accuracy": "accuracy" if score == "accuracy" else "100 × mean reward", "tokens": "% of tokens saved"}
    rows = []
    for found in claims:
        on_subject = f", on {found.subject}" if found.subject else ""
        seeds_needed = found.seeds_needed or "over 1,000, or more problems,"
        rows.append(
            {
                "claim": found.claim + ("" if found.named_first else " (named afterwards)"),
                "comparison": f"{found.arm} against {found.against}, at equal {found.at}{on_subject}",
                "measure": units[found.measure],
                "seeds": str(found.seeds),
                "gain": _with_interval(found.gain, found.interval, 1, ".1f"),
                "verdict": found.verdict,
                "seeds needed": f"{seeds_needed} for {found.effect:g} points",
            }
        )
    return Table("Claims", rows, caption)


def standing_rows(
    standings: Sequence[Standing], k: int, with_patterns: bool, claimed: Collection[str]
) -> list[dict[str, str]]:
    """The `claimed` arms get no count of the seeds that they need, since their claims have one."""
    shares = [share for standing in standings for share in standing.pattern_use.items()] if with_patterns else []
    patterns = dict.fromkeys(name for name, share in shares if share >= 0.001)
    rows = []
    for standing in standings:
        heading, scale, form = ("accuracy %", 100, ".1f") if standing.reward is None else ("mean reward", 1, ".3f")
        score, deviation, gain = _score(standing)
        spread = "" if deviation is None else f" ± {scale * deviation:{form}}"
        row = {
            "arm": standing.arm,
            "seeds": str(standing.seeds),
            heading: f"{scale * score:{form}}{spread}",
            "difference": _difference(gain, scale, form),
            "verdict": _verdict(gain, with_seeds=standing.arm not in claimed),
            "tokens": f"{standing.tokens:.1f}",
            "token difference": _difference(standing.tokens_difference, 1, ".1f"),
        }
        if k > 1 and standing.pass_at_k is not None:
            row[f"pass@{k} %"] = f"{100 * standing.pass_at_k:.1f}"
        for name in patterns:
            row[f"{name} %"] = f"{100 * standing.pattern_use[name]:.1f}" if name in standing.pattern_use else "-"
        if any(other.seconds for other in standings):
            row["sampled"] = f"{standing.sampled_tokens:,.0f}"
            if any(other.flops for other in standings):
                row["FLOPs"] = "-" if standing.flops is None else f"{standing.flops:.3g}"
            row["seconds"] = f"{standing.seconds:,.0f}"
        rows.append(row)
    return rows


def claim_record(found: Finding, score: str) -> Record:
    """A gain is a share here, and not in points, as the other records' differences are."""
    return {
        "view": found.at,
        "set": found.subject,
        "claim": found.claim + ("" if found.named_first else " (named afterwards)"),
        "arm": found.arm,
        "against": found.against,
        "seeds": found.seeds,
        "measure": "share of tokens saved" if found.measure == "tokens" else score,
        "difference": found.gain / 100,
        "low": found.interval[0] / 100,
        "high": found.interval[1] / 100,
        "comparisons": 1,
        "verdict": found.verdict,
    }


def standing_records(ranking: Ranking, score: str, k: int, comparisons: int) -> Iterator[Record]:
    """Yield a record for each arm and measure."""
    for standing in ranking.standings:
        measures = {score: _score(standing), "tokens": (standing.tokens, None, standing.tokens_difference)}
        if k > 1 and standing.pass_at_k is not None:
            measures[f"pass@{k}"] = (standing.pass_at_k, None, standing.pass_at_k_difference)
        for measure, (mean, deviation, found) in measures.items():
            record: Record = {
                "view": ranking.at,
                "amount": ranking.amount,
                "set": ranking.subject,
                "problems": ranking.problems,
                "arm": standing.arm,
                "seeds": standing.seeds,
                "measure": measure,
                "mean": mean,
                "sd": deviation,
                "sampled_tokens": standing.sampled_tokens,
                "flops": standing.flops,
                "seconds": standing.seconds,
            }
            if found:
                record |= {
                    "against": ranking.standings[0].arm,
                    "difference": found.mean,
                    "low": found.interval[0],
                    "high": found.interval[1],
                    "comparisons": comparisons,
                    "verdict": found.verdict,
                }
            yield record


def _score(standing: Standing) -> tuple[float, float | None, Difference | None]:
    """Return the accuracy or else the mean reward, with its spread and its difference."""
    if standing.reward is not None:
        return standing.reward, standing.reward_sd, standing.reward_difference
    assert standing.accuracy is not None
    return standing.accuracy, standing.accuracy_sd, standing.accuracy_difference


def _difference(found: Difference | None, scale: float, form: str) -> str:
    return _with_interval(found.mean, found.interval, scale, form) if found else ""


def _with_interval(value: float, interval: Interval, scale: float, form: str) -> str:
    return f"{scale * value:+{form}} ({scale * interval[0]:+{form}} to {scale * interval[1]:+{form}})"


def _verdict(found: Difference | None, with_seeds: bool) -> str:
    if found is None:
        return "baseline"
    if found.verdict != "cannot tell" or found.over == "problems" or not with_seeds:
        return found.verdict
    if found.seeds_needed is None:
        return "cannot tell: over 1,000 seeds"
    return f"cannot tell: about {found.seeds_needed} seeds" + (", more problems" if found.needs_more_problems else "")
