import pytest

from stridewise.core.problems import Problem
from stridewise.tasks.graders.manager import Completion, RewardManager
from stridewise.tasks.graders.settings import GradingSettings


@pytest.fixture(scope="session")
def reward_manager():
    with RewardManager(GradingSettings(grading_workers=1, grading_seconds=20)) as reward_manager:
        yield reward_manager


@pytest.fixture(scope="session")
def verdict(reward_manager):
    def of(gold, text, grader="math", cut_off=False, thinking=False, by=reward_manager, **grading):
        return by.judge([Completion(Problem("test", (), gold, grader, grading), text, cut_off, thinking)])[0]

    return of
