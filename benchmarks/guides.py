"""The HMM guide on a real model: where its phrase comes, how the text reads, and what a token costs.

    python benchmarks/guides.py --data gsm8k/train.jsonl --out runs/hmm
    python benchmarks/guides.py --data gsm8k/train.jsonl --hmm runs/hmm --set ctrl_r.exponent=1

A guided response fails if it lacks its phrase, or ends within ten tokens of it. That is known soon after the deadline,
so sampling stops there. Times are of the processor, per sampled token, with no stop token, so that all arms have the
same batch throughout.
"""

import argparse
import math
import re
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from stridewise.config.configs import TrainConfig
from stridewise.config.resolve import read_assignment, resolve
from stridewise.core.rollouts import Rollout
from stridewise.core.samples import Request
from stridewise.engine.model.source import ModelSource
from stridewise.jobs.reinforcement import build_trainer, library_for, method_inputs
from stridewise.methods.spec import Resources
from stridewise.tasks.data.problems import load_problems
from stridewise.tasks.envs.question import QuestionEnv
from stridewise.tasks.graders.manager import RewardManager
from stridewise.trainer.context import StepContext

TAIL = 10
OPENS_A_SENTENCE = re.compile(r"(^|\n|[.!?]\W*\s)\W*$")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", default="arithmetic")
    parser.add_argument("--hmm", help="a ctrl-r run, whose HMM to use in place of fitting one")
    parser.add_argument("--out", help="a folder in which to keep the HMM, for --hmm")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="any setting of train")
    parser.add_argument("--problems", type=int, default=12)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3, help="of timing; 0 leaves it out")
    options = parser.parse_args()
    settings = {"model": options.model, "data": options.data, "method": "ctrl-r", "ctrl_r.hmm": options.hmm}
    recipe = resolve(
        TrainConfig,
        settings,
        {"max_new_tokens": options.tokens, "temperature": 0.8},
        dict(map(read_assignment, options.set)),
    )
    source, problems = (
        ModelSource(recipe.model),
        load_problems(options.data, recipe.task.reading, held_out=False).problems,
    )
    with RewardManager(recipe.task.grading) as reward_manager, TemporaryDirectory() as folder:
        env = QuestionEnv(source.tokenizer, reward_manager)
        kept = Path(options.out or folder)
        kept.mkdir(parents=True, exist_ok=True)
        inputs = method_inputs(recipe, source, env, library_for(recipe, problems), problems)
        trainer = build_trainer(recipe, inputs, folder=kept)
    sampler, tokenizer, hmm = trainer.actors["policy"].sampler, source.tokenizer, trainer.plan.phase(1).guide
    requests = [
        Request(env.prompt(problem), 8, options.tokens, recipe.sampling.temperature, seed, tokenizer.stop_ids)
        for seed, problem in enumerate(problems[-options.problems :])
    ]
    reading(sampler, requests, hmm, trainer.rollouts.finder, tokenizer)
    if not options.rounds:
        return
    learned = resolve(TrainConfig, settings, {"method": "ctrl-r-learned"})
    resources = Resources(StepContext(trainer.rollouts, {}, 0), inputs.library, source.config.hidden_size)
    learned = learned.method.plan(resources).phase(1).guide
    timing(sampler, requests[:4], {"plain": None, "hmm": hmm, "learned": learned}, options.rounds)


def reading(sampler, requests, guide, finder, tokenizer):
    deadline = math.ceil(guide.settings.deadline * requests[0].max_new_tokens)
    requests = [replace(r, guide=guide, until=lambda tokens: len(tokens) > deadline + TAIL + 1) for r in requests]
    samples = [sample for own in sampler.sample(requests) for sample in own]

    def phrase_of(sample):
        """Find the first phrase of the response's own pattern that the guide should accept."""
        for phrase in finder.find(Rollout(sample.tokens, np.ones(len(sample.tokens), bool), None, None)):
            before = b"".join(tokenizer.token_bytes[token] for token in sample.tokens[: phrase.start + 1])
            opens = OPENS_A_SENTENCE.search(re.sub(r"[\w'-]*$", "", before.decode(errors="replace").rstrip(" ")))
            if phrase.pattern in sample.guidance.patterns and (opens or not guide.settings.sentence_start):
                return phrase
        return None

    held = [(sample, phrase) for sample in samples if (phrase := phrase_of(sample))]
    tails = np.array(
        [sum(t not in tokenizer.stop_ids for t in sample.tokens[phrase.stop :]) for sample, phrase in held]
    )
    lacking, last, ends = len(samples) - len(held), (tails <= TAIL).sum(), np.array([p.stop for _, p in held])
    log_weights = [sample.guidance.logratios.sum() for sample in samples]
    print(
        f"Of {len(samples)} guided responses, {lacking} lack their phrase and {last} end within {TAIL} tokens of it: "
        f"{(lacking + last) / len(samples):.1%}.\n"
        f"The phrase ends at a median of token {np.median(ends):.0f}. In {(ends > deadline - 4).sum()} responses it is "
        f"within three tokens of the deadline, {deadline}, and in {sum(not p.start for _, p in held)} it comes first.\n"
        f"The policy's mean log-prob is {np.mean([s.logprobs[p.start : p.stop].sum() for s, p in held]):.1f} for the "
        f"phrase, and {np.concatenate([s.logprobs[: p.start] for s, p in held]).mean():.2f} for a token before it.\n"
        f"The quartiles of log w are {np.percentile(log_weights, [25, 50, 75]).round(1)}."
    )
    for sample, phrase in held[::8]:
        around = tokenizer.decode(sample.tokens[max(phrase.start - 20, 0) : phrase.stop + 20])
        print(f"{phrase.pattern}, at token {phrase.start}: {around!r}")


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
