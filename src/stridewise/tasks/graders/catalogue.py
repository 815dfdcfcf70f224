"""List the built-in graders by name."""

from collections.abc import Callable
from dataclasses import dataclass

from stridewise.core.problems import Problem
from stridewise.tasks.graders import choice, gym, words
from stridewise.tasks.graders.code import grader as code
from stridewise.tasks.graders.markers import AnswerText
from stridewise.tasks.graders.maths import grader as maths
from stridewise.tasks.graders.maths import prose
from stridewise.tasks.graders.settings import grader_name
from stridewise.tasks.graders.work import Work


@dataclass(frozen=True)
class Grader:
    find: Callable[[AnswerText], str | None]
    """Returns the answer that a reply gives."""
    compare: Callable[[Problem, str], bool | Work]
    """Says whether that answer is right, or returns the job with which a worker process can decide it."""
    fault: Callable[[Problem], str | None]
    """Returns the reason why no answer to the problem can be graded, if there is one."""
    needs_gold: bool = True


GRADERS = {
    "math": Grader(prose.find_maths, maths.compare_maths, maths.maths_fault),
    "choice": Grader(choice.find_choice, choice.compare_choice, choice.choice_fault),
    "text": Grader(words.find_text, words.compare_text, words.text_fault),
    "table": Grader(words.find_text, words.compare_table, words.table_fault),
    "code": Grader(code.find_program, code.compare_program, code.program_fault, needs_gold=False),
    "code-output": Grader(code.find_output, code.compare_output, code.output_fault),
    "code-input": Grader(code.find_input, code.compare_input, code.input_fault, needs_gold=False),
    "reasoning-gym": Grader(gym.find_gym, gym.compare_gym, gym.gym_fault, needs_gold=False),
}


def name_for(problem: Problem, override: str | None) -> str:
    """The grader of the problem's set comes before the run's `override`, and that before the record's own."""
    name = (problem.own_grading or {}).get("grader") or override or problem.grader
    return name if name in GRADERS else grader_name(name)
