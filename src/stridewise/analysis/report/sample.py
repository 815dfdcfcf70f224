"""Choose the rollouts that fit on a page, and read only their steps.

The last and the first step come first, and then those that halve the gaps. Within a step, groups whose rewards differ
come first and replayed ones last, so the sample is no measure of accuracy.
"""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from operator import attrgetter

import pyarrow as pa

from stridewise.analysis.report.decoder import Decoder
from stridewise.analysis.report.groups import ShownGroup, show_group
from stridewise.analysis.report.page import encoded_size
from stridewise.analysis.report.stored import StoredRollout, data_uri, read_table
from stridewise.runs.folder import RunFolder
from stridewise.utils.errors import InputError

MAX_BYTES = 16_000_000
"""A page holds at most this many bytes of rollouts, images and held-out responses."""
STEPS = 20
"""The bytes are shared among this many steps, and more steps follow while some are left."""

_STEP = attrgetter("step")


@dataclass(frozen=True)
class ShownRollouts:
    groups: Sequence[ShownGroup]
    images: Mapping[str, str]
    """Each image as a data URI, by the name of its file."""
    whole: bool
    """Whether nothing that was asked for is left out."""


def stored_steps(run: RunFolder, steps: Iterable[int]) -> list[int]:
    """Check the steps one at a time, since a mistyped range may be too long to hold."""
    stored, asked = set(run.steps("rollouts")), set()
    for step in steps:
        if step not in stored:
            fix = f"Choose from {min(stored)} to {max(stored)}." if stored else "It has none: leave --step out."
            raise InputError(f"{run.path} has no rollouts of step {step!r}. {fix}")
        asked.add(step)
    return sorted(asked)


def draw_sample(
    run: RunFolder,
    decoder: Decoder,
    phases: Mapping[int, str],
    problems: Sequence[str],
    read_step: Callable[[int], pa.Table] | None = None,
    taken: int = 0,
) -> ShownRollouts:
    """Choose from the steps in `phases`, which gives the phase of each. `read_step` may add columns to a step's.

    `taken` is the part of the page's room that other responses have.
    """
    groups: list[ShownGroup] = []
    images: dict[str, str] = {}
    wanted = _matcher(problems)
    steps = [step for step in phases if not problems or any(map(wanted, _outline(run, step)))]
    if problems and not steps:
        where = "those steps of " if len(phases) < len(run.steps("rollouts")) else ""
        raise InputError(
            f"No problem in {where}{run.path} matches {' or '.join(map(repr, problems))}. "
            "Give --problem text from a problem's id or question."
        )
    room = MAX_BYTES - taken
    left = room
    whole = True
    for step in _by_priority(steps, phases):
        share = room / min(STEPS, len(steps))
        table = read_step(step) if read_step else read_table(run.rollouts(step))
        for bundle in _bundles(run, decoder, step, table, wanted):
            names = {name for group in bundle for name in group.images} - images.keys()
            found = {name: uri for name in sorted(names) if (uri := data_uri(run.images, name))}
            size = encoded_size([bundle, found])
            if size > left:
                return ShownRollouts(sorted(groups, key=_STEP), images, whole=False)
            if size > share and groups and groups[-1].step == step:
                whole = False
                break
            groups += bundle
            images |= found
            left, share = left - size, share - size
    whole = whole and all(len(group.responses) == group.size for group in groups)
    return ShownRollouts(sorted(groups, key=_STEP), images, whole)


def explain(
    sample: ShownRollouts, stored: int, steps: Sequence[int], problems: Sequence[str], of_audit: bool = False
) -> str:
    """Say how the sample was chosen. `steps` and `problems` are what was asked for, if anything."""
    job, part, parts = ("audit", "batch", "batches") if of_audit else ("run", "step", "steps")
    responses = "responses" if of_audit else "training responses"
    fresh = sum(len(group.responses) for group in sample.groups if group.age is None)
    replayed = sum(len(group.responses) for group in sample.groups if group.age is not None)
    replays = f" Another {replayed:,} are replays of earlier responses." if replayed else ""
    shown = len({group.step for group in sample.groups})
    asked = [
        *(
            [f"the {len(steps):,} {parts} that --step named" if len(steps) > 1 else f"{part} {steps[0]}"]
            if steps
            else []
        ),
        *([f"problems that match {' or '.join(map(repr, problems))}"] if problems else []),
    ]
    scope = f" It is limited to {', and to '.join(asked)}." if asked else ""
    if sample.whole and not asked:
        return f"This page holds all {fresh:,} {responses} of the {job}.{replays}"
    counts = f"This page holds {fresh:,} {responses}, from {shown:,} of the {job}'s {stored:,} {parts}.{replays}{scope}"
    if sample.whole:
        return counts
    return (
        f"{counts} No more would fit. The sample takes the last {part}, the first, and then {parts} that halve the "
        f"gaps. Within a {part}, groups whose rewards differ come first, so it is not a fair sample of accuracy. "
        "Choose others with --step or --problem."
    )


def _by_priority(steps: Sequence[int], phases: Mapping[int, str]) -> list[int]:
    """The phases take turns, so that a rare one is not missed."""
    by_phase = defaultdict(list)
    for step in steps:
        by_phase[phases[step]].append(step)
    return [step for step in chain(*zip_longest(*map(halving, by_phase.values()))) if step is not None]


def halving(steps: Sequence[int]) -> Iterator[int]:
    """Order the steps so that any prefix of them is spread over the run."""
    yield from dict.fromkeys([steps[-1], steps[0]])
    gaps = deque([(0, len(steps) - 1)])
    while gaps:
        low, high = gaps.popleft()
        if (middle := (low + high) // 2) > low:
            yield steps[middle]
            gaps += [(low, middle), (middle, high)]


def _outline(run: RunFolder, step: int) -> list[StoredRollout]:
    columns = ("group", "problem", "question", "reward", "replayed", "review.case")
    return read_table(run.rollouts(step), columns).to_pylist()


def _bundles(
    run: RunFolder, decoder: Decoder, step: int, table: pa.Table, wanted: Callable[[StoredRollout], bool]
) -> Iterator[list[ShownGroup]]:
    """Yield groups that are shown together or not at all: a single one, or all that branch from one solution."""
    outline = _outline(run, step)
    groups: dict[str, list[int]] = defaultdict(list)
    for place, row in enumerate(outline):
        if wanted(row):
            groups[row["group"]].append(place)
    bundles: dict[str, list[list[int]]] = defaultdict(list)
    for name, places in groups.items():
        review = outline[places[0]].get("review")
        bundles[f"case {review['case']}" if review else name].append(places)

    def uniform(bundle: Iterable[Sequence[int]]) -> bool:
        return all(len({outline[place]["reward"] for place in places} - {None}) < 2 for places in bundle)

    def replayed(bundle: Sequence[Sequence[int]]) -> bool:
        return bool(outline[bundle[0][0]].get("replayed"))

    for bundle in sorted(bundles.values(), key=lambda bundle: (replayed(bundle), uniform(bundle))):
        yield [show_group(step, table.take(places).to_pylist(), decoder) for places in bundle]


def _matcher(problems: Sequence[str]) -> Callable[[StoredRollout], bool]:
    """Case is ignored, and a number matches whole: `line 7` is not in `line 70`."""
    texts = ((r"(?<!\d)" * t[0].isdigit()) + re.escape(t) + (r"(?!\d)" * t[-1].isdigit()) for t in problems)
    pattern = re.compile("|".join(texts), re.IGNORECASE)
    return lambda row: bool(pattern.search(row["problem"]) or pattern.search(row["question"]))
