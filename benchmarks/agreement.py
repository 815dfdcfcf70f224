"""Count how often the maths grader and Math-Verify agree with the labels of tests/tasks/graders/olympiad.txt.

python benchmarks/agreement.py
"""

from pathlib import Path

from math_verify import parse, verify

from stridewise.core.problems import Problem
from stridewise.tasks.graders.manager import Completion, RewardManager
from stridewise.tasks.graders.settings import GradingSettings

ANSWERS = Path(__file__).parents[1] / "tests/tasks/graders/olympiad.txt"


def main() -> None:
    lines = [line for line in ANSWERS.read_text().splitlines() if line.startswith(("+", "-"))]
    ours = theirs = 0
    with RewardManager(GradingSettings(grading_workers=1, grading_seconds=20)) as reward_manager:
        for line in lines:
            label, (gold, answer) = line[0] == "+", line[2:].split(" ~ ")
            response = f"So the answer is $\\boxed{{{answer}}}$."
            [verdict] = reward_manager.judge([Completion(Problem("", (), gold), response)])
            boxed_gold = "\\boxed{" + gold.replace("\\$", "").replace("$", "").removesuffix(".") + "}"
            verified = verify(parse(boxed_gold), parse(response))
            ours += verdict.correct == label
            theirs += verified == label
            if verdict.correct != label or verified != label:
                print(f"Stridewise {verdict.correct!s:5}  Math-Verify {verified!s:5}  {line}")
    print(f"Of {len(lines)} labels, Stridewise agrees with {ours} and Math-Verify with {theirs}.")


if __name__ == "__main__":
    main()
