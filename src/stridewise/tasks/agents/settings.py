"""The settings of a user's agent."""

from typing import Annotated

from pydantic import Field

from stridewise.core.settings import Role, Settings, SpecSetting


class AgentSettings(Settings):
    agent: Annotated[SpecSetting | None, Role.FUNCTION] = None
    """Your agent, as file.py:function. It gets a record and an OpenAI endpoint, and returns a reward or an answer."""
    agent_seconds: Annotated[float, Role.FREE] = Field(300.0, gt=0, le=86_400)
    """An agent's seconds until its next call or its return. After that, its episode is counted and left out."""
    agent_episodes: Annotated[int, Role.FREE] = Field(256, ge=1)
    """The number of an agent's episodes that run at once."""
    unfinished_reward: float | None = None
    """The reward of an agent's episode that runs out of calls or context and returns nothing. Unset, it is 0."""
