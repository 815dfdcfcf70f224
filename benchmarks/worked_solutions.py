"""Write the training problems of `arithmetic` with worked solutions, for the study in recipes/teachers.

python benchmarks/worked_solutions.py runs/worked
"""

import argparse
import json
import re
from pathlib import Path

from stridewise.tasks.synthetic import arithmetic

PARTS = {"study": slice(0, 3000), "tuning": slice(3000, 3800), "validation": slice(3800, 4000)}
"""The study trains on the first part. Tuning trains on the second and is scored on the third."""


def solution(question: str) -> str:
    """Return a line that says what to do, a line for each calculation, and the answer's line."""
    numbers = [int(number) for number in re.findall(r"\d+", question)]
    a, b = numbers[:2]
    if len(numbers) == 3:
        c = numbers[2]
        plan = f"We add {a} and {b}, and then subtract {c}."
        calculations = [f"{a} + {b} = {a + b}", f"{a + b} - {c} = {a + b - c}"]
    elif " left" in question:
        plan = f"We subtract {b} from {a}."
        calculations = [f"{a} - {b} = {a - b}"]
    elif " more" in question:
        plan = f"We add {a} and {b}."
        calculations = [f"{a} + {b} = {a + b}"]
    else:
        plan = f"We multiply {a} by {b}."
        calculations = [f"{a} * {b} = {a * b}"]
    return "\n".join([plan, *calculations, f"The answer is {calculations[-1].split()[-1]}."])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    rows = [
        {"question": problem.question, "answer": problem.answer, "solution": solution(problem.question)}
        for problem in arithmetic.problems(held_out=False)
    ]
    assert all(row["solution"].endswith(f" {row['answer']}.") for row in rows)
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in PARTS.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[part]))


if __name__ == "__main__":
    main()
