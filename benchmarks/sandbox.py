"""Time the grading of right programs: `python benchmarks/sandbox.py [OTHER_CHECKOUT]`.

With another checkout, the two are timed in turns and the ratio is printed. To time Landlock, take `bwrap` off the PATH.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROUNDS = 7
PROGRAMS = 20
GRADINGS = {
    "1 test": {"tests": [{"input": "1 2", "output": "3"}]},
    "20 tests": {"tests": [{"input": f"{n} 2", "output": str(n + 2)} for n in range(20)]},
    "20 asserts": {"asserts": [f"assert add({n}, 2) == {n + 2}" for n in range(20)]},
}
PROGRAM = "def add(a, b): return a + b\nif __name__ == '__main__': print(add(*map(int, input().split())))"


def measure() -> dict[str, float]:
    """Return the seconds for one program. The first of each kind is not timed, since it may try the sandbox."""
    from stridewise.core.problems import Problem
    from stridewise.tasks.graders.manager import Completion, RewardManager
    from stridewise.tasks.graders.settings import GradingSettings

    seconds = {}
    with RewardManager(GradingSettings(grading_workers=1)) as manager:
        for name, grading in GRADINGS.items():
            problem = Problem(name, (), "", "code", grading)
            first, *others = (Completion(problem, f"```python\n{PROGRAM}  # {n}\n```") for n in range(PROGRAMS + 1))
            manager.judge([first])
            start = time.perf_counter()
            assert all(verdict.correct for verdict in manager.judge(others))
            seconds[name] = (time.perf_counter() - start) / PROGRAMS
    return seconds


def measured_in(checkout: Path) -> dict[str, float]:
    environment = os.environ | {"PYTHONPATH": str(checkout / "src")}
    done = subprocess.run([sys.executable, __file__, "--measure"], env=environment, capture_output=True, check=True)
    return json.loads(done.stdout)


def main(others: list[str]) -> None:
    checkouts = [Path(__file__).resolve().parents[1], *map(Path, others)]
    rounds = [[measured_in(checkout) for checkout in checkouts] for _ in range(ROUNDS)]
    for name in GRADINGS:
        ours, *theirs = (statistics.median(run[name] for run in runs) for runs in zip(*rounds, strict=True))
        ratios = "".join(f", against {1000 * other:.1f} ms: {ours / other:.2f} times" for other in theirs)
        print(f"{name}: {1000 * ours:.1f} ms{ratios}")


if __name__ == "__main__":
    if sys.argv[1:] == ["--measure"]:
        print(json.dumps(measure()))
    else:
        main(sys.argv[1:])
