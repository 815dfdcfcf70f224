"""Print a comparison as tables, for the terminal or in Markdown."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from stridewise.cli.output import estimate, print_table
from stridewise.utils.console import printable

if TYPE_CHECKING:
    from stridewise.analysis.claims import Finding
    from stridewise.analysis.comparison import Comparison
    from stridewise.analysis.differences import Difference
    from stridewise.analysis.standings import Standing


def print_comparison(comparison: "Comparison", markdown: bool) -> None:
    tables = {}
    if comparison.claims:
        tables["Claims"] = _claim_rows(comparison.claims, comparison.measure)
    for title, standings in _titled_standings(comparison).items():
        tables[title] = _rows(standings, comparison)
    for title, rows in tables.items():
        if markdown:
            lines = [" | ".join(["", *map(_escaped, row), ""]).strip() for row in rows]
            print(f"{_escaped(title)}:\n", lines[0], "|---" * len(rows[0]) + "|", *lines[1:], sep="\n")
        else:
            print(printable(f"{title}:"))
            print_table(rows)
        print()
    print("Differences are paired by problem, with 95% intervals; ± is the spread over seeds.")
    for note in comparison.notes:
        print(_escaped(note) if markdown else printable(note))


def _titled_standings(comparison: "Comparison") -> dict[str, Sequence["Standing"]]:
    """Return the default view, then each named set in that view, and then the other views."""
    views = {
        "steps": (f"At {comparison.step:,} steps", comparison.equal_steps),
        "tokens": (f"At {comparison.sampled_tokens or 0:,} sampled tokens", comparison.equal_tokens),
        "compute": (f"At equal compute, {comparison.flops or 0:.3g} FLOPs", comparison.equal_compute),
    }
    where, standings = views.pop(comparison.default_view)
    is_trained = comparison.step or comparison.default_view != "steps"
    opening = f"{where}, against {comparison.baseline}" if is_trained else f"Compared against {comparison.baseline}"
    caveat = "" if comparison.held_out else " that are not held out"
    titled = {f"{opening}, on {comparison.problems:,} problems{caveat}": standings}
    for name, subject in comparison.subjects.items():
        titled[f"{opening}, on the {subject.problems:,} problems of {name}"] = subject.standings
    return titled | {title: standings for title, standings in views.values() if standings}


def _claim_rows(claims: Sequence["Finding"], score: str) -> list[list[str]]:
    units = {"accuracy": "accuracy" if score == "accuracy" else "100 × mean reward", "tokens": "% of tokens saved"}
    return [["claim", "comparison", "measure", "seeds", "gain", "verdict", "seeds needed"]] + [
        [
            c.claim + ("" if c.named_first else " (named afterwards)"),
            f"{c.arm} against {c.against}, at equal {c.at}" + (f", on {c.subject}" if c.subject else ""),
            units[c.measure],
            str(c.seeds),
            estimate(c.gain, c.interval, "+.1f"),
            c.verdict,
            f"{c.seeds_needed or 'over 1,000, or more problems,'} for {c.effect:g} points",
        ]
        for c in claims
    ]


def _rows(standings: Sequence["Standing"], comparison: "Comparison") -> list[list[str]]:
    k = comparison.k
    shares = [share for s in standings for share in s.pattern_use.items()] if comparison.patterns_named else []
    used = dict.fromkeys(name for name, share in shares if share >= 0.001)
    rows = []
    for s in standings:
        title, scale, form = ("accuracy %", 100, ".1f") if s.reward is None else ("mean reward", 1, ".3f")
        score = s.accuracy if s.reward is None else s.reward
        deviation = s.accuracy_sd if s.reward is None else s.reward_sd
        gain = s.accuracy_difference or s.reward_difference
        spread = "" if deviation is None else f" ± {scale * deviation:{form}}"
        assert score is not None
        row = {
            "arm": s.arm,
            "seeds": str(s.seeds),
            title: f"{scale * score:{form}}{spread}",
            "difference": _difference(gain, scale, form),
            "verdict": _verdict(gain),
            "tokens": f"{s.tokens:.1f}",
            "token difference": _difference(s.tokens_difference, 1),
        }
        if k > 1 and s.pass_at_k is not None:
            row[f"pass@{k} %"] = f"{100 * s.pass_at_k:.1f}"
        row |= {f"{name} %": f"{100 * s.pattern_use[name]:.1f}" if name in s.pattern_use else "-" for name in used}
        if any(other.seconds for other in standings):
            row["sampled"] = f"{s.sampled_tokens:,.0f}"
            if any(other.flops for other in standings):
                row["FLOPs"] = "-" if s.flops is None else f"{s.flops:.3g}"
            row["seconds"] = f"{s.seconds:,.0f}"
        rows.append(row)
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def _difference(found: "Difference | None", scale: float, form: str = ".1f") -> str:
    if found is None:
        return ""
    return estimate(scale * found.mean, (scale * found.interval[0], scale * found.interval[1]), f"+{form}")


def _verdict(found: "Difference | None") -> str:
    if found is None:
        return "baseline"
    if found.verdict != "cannot tell" or found.over == "problems":
        return found.verdict
    if found.seeds_needed is None:
        return "cannot tell: over 1,000 seeds"
    return f"cannot tell: about {found.seeds_needed} seeds" + (", more problems" if found.needs_more_problems else "")


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", printable(text).replace("\n", " "))
