"""A credit of our own that no credit function can express: a tree whose branches are all trained on.

Each of 4 responses to a problem branches twice at its most uncertain token, which samples about as many tokens as 8
responses. With V the mean reward of a response's three leaves, and M that of the problem's twelve:

    credit    before the branching    after it
    local     V - M                   R - V
    both      2 (V - M)               (R - V) + (R - M)
    values    V                       R

Three tuning seeds choose a credit and a target KL on the validation problems. Ten fresh seeds then compare it with
raft, the best baseline, on the test problems.

    stridewise ground runs/ground-long --variant long --chain 3 5
    python benchmarks/tree.py runs/ground-long
"""

import sys
from dataclasses import dataclass, replace
from itertools import count, product

import numpy as np

from stridewise.analysis.differences import difference
from stridewise.config.configs import TrainConfig
from stridewise.config.resolve import resolve
from stridewise.core.rollouts import Assignment, rollouts_of
from stridewise.engine.model.source import ModelSource
from stridewise.jobs.reinforcement import build_trainer, library_for, method_inputs
from stridewise.tasks.data.problems import load_problems
from stridewise.tasks.envs.question import QuestionEnv
from stridewise.tasks.graders.manager import RewardManager
from stridewise.trainer.context import StepContext
from stridewise.trainer.continuations import Prefix

SAMPLED_TOKENS = 40_000
COMMON = {"method": "raft", "prompts": 4, "max_new_tokens": 160, "lr": 3e-4, "steps": 100, "grading_workers": 1}
CREDITS = {
    "local": lambda reward, value, mean: (value - mean, reward - value),
    "both": lambda reward, value, mean: (2 * (value - mean), 2 * reward - value - mean),
    "values": lambda reward, value, mean: (value, reward),
}


@dataclass(frozen=True)
class Tree:
    credit: str

    def explore(self, groups, context):
        cuts = {r: int(r.entropy.argmax()) for r in rollouts_of(groups)}
        prefixes = [Prefix.of(group, r, cuts[r]) for group in groups for r in group.rollouts]
        branches, grown = dict(zip(cuts, context.continue_and_grade(prefixes, 2, "branch"), strict=True)), []
        for group in groups:
            values = {r: np.mean([r.reward, *branches[r].rewards]) for r in group.rollouts}
            mean = np.mean(list(values.values()))

            def credited(leaf, value, cut, mean=mean):
                advantage = np.where(np.arange(len(leaf.tokens)) < cut, *CREDITS[self.credit](leaf.reward, value, mean))
                return replace(leaf, advantage=advantage)

            grown.append(group.with_rollouts(credited(r, values[r], cuts[r]) for r in values))
            grown += [
                branches[r].with_rollouts(credited(leaf, values[r], 0) for leaf in branches[r].rollouts) for r in values
            ]
        return grown, {}

    def assign(self, groups):
        return Assignment([r.advantage for r in rollouts_of(groups)])


def run(ground, credit, target_kl, seed, split):
    """Train with a tree, or with raft if there is no credit, and return whether each held-out problem is solved."""
    own = {"model": f"{ground}/model", "data": f"{ground}/train.jsonl", "target_kl": target_kl, "seed": seed}
    recipe = resolve(TrainConfig, COMMON, own, {"group_size": 4 if credit else 8})
    source = ModelSource(recipe.model)
    train, held_out = (
        load_problems(f"{ground}/{name}.jsonl", recipe.task.reading, False).problems for name in ("train", split)
    )
    with RewardManager(recipe.task.grading) as manager:
        env = QuestionEnv(source.tokenizer, manager)
        trainer = build_trainer(recipe, method_inputs(recipe, source, env, library_for(recipe, train), train))
        if credit:
            tree = Tree(credit)
            plan = trainer.plan.changed(lambda phase: replace(phase, explorers=(tree,), credit=tree))
            trainer = replace(trainer, plan=plan)
        steps, spent = count(1), 0
        while spent < SAMPLED_TOKENS:
            spent += trainer.step(next(steps)).metrics["sampled_tokens"]
        context = StepContext(trainer.rollouts, trainer.actors, 0)
        return [float(bool(r.correct)) for r in rollouts_of(context.roll_out(held_out, "held out", 1))]


def main(ground):
    scores = {}
    for choice in product(CREDITS, (3e-4, 1e-3)):
        scores[choice] = np.mean([run(ground, *choice, seed, "validation") for seed in (100, 101, 102)])
        print(f"{choice[0]:7} target_kl {choice[1]:g}: {scores[choice]:.1%} on the validation problems", flush=True)
    best = max(scores, key=scores.get)
    raft, tree = (
        np.array([run(ground, *arm, seed, "test") for seed in range(300, 310)]) for arm in ((None, 1e-3), best)
    )
    found = difference(raft, tree)
    print(f"raft {raft.mean():.1%}, {best[0]} {tree.mean():.1%}: {100 * found.mean:+.1f} points", end=" ")
    print(f"({100 * found.interval[0]:+.1f} to {100 * found.interval[1]:+.1f}), {found.verdict}")


if __name__ == "__main__":
    main(sys.argv[1])
