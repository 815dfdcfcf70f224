"""A step of each method beside a step of grpo.

The workload is that of step.py, with the real grader and every group trained. Each step starts from the same weights
and seed. What a run pays only once is not timed: the HMM's fit, and the start of the grader's workers. The methods
take turns, and each one's fastest round counts, so that none pays for a cold start or a busy moment of the machine.
The CPU time is this process's, without the grader's workers. It suits a loaded machine, with OMP_NUM_THREADS=1.

    python benchmarks/methods.py
    python benchmarks/methods.py --only shape ctrl-r --data gsm8k/train.jsonl --tokens 256 --prompts 2
    python benchmarks/methods.py --only shape --model qwen2.5-2m --tokens 2000 --full-length --prompts 2

--model may name a random model of shapes.py. That is the worst case for shape's probes: the cue takes a token for each
byte, and forced answers differ from their first token on and run to their limit.
"""

import argparse
import tempfile
import time
from dataclasses import replace

from shapes import SHAPES, save_random_model

from stridewise.config.configs import TrainConfig
from stridewise.config.resolve import resolve
from stridewise.engine.cpu.memory import keeping_freed_memory
from stridewise.engine.model.source import ModelSource
from stridewise.jobs.reinforcement import build_trainer, library_for, method_inputs
from stridewise.tasks.data.problems import load_problems
from stridewise.tasks.envs.question import QuestionEnv
from stridewise.tasks.graders.manager import Completion, RewardManager

METHODS = (
    "grpo",
    "dapo",
    "het",
    "stride-ngram",
    "shape",
    "mrt",
    "ctrl-r",
    "ctrl-r-learned",
    "tango",
    "stride-feedback",
)
ARMS = {name: {"method": name} for name in METHODS} | {
    "ctrl-r": {"method": "ctrl-r", "ctrl_r.fit_tokens": 2000},
    "shape-likelihood": {"method": "shape", "shape.potential": "likelihood"},
    "verifier": {"method": "stride-feedback", "feedback.warmup": 1},
}


class Unstopped:
    """Rollouts go on to the limit; probes end as usual."""

    def __init__(self, sampler):
        self._sampler = sampler

    def sample(self, requests):
        return self._sampler.sample([r if r.until else replace(r, stop_ids=frozenset()) for r in requests])


def step(options, settings):
    common = {"model": options.model, "data": options.data, "prompts": options.prompts, "temperature": 0.8}
    common |= {"max_new_tokens": options.tokens, "keep_uniform": True, "dtype": options.dtype}
    recipe = resolve(TrainConfig, common, settings)
    source = ModelSource(recipe.model)
    with RewardManager(recipe.task.grading) as reward_manager:
        env, data = (
            QuestionEnv(source.tokenizer, reward_manager),
            load_problems(options.data, recipe.task.reading, held_out=False).problems,
        )
        trainer = build_trainer(recipe, method_inputs(recipe, source, env, library_for(recipe, data), data))
        reward_manager.grade([Completion(data[0], f"\\boxed{{x + {n}}}") for n in range(64)])
        if options.full_length:
            actor = trainer.actors["policy"]
            trainer = replace(
                trainer, actors={**trainer.actors, "policy": replace(actor, sampler=Unstopped(actor.sampler))}
            )
        cpu_before = time.process_time()
        metrics = trainer.step(1).metrics
        return metrics | {"cpu": time.process_time() - cpu_before}


def report(name, steps, grpo_steps):
    """Print a method's fastest step, and its costs over those of grpo's fastest."""

    def ratio(cost):
        return min(metrics[cost] for metrics in steps) / min(metrics[cost] for metrics in grpo_steps)

    fastest = min(steps, key=lambda metrics: metrics["seconds"])
    slowest_seconds = max(metrics["seconds"] for metrics in steps)
    parts = "  ".join(f"{key[8:]} {value:.2f}" for key, value in fastest.items() if key.startswith("seconds_"))
    print(
        f"{name:18} {fastest['sampled_tokens']:6,} tokens  {fastest['seconds']:6.1f} to {slowest_seconds:.1f} s"
        f"  {ratio('seconds'):.2f} x grpo, in CPU time {ratio('cpu'):.2f}, in flops {ratio('flops'):.2f}"
        f"  {fastest['trained_tokens']:6,} trained  ({parts})",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=ARMS, default=ARMS)
    parser.add_argument("--data", default="arithmetic")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--full-length", action="store_true", help="ignore stop tokens")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    names = dict.fromkeys(["grpo", *options.only])
    with tempfile.TemporaryDirectory() as folder:
        if options.model in SHAPES:
            options.model = save_random_model(folder, options.model)
        rounds = [{name: step(options, ARMS[name]) for name in names} for _ in range(options.rounds)]
    for name in names:
        report(name, [steps[name] for steps in rounds], [steps["grpo"] for steps in rounds])


if __name__ == "__main__":
    with keeping_freed_memory():  # as a run does
        main()
