"""A run's length is given in steps or in epochs, and may change on a resume only if no step would have differed."""

import math
from fractions import Fraction
from typing import TypeVar

from stridewise.config.configs import RunConfig
from stridewise.config.places import fields_of, objects_of, with_values
from stridewise.core.settings import Role
from stridewise.runs.folder import RunFolder
from stridewise.runs.manifest import Manifest
from stridewise.utils.errors import InputError

R = TypeVar("R", bound=RunConfig)


def in_steps(config: R, records: int, offset: int = 0) -> R:
    """Set `steps` from `epochs`. The last step is filled up from the next epoch. `offset` is that of a fork's order."""
    if not config.length.epochs:
        return config
    draws = Fraction(str(config.length.epochs)) * records - offset
    return with_values(config, {"steps": max(math.ceil(draws / config.batches.fresh_prompts), 1)})


def unsampled_settings(config: RunConfig) -> tuple[str, ...]:
    """Name the settings through which a run spends more than its sampled tokens show, so that only compute tells."""
    values = objects_of(config)
    return tuple(name for name, field in fields_of(type(config)) if Role.UNSAMPLED in field.metadata and values[name])


def refuse_other_length(folder: RunFolder, config: RunConfig, previous: Manifest) -> None:
    reached = max(folder.saved_step, folder.model_step)
    planned = previous.settings["steps"]
    steps = config.length.steps
    if steps < reached:
        flag = "--epochs" if config.length.epochs else "--steps"
        raise InputError(f"{folder.path} has reached step {reached}, past steps={steps}. Raise {flag}.")
    schedule = config.learner.lr_schedule
    if schedule != "constant" and steps != planned and reached > config.learner.warmup_steps:
        raise InputError(
            f"{folder.path} has followed lr_schedule={schedule} toward steps={planned}, so with steps="
            f"{steps} it would equal neither run. Put that back, begin again in another --out, "
            f"or change the schedule from here on with `train --from {folder.checkpoint(reached)}`."
        )
