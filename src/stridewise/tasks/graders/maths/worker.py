"""A process that compares mathematical answers: a line of JSON in, a line of JSON out."""

import json
import os
import signal
import sys
from fractions import Fraction

from stridewise.tasks.graders.code.runner import die_with_parent, limit_memory


def main(seconds: float, memory: int) -> None:
    die_with_parent()
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what a library prints must not pass for a reply

    from stridewise.tasks.graders.maths.quantities import Tolerance
    from stridewise.tasks.graders.maths.structures import same

    # The first answer must not pay for SymPy's late imports, and a broken installation must not pass for wrong answers.
    if not same("\\frac{\\sqrt{2}}{2}+x^2", "\\sin(\\pi/4)+x \\cdot x", Tolerance()):
        sys.exit("the LaTeX parser does not work; install math-verify again")
    limit_memory(memory)
    print(json.dumps({"ready": True}), file=replies)
    for line in sys.stdin:
        gold, answer, absolute, relative = json.loads(line)
        signal.alarm(int(seconds) + 2)  # ends this process if the parent is not there to do it
        try:
            reply = {"equal": same(gold, answer, Tolerance(Fraction(absolute), Fraction(relative)))}
        except MemoryError:
            reply = {"memory": True}
        except Exception:  # SymPy raises errors of every kind on nonsense, and nonsense is a wrong answer
            reply = {"equal": False}
        signal.alarm(0)
        print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
