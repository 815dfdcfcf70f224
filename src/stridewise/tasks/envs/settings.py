"""The settings of worlds."""

from pydantic import Field

from stridewise.settings import Settings


class WorldSettings(Settings):
    max_turns: int = Field(20, ge=1)
    """In a world, an episode that is not over after so many turns is lost."""
