"""A child process that compares mathematical answers. It replies true or false, or null if it ran out of memory."""

import signal
import sys
from fractions import Fraction

from stridewise.tasks.graders.code.runner import die_with_parent, limit_memory
from stridewise.utils.processes import parent_channel


def main(seconds: float, memory: int) -> None:
    die_with_parent()
    parent = parent_channel()

    from stridewise.tasks.graders.maths.quantities import Tolerance
    from stridewise.tasks.graders.maths.structures import same

    # The first answer must not pay for SymPy's late imports, and a broken installation must not pass for wrong answers.
    if not same("\\frac{\\sqrt{2}}{2}+x^2", "\\sin(\\pi/4)+x \\cdot x", Tolerance()):
        sys.exit("the LaTeX parser does not work; install math-verify again")
    limit_memory(memory)
    parent.send("ready")
    for gold, answer, absolute, relative in parent:
        signal.alarm(int(seconds) + 2)  # this ends the process if the parent is not there to do it
        try:
            equal = bool(same(gold, answer, Tolerance(Fraction(absolute), Fraction(relative))))
        except MemoryError:
            equal = None
        except Exception:  # SymPy raises errors of every kind on nonsense, and nonsense is a wrong answer
            equal = False
        signal.alarm(0)
        parent.send(equal)


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
