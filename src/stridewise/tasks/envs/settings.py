"""These settings apply to multi-turn environments."""

from pydantic import Field

from stridewise.core.settings import Settings


class EnvSettings(Settings):
    max_turns: int = Field(20, ge=1)
    """In an environment, an episode that is not over after this many turns ends with the reward that it has."""
    world_seconds: float = Field(120.0, gt=0, le=86_400)
    """An environment has this long for one reset or one step. After that, its episode is counted and left out."""
    world_episodes: int = Field(64, ge=1)
    """Run this many episodes at once, each with a process of its own. A group is never split."""
