"""What `sft` makes of worked solutions."""

from collections.abc import Sequence

from stridewise.recipe import SftRecipe
from stridewise.tasks.demonstrations import Demonstration


def lessons(worked: Sequence[Demonstration], recipe: SftRecipe) -> list[Demonstration]:
    return list(worked)
