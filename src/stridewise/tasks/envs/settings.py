"""The settings of worlds."""

from pydantic import Field

from stridewise.core.settings import Settings


class EnvSettings(Settings):
    max_turns: int = Field(20, ge=1)
    """In a world, an episode that is not over after so many turns ends with the reward that it has."""
    world_seconds: float = Field(120.0, gt=0, le=86_400)
    """The time that a world has for one reset or one step. After that, its episode is counted and left out."""
    world_episodes: int = Field(64, ge=1)
    """Episodes under way at once, each with a process of its own. A group is never split."""
