"""A tiny run spends most of its time starting SymPy's worker processes, so most tests compare answers without them.

The comparison is the same. The tests in tasks/, and those that start a command as a process, use real workers.
"""

import threading
from dataclasses import astuple
from fractions import Fraction
from unittest import mock

from stridewise.core.verdicts import Reason, Verdict
from stridewise.tasks.graders.pool import Pool

_ONE_AT_A_TIME = threading.Lock()


def _compare(_pool, job, _cancelled):
    from stridewise.tasks.graders.maths.quantities import Tolerance
    from stridewise.tasks.graders.maths.structures import same

    gold, answer, absolute, relative = astuple(job)
    try:
        with _ONE_AT_A_TIME:
            equal = same(gold, answer, Tolerance(Fraction(absolute), Fraction(relative)))
    except Exception:  # as in the worker, nonsense is a wrong answer
        equal = False
    return Verdict.of(Reason.RIGHT if equal else Reason.WRONG)


def in_this_process():
    return mock.patch.object(Pool, "_compare", _compare)
