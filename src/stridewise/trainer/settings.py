"""The trainer's settings: what a run trains on, and when it evaluates and saves."""

from typing import Annotated, Literal

from pydantic import Field

from stridewise.core.settings import Hashed, Role, Settings


class RunSettings(Settings):
    data: Annotated[str, Role.PATH, Hashed("data_hash")] = Field(min_length=1)
    """What to train on: a file, a folder, a hub id, a benchmark's name or `arithmetic`."""
    steps: Annotated[int, Role.FREE] = Field(100, ge=1)
    """The last step. A finished run goes on when this is raised."""
    prompts: int = Field(8, ge=1)
    """The number of problems in a step."""
    eval_data: Annotated[str | None, Role.PATH, Hashed("eval_data_hash")] = None
    """Held-out problems, evaluated before the first step and after the last."""
    eval_every: int = Field(0, ge=0)
    """With N above 0, evaluate after every N steps too."""
    eval_limit: int | None = Field(None, ge=1)
    """Evaluate only the first problems."""
    eval_samples: int = Field(1, ge=1)
    """The number of responses to each held-out problem."""
    eval_temperature: float | None = Field(None, ge=0)
    """Held-out problems are sampled at this temperature, in place of `temperature`; 0 is greedy."""
    eval_max_new_tokens: int | None = Field(None, ge=1)
    """Held-out responses have this length limit, in place of `max_new_tokens`."""
    save_every: int = Field(20, ge=1)
    """The number of steps between checkpoints. The last step, Ctrl-C and SIGTERM always save one."""
    keep_checkpoints: int = Field(2, ge=1)
    """This many checkpoints are kept, and older ones are removed."""
    tracker: Literal["tensorboard", "wandb"] | None = None
    """Send the metrics there too."""
