"""The settings that say which tools a model may call, and within what limits."""

from typing import Annotated

from pydantic import Field

from stridewise.core.settings import ONE_OR_MANY, Role, Settings, SpecSetting


class ToolSettings(Settings):
    tools: Annotated[tuple[SpecSetting, ...], ONE_OR_MANY, Role.FUNCTION] = ()
    """The model's tools: calculator, python, or a typed function with a docstring as file.py:function."""
    max_tool_calls: int = Field(8, ge=1)
    """The most tool calls in an episode. The next gets an error, and a call in a later turn ends the episode."""
    tool_result_chars: int = Field(2000, ge=100)
    """The most characters that a tool's result keeps, from its start and its end."""
    tool_seconds: float = Field(10.0, gt=0, le=86_400)
    """The time limit of one call of a tool, in seconds. Waiting for a worker does not count."""
    tool_workers: Annotated[int, Role.FREE] = Field(64, ge=1)
    """The most calls of each of your tools that run at once. `python` follows `grading_workers`."""
