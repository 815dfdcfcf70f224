"""Time the maths grader against Math-Verify alone, on responses whose answers are plain numbers.

python benchmarks/grading.py [--responses 2000]
"""

import argparse
import random
import time

from math_verify import parse, verify

from stridewise.core.problems import Problem
from stridewise.tasks.graders.manager import Completion, RewardManager
from stridewise.tasks.graders.settings import GradingSettings

ENDINGS = ["So the total is $\\boxed{%s}$.", "#### %s", "The answer is %s.", "That makes %s in all."]


def responses(count: int, seed: int) -> list[Completion]:
    """Worked sums, half of them right. Numbers hardly repeat, so that neither side's cache helps."""
    draw, made = random.Random(seed), []
    for place in range(count):
        total, lines = draw.randint(1000, 900_000), []
        for _ in range(6):
            more = draw.randint(2, 999)
            lines.append(f"Then {more} more arrive, which gives {total} + {more} = {total + more} parcels.")
            total += more
        stated = total + draw.choice([0, 1])
        written = draw.choice([f"{stated}", f"{stated:,}", f"{stated}.0"])
        text = "\n".join([*lines, ENDINGS[place % len(ENDINGS)] % written])
        made.append(Completion(Problem(str(place), (), str(total)), text))
    return made


def ours(batch: list[Completion]) -> list[bool]:
    with RewardManager(GradingSettings()) as reward_manager:
        return [bool(verdict.correct) for verdict in reward_manager.judge(batch)]


def theirs(batch: list[Completion]) -> list[bool]:
    return [verify(parse(response.problem.answer), parse(response.text)) for response in batch]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--responses", type=int, default=2000)
    count = parser.parse_args().responses
    seconds, verdicts = {}, {}
    for name, grade in {"Stridewise": ours, "Math-Verify": theirs}.items():
        grade(responses(20, seed=0))
        batch = responses(count, seed=1)
        started = time.process_time()
        verdicts[name] = grade(batch)
        seconds[name] = time.process_time() - started
        print(f"{name:12} {seconds[name] / count * 1e6:8.0f} µs of CPU per response, {sum(verdicts[name])} right")
    agreed = sum(a == b for a, b in zip(*verdicts.values(), strict=True))
    print(f"{seconds['Math-Verify'] / seconds['Stridewise']:.1f} times as fast; {agreed} of {count} verdicts agree")


if __name__ == "__main__":
    main()
