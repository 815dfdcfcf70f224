"""Time the sampler in a small KV cache, with responses that end at set lengths.

    python benchmarks/batching.py

`varied` has lengths from a tenth of --longest up to it, evenly in the logarithm, and `equal` has all at that length.
Each is sampled with a limit of --longest, and with one five times as large.
"""

import argparse
import time

import numpy as np

from stridewise.core.samples import Request
from stridewise.engine.actors import sampler_for
from stridewise.engine.model.model import load_model
from stridewise.engine.model.source import ModelSource
from stridewise.engine.settings import ModelSettings
from stridewise.tasks.synthetic.arithmetic import problems

GROUP = 4


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cache-gb", type=float, default=0.07)
    parser.add_argument("--responses", type=int, default=48)
    parser.add_argument("--longest", type=int, default=160)
    parser.add_argument("--cases", nargs="+", choices=["varied", "equal"], default=["varied", "equal"])
    parser.add_argument("--factors", nargs="+", type=int, default=[1, 5])
    options = parser.parse_args()
    settings = ModelSettings(model=options.model)
    source = ModelSource(settings)
    sampler = sampler_for(load_model(source, settings), options.cache_gb)
    prompts = [source.tokenizer.render(p.messages) for p in problems(held_out=False)[: options.responses // GROUP]]
    varied = np.random.default_rng(0).permutation(np.geomspace(0.1, 1, options.responses)) * options.longest
    lengths = {"varied": varied.round(), "equal": np.full(options.responses, options.longest)}
    sampler.sample([Request(prompts[0], GROUP, 4, 1.0, 0)])
    for case in options.cases:
        for limit in (factor * options.longest for factor in options.factors):
            requests = [
                Request(prompts[n // GROUP], 1, limit, 1.0, n, until=lambda tokens, end=end: len(tokens) == end)
                for n, end in enumerate(lengths[case])
            ]
            began, used = time.perf_counter(), time.process_time()
            tokens = sum(len(sample.tokens) for [sample] in sampler.sample(requests))
            seconds, cpu = time.perf_counter() - began, time.process_time() - used
            print(f"{case:7} limit {limit:5}: {tokens} tokens in {seconds:.1f} s ({cpu:.1f} s of CPU)", flush=True)


if __name__ == "__main__":
    main()
