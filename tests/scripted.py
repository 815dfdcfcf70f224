"""A policy that follows a script, for many episodes at once."""

import numpy as np

from stridewise.config.parts import TaskSettings
from stridewise.config.resolve import flatten, resolve
from stridewise.core.samples import Sample
from stridewise.jobs.data import gradable_problems
from stridewise.tasks.graders.manager import RewardManager
from stridewise.trainer.continuations import Prefix, continue_and_grade
from stridewise.trainer.play import Sampling
from stridewise.trainer.rollout import roll_out


class Script:
    """Says these things, one a turn, under a template in ChatML."""

    def __init__(self, tokenizer, turns):
        self._tokenizer = tokenizer
        self._turns = turns

    def turn_after(self, prompt):
        number = self._tokenizer.hf.decode(prompt).count("<|im_start|>assistant") - 1
        return self._tokenizer.complete(self._turns[number])[0]

    def sample(self, requests):
        said = [self.turn_after(request.prompt) for request in requests]
        samples = [Sample(tokens, np.zeros(len(tokens)), np.zeros(len(tokens)), False) for tokens in said]
        return [[sample] * request.count for sample, request in zip(samples, requests, strict=True)]


def problems_of(data, **settings):
    task = resolve(TaskSettings, settings)
    [(_, source)] = flatten({"data": data})
    with RewardManager(task.grading) as reward_manager:
        return gradable_problems(source, task, reward_manager, held_out=False).problems


def played(env, problems, turns, count=1, keep=False):
    sampling = Sampling(count, 2000, 1.0, keep=keep)
    return roll_out(problems, range(len(problems)), Script(env.tokenizer, turns), env, env.tokenizer, sampling)


def continued(env, group, turn, turns, count=2):
    """Go on from the start of a turn of the group's first episode."""
    rollout = group.rollouts[0]
    prefix = Prefix.of(group, rollout, rollout.turn_spans[turn][0])
    script = Script(env.tokenizer, turns)
    [continuations] = continue_and_grade([prefix], [7], script, env, env.tokenizer, Sampling(count, 2000, 1.0))
    return continuations


def assert_every_turn_goes_on_as_it_did(env, group, turns):
    whole = group.rollouts[0]
    for turn, (start, _) in enumerate(whole.turn_spans):
        for rest in continued(env, group, turn, turns):
            assert rest.tokens.tolist() == whole.tokens[start:].tolist()
            assert (rest.verdict, rest.verdict.turn_rewards) == (whole.verdict, whole.verdict.turn_rewards)
