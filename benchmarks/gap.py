"""How far the built-in sampler's log-probs are from the learner's pass in bfloat16, which `max_gap` must allow.

python benchmarks/gap.py
"""

import argparse

import numpy as np

from stridewise.core.problems import Message, Problem
from stridewise.core.protocols import POLICY
from stridewise.core.rollouts import Group, Rollout
from stridewise.core.samples import Request
from stridewise.engine.actors import ActorSpec, load_actors
from stridewise.engine.model.source import ModelSource
from stridewise.engine.settings import GAP_CAP, MAX_GAP, LearnerSettings, ModelSettings

QUESTION = "A train covers 180 km in 2.5 hours. How far does it go in 4 hours? Think step by step."


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=48)
    options = parser.parse_args()

    settings = ModelSettings(model=options.model, dtype="bfloat16")
    source = ModelSource(settings)
    policy = load_actors({POLICY: ActorSpec(source, LearnerSettings())}, settings, 1.0)[POLICY]
    problem = Problem("", (Message("user", QUESTION),), "288")
    prompt = source.tokenizer.render(problem.messages)
    [samples] = policy.sampler.sample([Request(prompt, 8, options.tokens, 1.0, 0, source.tokenizer.stop_ids)])
    scores = policy.scorer.score([Group(problem, prompt, tuple(map(Rollout.of, samples)))], 1.0)

    gaps = np.concatenate([score.logprobs - sample.logprobs for score, sample in zip(scores, samples, strict=True)])
    print(
        f"Over {len(gaps)} tokens the mean gap is {np.abs(gaps).mean():.4f} (max_gap={MAX_GAP}) and the largest "
        f"{np.abs(gaps).max():.2f}. The cap cuts {(gaps > np.log(GAP_CAP)).sum()} weights."
    )


if __name__ == "__main__":
    main()
