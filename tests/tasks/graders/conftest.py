import pytest

from stridewise.core.types import Problem
from stridewise.tasks.graders.manager import Judge, Response
from stridewise.tasks.graders.settings import GradingSettings


@pytest.fixture(scope="session")
def judge():
    with Judge(GradingSettings(grading_workers=1, grading_seconds=20)) as judge:
        yield judge


@pytest.fixture(scope="session")
def verdict(judge):
    def of(gold, text, grader="math", cut_off=False, thinking=False, by=judge, **grading):
        return by.judge([Response(Problem("test", (), gold, grader, grading), text, cut_off, thinking)])[0]

    return of
