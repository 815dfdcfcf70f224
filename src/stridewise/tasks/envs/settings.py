"""The settings of multi-turn environments."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from stridewise.core.settings import Role, Settings, SpecSetting
from stridewise.utils.user_code import Spec

SOLE_FACTORY = ""
"""The name of an `environment_factory` that serves every record."""
NO_RECORDS = "environment_factory"
"""The value of `data` if the environment makes its own problems in `reset`."""


def _by_name(value: Any) -> Any:
    if isinstance(value, Spec):
        return {SOLE_FACTORY: value}
    if not isinstance(value, Mapping):
        raise ValueError("give the class, and not an instance of it, or a dict of classes by name")
    return value


class EnvSettings(Settings):
    environment_factory: Annotated[dict[str, SpecSetting], BeforeValidator(_by_name), Role.FUNCTION] = Field(
        default_factory=dict
    )
    """TRL's environment class as file.py:Class, or several by the names in the data's `environment` column."""
    max_turns: int = Field(20, ge=1)
    """The most turns of an episode, or calls of an agent. An episode that is not over then keeps what it has earned."""
    world_seconds: float = Field(120.0, gt=0, le=86_400)
    """An environment's seconds for one reset or one turn. After that, its episode is counted and left out."""
    world_episodes: int = Field(64, ge=1)
    """The number of episodes that run at once, each with an instance of its own."""

    @classmethod
    def implied(cls, stated: Mapping[str, Any]) -> dict[str, Any]:
        return {"data": NO_RECORDS} if "environment_factory" in stated else {}
