"""One training step of Stridewise beside TRL's, each in a process of its own, one after the other.

The workload: SmolLM2-135M-Instruct, 4 prompts of about 56 tokens, 8 rollouts each, at most 96 new tokens. The reward
is a hash of the response, so that every group has an advantage; Stridewise is also told to skip nothing. Both keep
float32 weights and compute in bfloat16 where the machine has it, and on a CPU TRL also tries float32. The first step of
each is a warm-up. Memory is the most that torch allocated on the GPU, if there is one. TRL runs if it is installed. If
vLLM is, both trainers also run with it on the same device, asleep during the update.

The share of the matrix rate counts only the products with weights that no trainer can avoid: each prompt once, each
response token once in sampling, and both forward and backward in the update.

    python benchmarks/step.py                              Stridewise and TRL
    python benchmarks/step.py --trl-micro-batch 4 8 16     several settings of TRL; the fastest is the baseline
    python benchmarks/step.py --trl-micro-batch            Stridewise alone
    python benchmarks/step.py --shape qwen2.5-1.5b         random weights, so that nearly all responses reach the limit
    python benchmarks/step.py --tokens 768 --temperature 3 so hot that few responses end before the limit
"""

import argparse
import json
import platform
import re
import resource
import subprocess
import sys
import tempfile
import time
import zlib
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from itertools import filterfalse, product
from pathlib import Path

from shapes import SHAPES, save_random_model
from trl_precision import PRECISIONS, config_for, has_bfloat16, precisions_to_try

LR = 1e-6
FALLBACK = re.compile("falls? back|slower|faster after|out of memory", re.IGNORECASE)
"""What marks a line in which a run says that it has left its fastest path."""
DUMMY_BATCH = "Read it with care first. "  # six tokens


def coin(completions, **_):
    return [float(zlib.crc32(str(completion).encode()) % 2) for completion in completions]


def questions(options):
    from stridewise.tasks.synthetic.arithmetic import problems

    filler = DUMMY_BATCH * (max(options.prompt_tokens - 56, 0) // 6)
    return [f"{p.question} {filler}".strip() for p in problems(held_out=False)[: options.prompts * (options.steps + 1)]]


def peak_memory():
    import torch

    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def matrix_rate():
    """The best of several large products, in FLOP/s."""
    import torch

    device, size = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 2048)
    dtype = torch.bfloat16 if has_bfloat16() else torch.float16 if device == "cuda" else torch.float32
    matrix = torch.randn(size, size, device=device, dtype=dtype)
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
    settings = {"quantize": "nf4", "optimizer": "adamw-8bit"} if options.nf4 else {}
    if options.micro_batch_tokens:
        settings["micro_batch_tokens"] = options.micro_batch_tokens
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
        sampler="vllm" if options.vllm else "builtin",
        settings=settings,
    )
    steps = [json.loads(line) for line in (run.folder / "metrics.jsonl").read_text().splitlines()][1:]
    assert all(step["sampled_tokens"] == step["trained_tokens"] for step in steps)
    tokens, seconds, memory = sum(s["trained_tokens"] for s in steps), sum(s["seconds"] for s in steps), peak_memory()
    parts = {name: sum(s[name] for s in steps) / len(steps) for name in steps[0] if name.startswith("seconds_")}
    note = ", ".join(f"{name.removeprefix('seconds_')} {seconds:.3f} s" for name, seconds in parts.items())
    note += f", logprob_gap {max(step['logprob_gap'] for step in steps):.4f}"
    rate = matrix_rate()
    note += f", {arithmetic(options, tokens) / seconds / rate:.1%} of the matrix rate of {rate / 1e9:,.0f} GFLOP/s"
    return tokens, seconds, memory, note, parts["seconds_rollout"]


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
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    micro_batch = options.trl_micro_batch[0]
    config = GRPOConfig(
        output_dir=str(folder),
        **config_for(options.trl_precision[0]),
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
        use_vllm=options.vllm,
        vllm_mode="colocate",
        vllm_enable_sleep_mode=torch.cuda.is_available(),
        vllm_max_model_length=options.tokens + 8 * options.prompt_tokens,  # A made-up tokenizer has a token a byte.
    )
    data = Dataset.from_list([{"prompt": [{"role": "user", "content": question}]} for question in questions(options)])
    lora = LoraConfig(r=options.lora, target_modules="all-linear", task_type="CAUSAL_LM") if options.lora else None
    GRPOTrainer(options.model, reward, config, data, callbacks=[Clock()], peft_config=lora).train()
    return sum(tokens[1:]), ends[-1] - ends[0], peak_memory(), "", None


def measure(options, side, *arguments):
    """Return a run's figures, or its error, so that one failure does not cost the other runs."""
    name = " ".join([side, *arguments])
    command = [sys.executable, __file__, *sys.argv[1:], "--model", options.model, "--side", side, *arguments]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run([*command, "--folder", folder], capture_output=True, text=True)
        if done.returncode:
            print(f"{name} failed:\n{done.stderr[-3000:]}", flush=True)
            return {"run": name, "error": done.stderr[-3000:]}
        tokens, seconds, memory, note, sampling_seconds = json.loads(Path(folder, "figures.json").read_text())
    print(
        f"{name:48} {tokens / options.steps:6.0f} tokens a step"
        f"  {seconds / options.steps:5.2f} s  {tokens / seconds:6.1f} tokens/s  {memory:4.2f} GiB at most  {note}",
        flush=True,
    )
    return {
        "run": name,
        "tokens_a_step": tokens / options.steps,
        "seconds_a_step": seconds / options.steps,
        "tokens_a_second": tokens / seconds,
        "peak_gib": memory,
        "sampling_seconds": sampling_seconds,
        "fallbacks": [line for line in done.stderr.splitlines() if side == "stridewise" and FALLBACK.search(line)],
        "note": note,
    }


def machine():
    import torch

    found = {"device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"}
    found["python"] = platform.python_version()
    for library in ("torch", "transformers", "peft", "bitsandbytes", "trl", "vllm"):
        with suppress(PackageNotFoundError):
            found[library] = version(library)
    return found


def compare(options):
    """Time each trainer with each sampler. The file is written after every run. Return whether all of them worked."""
    report = {"arguments": sys.argv[1:], "machine": machine(), "runs": [], "speed_over_trl": {}}
    for absent in filterfalse(find_spec, ("trl", "vllm")):
        print(f"{absent} is not installed, so its runs are left out.", flush=True)

    def timed(*arguments):
        report["runs"].append(measure(options, *arguments))
        write()
        return report["runs"][-1]

    def write():
        if options.json:
            options.json.write_text(json.dumps(report, indent=2) + "\n")

    sizes = options.trl_micro_batch if find_spec("trl") else []
    trl_settings = [
        ("--trl-precision", precision, "--trl-micro-batch", str(size))
        for precision, size in product(options.trl_precision or precisions_to_try(), sizes)
    ]
    for sampler in ([], ["--vllm"]) if find_spec("vllm") else ([],):
        own = timed("stridewise", *sampler)
        others = [timed("trl", *sampler, *setting) for setting in trl_settings]
        best = max(others, key=lambda run: run.get("tokens_a_second", 0), default=None)
        if best and "error" not in own | best:
            speed, memory = (own[figure] / best[figure] for figure in ("tokens_a_second", "peak_gib"))
            report["speed_over_trl"]["with vLLM" if sampler else "without vLLM"] = speed
            print(f"Stridewise has {speed:.2f} times TRL's speed, in {memory:.2f} times its memory.", flush=True)
    if options.small_cards and not options.lora:
        timed("stridewise", "--lora", "16")
    if options.small_cards and find_spec("bitsandbytes"):
        timed("stridewise", "--lora", str(options.lora or 16), "--nf4")
    write()
    return not any("error" in run for run in report["runs"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--shape", choices=SHAPES, help="a model of this shape with random weights, in place of --model"
    )
    parser.add_argument("--steps", type=int, default=2, help="timed steps")
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--prompt-tokens", type=int, default=56, help="prompts are filled up to about so many")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--temperature", type=float, default=0.8)
    parser.add_argument("--lora", type=int, default=0)
    parser.add_argument("--micro-batch-tokens", type=int, help="ours; less of it saves memory")
    parser.add_argument("--trl-micro-batch", type=int, nargs="*", default=[4, 8])
    parser.add_argument("--trl-precision", nargs="+", choices=PRECISIONS, help="by default, those with float32 weights")
    parser.add_argument("--small-cards", action="store_true", help="also time ours with LoRA, and with it in nf4")
    parser.add_argument("--json", type=Path, help="write the figures to this file too")
    parser.add_argument("--side", choices=["stridewise", "trl"], help=argparse.SUPPRESS)
    parser.add_argument("--vllm", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--nf4", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        figures = (ours if options.side == "stridewise" else theirs)(options, options.folder)
        (options.folder / "figures.json").write_text(json.dumps(figures))
        return
    with tempfile.TemporaryDirectory() as folder:
        if options.shape:
            options.model = save_random_model(folder, options.shape)
        sys.exit(not compare(options))


if __name__ == "__main__":
    main()
