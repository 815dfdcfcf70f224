"""One training step of Stridewise beside TRL's, each in a process of its own, one after the other.

The workload: SmolLM2-135M-Instruct, 4 prompts of about 56 tokens, 8 rollouts each, at most 96 new tokens. The reward
is a hash of the response, so that every group has an advantage; Stridewise is also told to skip nothing. Both keep
float32 weights and compute in bfloat16 where the machine has it. The first step of each is a warm-up. Memory is the
GPU's, if there is one. TRL samples with transformers, not with vLLM.

The share of the matrix rate counts only the products with weights that no trainer can avoid: each prompt once, each
response token once in sampling, and both forward and backward in the update.

    python benchmarks/step.py                              Stridewise and TRL
    python benchmarks/step.py --trl-micro-batch 4 8 16     several settings of TRL; the fastest is the baseline
    python benchmarks/step.py --trl-micro-batch            Stridewise alone
    python benchmarks/step.py --tokens 768 --temperature 3 so hot that few responses end before the limit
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

LR = 1e-6
DUMMY_BATCH = "Read it with care first. "  # six tokens


def coin(completions, **_):
    return [float(zlib.crc32(str(completion).encode()) % 2) for completion in completions]


def questions(options):
    from stridewise.tasks.synthetic.arithmetic import problems

    filler = DUMMY_BATCH * (max(options.prompt_tokens - 56, 0) // 6)
    return [f"{p.question} {filler}".strip() for p in problems(held_out=False)[: options.prompts * (options.steps + 1)]]


def has_bfloat16():
    import torch

    return torch.cuda.is_available() or bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def peak_memory():
    import torch

    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def matrix_rate():
    """The best of several large products, in FLOP/s."""
    import torch

    device, size = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 2048)
    matrix = torch.randn(size, size, device=device, dtype=torch.bfloat16 if has_bfloat16() else torch.float32)
    seconds = []
    for _ in range(10):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def arithmetic(options, tokens):
    """FLOPs of the timed steps. A weight costs 2 in each forward pass and 4 backward, or 2 there if it is frozen."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model))
    body = sum(layer.weight.numel() for layer in model.base_model.modules() if isinstance(layer, torch.nn.Linear))
    chats = [[{"role": "user", "content": question}] for question in questions(options)]
    prompts = AutoTokenizer.from_pretrained(options.model).apply_chat_template(chats, add_generation_prompt=True)
    in_prompts = sum(map(len, prompts["input_ids"])) * options.steps / (options.steps + 1)
    return (6 if options.lora else 8) * (body * (in_prompts + tokens) + model.lm_head.weight.numel() * tokens)


def ours(options, folder):
    import stridewise

    data = folder / "data.jsonl"
    data.write_text("".join(json.dumps({"question": question}) + "\n" for question in questions(options)))
    run = stridewise.train(
        model=options.model,
        data=data,
        out=folder / "run",
        method="stride-ngram",
        reward=f"{__file__}:coin",
        steps=options.steps + 1,
        prompts=options.prompts,
        group_size=options.group_size,
        max_new_tokens=options.tokens,
        temperature=options.temperature,
        lr=LR,
        lora=options.lora,
        keep_uniform=True,
        settings={"micro_batch_tokens": options.micro_batch_tokens} if options.micro_batch_tokens else {},
    )
    steps = [json.loads(line) for line in (run.folder / "metrics.jsonl").read_text().splitlines()][1:]
    assert all(step["sampled_tokens"] == step["trained_tokens"] for step in steps)
    tokens, seconds, memory = sum(s["trained_tokens"] for s in steps), sum(s["seconds"] for s in steps), peak_memory()
    parts = {name: sum(s[name] for s in steps) / len(steps) for name in steps[0] if name.startswith("seconds_")}
    note = ", ".join(f"{name.removeprefix('seconds_')} {seconds:.3f} s" for name, seconds in parts.items())
    note += f", logprob_gap {max(step['logprob_gap'] for step in steps):.4f}"
    rate = matrix_rate()
    note += f", {arithmetic(options, tokens) / seconds / rate:.1%} of the matrix rate of {rate / 1e9:,.0f} GFLOP/s"
    return tokens, seconds, memory, note


def theirs(options, folder):
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    tokens, ends = [], []

    def reward(completions, completion_ids, **_):
        tokens.append(sum(map(len, completion_ids)))
        return coin(completions)

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.perf_counter())

    micro_batch = options.trl_micro_batch[0]
    config = GRPOConfig(
        output_dir=str(folder),
        use_cpu=not torch.cuda.is_available(),
        bf16=has_bfloat16(),
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=options.prompts * options.group_size // micro_batch,
        num_generations=options.group_size,
        max_completion_length=options.tokens,
        temperature=options.temperature,
        learning_rate=LR,
        max_steps=options.steps + 1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = Dataset.from_list([{"prompt": [{"role": "user", "content": question}]} for question in questions(options)])
    lora = LoraConfig(r=options.lora, target_modules="all-linear", task_type="CAUSAL_LM") if options.lora else None
    GRPOTrainer(options.model, reward, config, data, callbacks=[Clock()], peft_config=lora).train()
    return sum(tokens[1:]), ends[-1] - ends[0], peak_memory(), ""


def measure(options, side, *arguments):
    command = [sys.executable, __file__, *sys.argv[1:], "--side", side, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    tokens, seconds, memory, note = json.loads(done.stdout.splitlines()[-1])
    print(
        f"{' '.join([side, *arguments]):26} {tokens / options.steps:6.0f} tokens a step"
        f"  {seconds / options.steps:5.2f} s  {tokens / seconds:6.1f} tokens/s  {memory:4.2f} GiB at most  {note}",
        flush=True,
    )
    return tokens / seconds, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=2, help="timed steps")
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--prompt-tokens", type=int, default=56, help="prompts are filled up to about so many")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--temperature", type=float, default=0.8)
    parser.add_argument("--lora", type=int, default=0)
    parser.add_argument("--micro-batch-tokens", type=int, help="ours; less of it saves memory")
    parser.add_argument("--trl-micro-batch", type=int, nargs="*", default=[4, 8])
    parser.add_argument("--side", choices=["stridewise", "trl"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps((ours if options.side == "stridewise" else theirs)(options, Path(folder))))
        return
    speed, memory = measure(options, "stridewise")
    if options.trl_micro_batch:
        best = max(measure(options, "trl", "--trl-micro-batch", str(size)) for size in options.trl_micro_batch)
        print(f"Stridewise has {speed / best[0]:.2f} times TRL's speed, in {memory / best[1]:.2f} times its memory.")


if __name__ == "__main__":
    main()
