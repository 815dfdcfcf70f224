"""A step of shape beside a step of grpo, on the same rollouts, as responses grow.

The workload is that of step.py, with every group trained. Stop tokens are ignored, so that every response has the full
length and the length alone varies. Both methods start each step from the same weights and seed.

    python benchmarks/methods.py --tokens 96 768
"""

import argparse
from dataclasses import replace

from stridewise.engine.source import ModelSource
from stridewise.jobs.assembly import build_setup
from stridewise.loop import run_step
from stridewise.recipe import TrainRecipe
from stridewise.resolving import resolve
from stridewise.tasks.arithmetic import problems
from stridewise.tasks.graders.judge import Judge
from stridewise.tasks.question import QuestionEnv


class Unstopped:
    """Rollouts go on to the limit; probes end as usual."""

    def __init__(self, sampler):
        self._sampler = sampler

    def sample(self, requests):
        return self._sampler.sample([r if r.until else replace(r, stop_ids=frozenset()) for r in requests])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, nargs="+", default=[96, 768])
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--likelihood", action="store_true", help="time that potential too")
    options = parser.parse_args()
    common = {
        "model": options.model,
        "data": "arithmetic",
        "prompts": options.prompts,
        "temperature": 0.8,
        "keep_uniform": True,
    }
    arms = {
        "grpo": {},
        "shape": {"method": "shape"},
        "shape, likelihood": {"method": "shape", "shape.potential": "likelihood"},
    }

    if not options.likelihood:
        del arms["shape, likelihood"]

    def step(tokens, settings):
        recipe = resolve(TrainRecipe, common, settings, {"max_new_tokens": tokens})
        source = ModelSource(recipe)
        with Judge(recipe) as judge:
            setup = build_setup(recipe, source, QuestionEnv(source.codec, judge), problems(held_out=False))
            actor = setup.actors["policy"]
            setup = replace(setup, actors={"policy": replace(actor, sampler=Unstopped(actor.sampler))})
            return run_step(setup, 1, lambda: None)[1]

    step(32, arms["shape"])  # a warm-up
    for tokens in options.tokens:
        plain = None
        for name, settings in arms.items():
            metrics = step(tokens, settings)
            plain = plain or metrics["seconds"]
            parts = "  ".join(
                f"{key.removeprefix('seconds_')} {value:.1f}" for key, value in metrics.items() if "seconds_" in key
            )
            print(
                f"{tokens:5} tokens  {name:18} {metrics['seconds']:6.1f} s"
                f"  {metrics['seconds'] / plain:.2f} x grpo  ({parts})",
                flush=True,
            )


if __name__ == "__main__":
    main()
