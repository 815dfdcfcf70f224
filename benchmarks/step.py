"""One training step of Stridewise beside TRL's, each in a process of its own, one after the other.

The workload: SmolLM2-135M-Instruct, 4 prompts of about 56 tokens, 8 rollouts each, at most 96 new tokens. The reward
is a hash of the response, so that every group has an advantage; Stridewise is also told to skip nothing. Both keep
float32 weights and compute in bfloat16 where the machine has it. The first step of each is a warm-up. Memory is the
GPU's, if there is one.

    python benchmarks/step.py                              Stridewise and TRL
    python benchmarks/step.py --trl-micro-batch 4 8 16     several settings of TRL; the fastest is the baseline
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

PROMPTS, GROUP, TEMPERATURE, LR = 4, 8, 0.8, 1e-6


def coin(completions, **_):
    return [float(zlib.crc32(str(completion).encode()) % 2) for completion in completions]


def questions(count):
    from stridewise.tasks.arithmetic import problems

    return [problem.question for problem in problems(held_out=False)[:count]]


def ours(options, folder):
    import stridewise

    data = folder / "data.jsonl"
    data.write_text("".join(json.dumps({"question": q}) + "\n" for q in questions(PROMPTS * (options.steps + 1))))
    run = stridewise.train(
        model=options.model,
        data=data,
        out=folder / "run",
        method="stride-ngram",
        reward=f"{__file__}:coin",
        steps=options.steps + 1,
        prompts=PROMPTS,
        group_size=GROUP,
        max_new_tokens=options.tokens,
        temperature=TEMPERATURE,
        lr=LR,
        keep_uniform=True,
    )
    steps = [json.loads(line) for line in (run.folder / "metrics.jsonl").read_text().splitlines()][1:]
    assert all(step["sampled_tokens"] == step["trained_tokens"] for step in steps)
    parts = {name: sum(s[name] for s in steps) / len(steps) for name in steps[0] if name.startswith("seconds_")}
    note = ", ".join(f"{name.removeprefix('seconds_')} {seconds:.3f} s" for name, seconds in parts.items())
    note += f", logprob_gap {max(step['logprob_gap'] for step in steps):.4f}"
    return sum(s["trained_tokens"] for s in steps), sum(s["seconds"] for s in steps), note


def theirs(options, folder):
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    tokens, ends = [], []

    def reward(completions, completion_ids, **_):
        tokens.append(sum(map(len, completion_ids)))
        return coin(completions)

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.perf_counter())

    micro_batch, cuda = options.trl_micro_batch[0], torch.cuda.is_available()
    config = GRPOConfig(
        output_dir=str(folder),
        use_cpu=not cuda,
        bf16=cuda or bool(torch.cpu.get_capabilities().get("avx512_bf16")),
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=PROMPTS * GROUP // micro_batch,
        num_generations=GROUP,
        max_completion_length=options.tokens,
        temperature=TEMPERATURE,
        learning_rate=LR,
        max_steps=options.steps + 1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = [{"prompt": [{"role": "user", "content": q}]} for q in questions(PROMPTS * (options.steps + 1))]
    GRPOTrainer(options.model, reward, config, Dataset.from_list(rows), callbacks=[Clock()]).train()
    return sum(tokens[1:]), ends[-1] - ends[0], ""


def measure(options, side, *arguments):
    shared = ["--model", options.model, "--steps", str(options.steps), "--tokens", str(options.tokens)]
    done = subprocess.run(
        [sys.executable, __file__, "--side", side, *shared, *arguments], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    tokens, seconds, note, memory = json.loads(done.stdout.splitlines()[-1])
    print(
        f"{' '.join([side, *arguments]):26} {tokens / options.steps:6.0f} tokens a step"
        f"  {seconds / options.steps:5.1f} s  {tokens / seconds:6.1f} tokens/s  {memory:4.2f} GiB at most  {note}",
        flush=True,
    )
    return tokens / seconds, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=2, help="timed steps")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--trl-micro-batch", type=int, nargs="+", default=[8])
    parser.add_argument("--side", choices=["stridewise", "trl"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        with tempfile.TemporaryDirectory() as folder:
            result = (ours if options.side == "stridewise" else theirs)(options, Path(folder))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
        import torch

        print(json.dumps([*result, torch.cuda.max_memory_allocated() / 2**30 if torch.cuda.is_available() else peak]))
        return
    speed, memory = measure(options, "stridewise")
    best = max(measure(options, "trl", "--trl-micro-batch", str(size)) for size in options.trl_micro_batch)
    print(f"Stridewise has {speed / best[0]:.2f} times TRL's speed, in {memory / best[1]:.2f} times its memory.")


if __name__ == "__main__":
    main()
