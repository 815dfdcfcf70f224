"""The HMM guide on a real model: how often its pattern appears, how the text reads, and what a token costs.

    python benchmarks/guides.py --data gsm8k=train.jsonl --hmm runs/guided

Guided text is set beside text with the same pattern's phrase forced in at a random place. Times are of the processor,
per sampled token, with no stop token, so that all arms have the same batch throughout.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from stridewise.config.recipes import TrainRecipe
from stridewise.config.resolve import resolve
from stridewise.core.types import Request, Rollout
from stridewise.engine.model.source import ModelSource
from stridewise.methods.spec import Resources
from stridewise.session.build import build_trainer, inputs_for, library_for
from stridewise.tasks.data.problems import load_problems
from stridewise.tasks.envs.question import QuestionEnv
from stridewise.tasks.graders.manager import RewardManager
from stridewise.trainer.context import StepContext


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", default="arithmetic")
    parser.add_argument("--hmm", help="a ctrl-r run, whose HMM to use in place of fitting one")
    parser.add_argument("--problems", type=int, default=12)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3, help="of timing; 0 leaves it out")
    options = parser.parse_args()
    settings = {"model": options.model, "data": options.data, "method": "ctrl-r", "ctrl_r.hmm": options.hmm}
    recipe = resolve(TrainRecipe, settings, {"max_new_tokens": options.tokens, "temperature": 0.8})
    source, problems = ModelSource(recipe), load_problems(options.data, recipe, held_out=False).problems
    inputs = inputs_for(recipe, source, library_for(recipe, problems))
    with RewardManager(recipe) as reward_manager, TemporaryDirectory() as folder:
        env = QuestionEnv(source.tokenizer, reward_manager)
        trainer = build_trainer(recipe, inputs, env, problems, folder=Path(folder))
    sampler, tokenizer, hmm = trainer.actors["policy"].sampler, source.tokenizer, trainer.plan.phase(1).guide
    requests = [
        Request(env.prompt(problem), 8, options.tokens, recipe.temperature, seed, tokenizer.stop_ids)
        for seed, problem in enumerate(problems[-options.problems :])
    ]
    reading(sampler, requests, hmm, inputs.library, trainer.rollouts.finder, tokenizer)
    if not options.rounds:
        return
    learned = resolve(TrainRecipe, settings, {"method": "ctrl-r-learned"})
    resources = Resources(StepContext(trainer.rollouts, {}, 0), inputs.library, source.config.hidden_size)
    learned = learned.plan(resources).phase(1).guide
    timing(sampler, requests[:4], {"plain": None, "hmm": hmm, "learned": learned}, options.rounds)


def reading(sampler, requests, guide, library, finder, tokenizer):
    def flat(requests):
        return [
            (request, sample) for request, own in zip(requests, sampler.sample(requests), strict=True) for sample in own
        ]

    def spans(tokens, pattern):
        found = finder.find(Rollout(tokens, np.ones(len(tokens), bool), None, None))
        return [phrase for phrase in found if phrase.pattern == pattern]

    plain, guided = flat(requests), flat([replace(request, guide=guide) for request in requests])
    patterns, rng = [sample.guidance.patterns[0] for _, sample in guided], np.random.default_rng(0)
    forced = []
    for (request, sample), pattern in zip(plain, patterns, strict=True):
        phrase = tokenizer.encode(" " + rng.choice(library[pattern]))
        starts = [
            t
            for t, token in enumerate(sample.tokens[: request.max_new_tokens - len(phrase) - 1])
            if tokenizer.token_bytes[token][:1] == b" "
        ]
        forced.append(
            replace(request, count=1, given=np.concatenate([sample.tokens[: rng.choice(starts or [0])], phrase]))
        )
    going_on = [
        replace(
            r,
            prompt=np.concatenate([r.prompt, r.given]),
            max_new_tokens=r.max_new_tokens - len(r.given),
            given=None,
            seed=n,
        )
        for n, r in enumerate(forced)
    ]
    arms = {
        "unguided": [(s.tokens, s.logprobs) for _, s in plain],
        "guided": [(s.tokens, s.logprobs) for _, s in guided],
        "forced at random": [
            (np.concatenate([a.tokens, b.tokens]), np.concatenate([a.logprobs, b.logprobs]))
            for (_, a), (_, b) in zip(flat(forced), flat(going_on), strict=True)
        ],
    }
    for name, responses in arms.items():
        found = [spans(tokens, pattern) for (tokens, _), pattern in zip(responses, patterns, strict=True)]
        phrases = [
            logprobs[own[0].start : own[0].stop].sum()
            for (_, logprobs), own in zip(responses, found, strict=True)
            if own
        ]
        last = sum(len(tokens) - own[0].stop < 3 for (tokens, _), own in zip(responses, found, strict=True) if own)
        print(
            f"{name:17} holds its pattern {len(phrases)} of {len(responses)}, {last} at its very end"
            f"  log-prob a token {np.concatenate([logprobs for _, logprobs in responses]).mean():.3f}"
            f"  of the phrase {np.mean(phrases) if phrases else np.nan:.1f}"
        )
    for pattern, (tokens, _) in list(zip(patterns, arms["guided"], strict=True))[::8]:
        for phrase in spans(tokens, pattern)[:1]:
            around = tokenizer.decode(tokens[max(phrase.start - 20, 0) : phrase.stop + 20])
            print(f"{pattern}, at token {phrase.start}: {around!r}")


def timing(sampler, requests, guides, rounds):
    seconds = {name: [] for name in guides}
    for _ in range(rounds):
        for name, guide in guides.items():
            started = time.process_time()
            drawn = sampler.sample([replace(request, guide=guide, stop_ids=frozenset()) for request in requests])
            seconds[name].append((time.process_time() - started) / sum(len(s.tokens) for own in drawn for s in own))
    for name, own in seconds.items():
        ratio = np.median(own) / np.median(seconds["plain"])
        print(f"{name:8} {1000 * np.median(own):.2f} ms a token  {ratio:.2f} x plain")


if __name__ == "__main__":
    main()
