"""Read the records that an agent is given."""

from dataclasses import replace

from stridewise.tasks.agents.loading import load_agent
from stridewise.tasks.agents.settings import AgentSettings
from stridewise.tasks.data.problems import DataSettings, ProblemSet, load_problems
from stridewise.utils import console
from stridewise.utils.errors import InputError
from stridewise.utils.user_code import Spec


def agent_problems(
    source: Spec, settings: AgentSettings, reading: DataSettings, held_out: bool, has_tools: bool
) -> ProblemSet:
    """Return the problems of a source, which needs no questions and no gold answers: the agent may make its own."""
    assert settings.agent
    if has_tools:
        raise InputError("--tool does not apply to an agent, which sends its own tools with each call. Leave it out.")
    if reading.prompt_template:
        console.warn("prompt_template does not apply to an agent, which writes its own messages.")
    load_agent(settings.agent)
    found = load_problems(source, reading, held_out, need_answers=False, need_questions=False)
    # The model sees only the agent's messages. A record's images stay in its columns.
    return replace(found, problems=[replace(p, images=()) if p.images else p for p in found.problems])
