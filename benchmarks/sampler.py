"""The sampler alone on step.py's workload, beside a vLLM server that is idle on the same cores while ours is timed.

    python benchmarks/sampler.py
    python benchmarks/sampler.py --server http://127.0.0.1:8000

Each round has new prompts, and the first is a warm-up. Ours computes entropies too, which a server does not.
"""

import argparse
import json
import time
from urllib.request import Request as Post
from urllib.request import urlopen

from stridewise.core.samples import Request
from stridewise.engine.actors import sampler_for
from stridewise.engine.model.model import load_model
from stridewise.engine.model.source import ModelSource
from stridewise.engine.settings import ModelSettings
from stridewise.tasks.synthetic.arithmetic import problems

PROMPTS, GROUP, TOKENS, TEMPERATURE = 4, 8, 96, 0.8


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--server")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    settings = ModelSettings(model=options.model)
    source = ModelSource(settings)
    sampler, stops = sampler_for(load_model(source, settings)), source.tokenizer.stop_ids

    def ours(prompts):
        requests = [Request(prompt, GROUP, TOKENS, TEMPERATURE, seed, stops) for seed, prompt in enumerate(prompts)]
        return sum(len(sample.tokens) for samples in sampler.sample(requests) for sample in samples)

    def theirs(prompts):
        body = {"prompt": [prompt.tolist() for prompt in prompts], "n": GROUP, "max_tokens": TOKENS}
        body |= {"temperature": TEMPERATURE, "logprobs": 0}
        post = Post(f"{options.server}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"})
        with urlopen(post) as answer:
            return json.load(answer)["usage"]["completion_tokens"]

    sides = {"stridewise": ours} | ({"vllm": theirs} if options.server else {})
    rates = {name: [] for name in sides}
    for start in range(0, PROMPTS * (options.rounds + 1), PROMPTS):
        prompts = [source.tokenizer.render(p.messages) for p in problems(held_out=False)[start : start + PROMPTS]]
        for name, sample in sides.items():
            began = time.perf_counter()
            rates[name].append(sample(prompts) / (time.perf_counter() - began))
    for name, (_, *timed) in rates.items():
        print(f"{name:12} {sum(timed) / len(timed):6.0f} tokens/s  ({', '.join(f'{rate:.0f}' for rate in timed)})")


if __name__ == "__main__":
    main()
