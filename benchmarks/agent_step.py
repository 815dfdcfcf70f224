"""A step through an agent's loop, beside the same step with the built-in tool.

    python recipes/calculator/prepare.py runs/calculator
    python benchmarks/agent_step.py runs/calculator

Short runs of each kind take turns, and the first step of each is a warm-up. The CPU time is the whole process's, so
it includes the agent's own client. `bare` is the agent with plain HTTP requests in place of the `openai` library.
"""

import argparse
import http.client
import json
import runpy
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from urllib.parse import urlsplit

import stridewise
from stridewise.utils import console

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "agent.py"))


def bare_agent(row, endpoint):
    url = urlsplit(endpoint.base_url)
    messages = [{"role": "user", "content": row["question"]}]
    while True:
        connection = http.client.HTTPConnection(url.netloc)
        body = json.dumps({"messages": messages, "tools": EXAMPLE["TOOLS"]}).encode()
        connection.request(
            "POST", f"{url.path}/chat/completions", body, {"Authorization": f"Bearer {endpoint.api_key}"}
        )
        reply = json.load(connection.getresponse())["choices"][0]["message"]
        if "tool_calls" not in reply:
            return reply["content"]
        messages.append(reply)
        for call in reply["tool_calls"]:
            result = EXAMPLE["calculator"](call["function"]["arguments"])
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})


KINDS = {"tool": {"tools": "calculator"}, "agent": {"agent": EXAMPLE["agent"]}, "bare": {"agent": bare_agent}}


def timed_steps(folder, steps, **options):
    """Return the wall time, the CPU time and the number of calls of each step after the first."""
    marks = []

    def mark(metrics):
        marks.append((time.perf_counter(), time.process_time(), metrics.get("agent/calls", 0)))

    with tempfile.TemporaryDirectory() as out, console.silent():
        data = folder / "train.jsonl"
        stridewise.train(data=data, out=out, steps=steps + 1, lr=3e-4, max_new_tokens=40, on_step=mark, **options)
    return [(after[0] - before[0], after[1] - before[1], after[2]) for before, after in pairwise(marks)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="what recipes/calculator/prepare.py has written")
    parser.add_argument("--model", help="another model than the folder's")
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    shared = {"model": options.model or options.folder / "warm" / "model", "prompts": options.prompts}

    steps = {kind: [] for kind in KINDS}
    for seed in range(options.rounds):
        for kind, task in KINDS.items():
            steps[kind] += timed_steps(options.folder, options.steps, seed=seed, **shared, **task)

    means = {kind: [statistics.fmean(column) for column in zip(*rows, strict=True)] for kind, rows in steps.items()}
    tool_wall, tool_cpu, _ = means["tool"]
    for kind, (wall, cpu, calls) in means.items():
        line = f"{kind:5}  {wall:.3f} s ({wall / tool_wall:.2f} x tool)  CPU {cpu:.3f} s ({cpu / tool_cpu:.2f} x tool)"
        if calls:
            line += f"  {1000 * (cpu - tool_cpu) / (calls * options.prompts * 8):.1f} ms more for each call"
        print(line)


if __name__ == "__main__":
    main()
