"""What `sft` makes of worked solutions, under `teach`."""

from collections.abc import Iterator, Sequence
from random import Random

from stridewise.config.recipes import SftRecipe
from stridewise.core.seeds import derive
from stridewise.core.types import Message
from stridewise.methods.feedback.prompts import verifier_prompt
from stridewise.methods.feedback.warmup import Worked
from stridewise.session.data import without
from stridewise.tasks.data.demonstrations import Demonstration
from stridewise.utils.errors import InputError


def lessons(records: Sequence[Demonstration], recipe: SftRecipe) -> list[Demonstration]:
    if recipe.teach == "responses":
        return list(records)

    worked = [(record, Worked.read(record.response)) for record in records]
    faults = [(pair, pair[0].where, _NO_STEPS) for pair in worked if not pair[1].steps or _bare(pair[1])]
    worked = without(worked, faults, recipe.skip_bad_rows)
    taught = []
    if recipe.teach in ("steps", "both"):
        taught += [Demonstration(record.where, record.messages, own.in_blocks) for record, own in worked]
    if recipe.teach in ("critiques", "both"):
        critiques = list(_critiques(worked, recipe))
        if not critiques:
            raise InputError(f"No step in {recipe.data} has a number to corrupt. Write critiques, and teach those.")
        taught += critiques
    return taught


_NO_STEPS = "its response has no worked steps. Name the column of solutions with --answer-column"


def _bare(worked: Worked) -> bool:
    return len(worked.steps) == 1 and len(worked.steps[0].split()) == 1 and not worked.conclusion


def _critiques(worked: Sequence[tuple[Demonstration, Worked]], recipe: SftRecipe) -> Iterator[Demonstration]:
    """Of each solution and of a corrupted copy, so that both verdicts are equally common."""
    for number, (record, right) in enumerate(worked):
        if wrong := right.corrupted(Random(derive(recipe.seed, "corruption", number))):
            for solution, critique in ((right, right.critique), wrong):
                text = verifier_prompt(
                    recipe.feedback, record.messages[-1].content, solution.steps, solution.conclusion
                )
                yield Demonstration(record.where, (Message("user", text),), critique)
