"""The memory plan of `check` beside the measured peak of whole training runs, and the table of docs/gpu.md.

    python benchmarks/memory.py           trains random-weight models of three sizes, each in its own process (Linux)
    python benchmarks/memory.py --plan    only prints the tables, from the published sizes of the models

On a CPU the peak is the process's resident memory. On CUDA it is what torch has reserved, plus the context.
"""

import argparse
import json
import multiprocessing
import re
import sys
import tempfile
import tomllib
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from pathlib import Path

import stridewise

HERE = Path(__file__).resolve().parent
PAPERS = HERE.parent / "recipes" / "papers"
TOLERANCE = 0.15

SIZES = {  # The values are the architecture, layers, width, inner width, heads, KV heads and vocabulary.
    "small": ("qwen2", 8, 512, 2048, 8, 2, 16_000),
    "medium": ("qwen3", 12, 768, 3072, 12, 4, 32_000),
    "large": ("qwen2", 16, 1024, 5632, 16, 2, 64_000),
}
CASES = [
    ("small", {"max_new_tokens": 192, "group_size": 8, "micro_batch_tokens": 2048}),
    ("small", {"max_new_tokens": 64, "lora": 16, "prompts": 2, "micro_batch_tokens": 512}),
    ("medium", {"max_new_tokens": 96, "gradient_checkpointing": True, "loss.kl": 0.01}),
    ("medium", {"max_new_tokens": 96, "lora": 16}),
    ("large", {"max_new_tokens": 24, "micro_batch_tokens": 128}),
    ("large", {"max_new_tokens": 48, "lora": 16, "gradient_checkpointing": True}),
]
COMMON = {"steps": 2, "prompts": 1, "group_size": 4, "keep_uniform": True}
"""The second step has AdamW's moments. A random model hardly ever stops, so responses reach the length limit."""
PROMPT_TOKENS = 32


def save_model(folder, size):
    from tokenizers import pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, Qwen2Tokenizer

    kind, layers, width, inner, heads, kv_heads, vocabulary = SIZES[size]
    config = AutoConfig.for_model(
        kind,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=width // heads,
        vocab_size=vocabulary,
    )
    model = AutoModelForCausalLM.from_config(config, dtype="bfloat16")
    model.save_pretrained(folder)
    words = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words += [f"w{number}" for number in range(vocabulary - len(words))]
    Qwen2Tokenizer({word: number for number, word in enumerate(words)}, []).save_pretrained(folder)
    return model.num_parameters()


def measure(settings):
    """Train, and return the peak and the plan in GiB. The plan comes afterwards, so that it cannot add to the peak."""
    import torch

    from stridewise.config.configs import TrainConfig
    from stridewise.config.resolve import resolve
    from stridewise.engine.memory.machine import Machine
    from stridewise.engine.model.model import chosen_device
    from stridewise.jobs.planning.planner import Planner
    from stridewise.jobs.planning.workload import Workload

    with tempfile.TemporaryDirectory() as out:
        stridewise.train(out=out, settings=settings)
    if torch.cuda.is_available():
        free, total = torch.cuda.mem_get_info()
        peak = torch.cuda.max_memory_reserved() + total - free - torch.cuda.memory_reserved()
    else:
        peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    planner = Planner(resolve(TrainConfig, settings), Machine.of(chosen_device("auto")), Workload(PROMPT_TOKENS))
    return peak / 2**30, planner.plan().memory


def compare(cases):
    """Print a row for each case, and return whether all plans are within the tolerance."""
    print("| Weights | Settings | Highest peak | Measured, GiB | Plan | Error |\n|---|---|---|---|---|---|")
    errors, weights, spawn = [], {}, multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "problems.jsonl")
        rows = ({"question": str(number) * PROMPT_TOKENS, "answer": "1"} for number in range(10))
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        for size, own in cases:
            model = Path(scratch, size)
            weights[size] = weights.get(size) or save_model(model, size)
            settings = COMMON | own | {"model": str(model), "data": str(data), "sampler": "builtin"}
            with ProcessPoolExecutor(1, spawn) as process:
                measured, plan = process.submit(measure, settings).result()
            errors.append(plan.peak_gb / measured - 1)
            named = ", ".join(f"`{name}={str(value).lower()}`" for name, value in own.items())
            phase = {plan.host_gb: "export", plan.sampling_gb: "sampling", plan.update_gb: "update"}[plan.peak_gb]
            print(
                f"| {weights[size] / 1e6:.0f}M | {named} | {phase} | {measured:.2f} | {plan.peak_gb:.2f} "
                f"| {errors[-1]:+.0%} |",
                flush=True,
            )
    return max(map(abs, errors)) <= TOLERANCE


def save_published_configs():
    """Write each config to a folder with the model's name, which then stands for the hub's copy."""
    from transformers import AutoConfig

    for name, sizes in tomllib.loads((HERE / "published.toml").read_text()).items():
        AutoConfig.for_model(**sizes).save_pretrained(name)


def recipe_table():
    yield "| Recipe | GPUs | Sampling, GiB | Update, GiB | Rows at once | With vLLM |"
    yield "|---|---|---|---|---|---|"
    for name, card, ranks, changes in [
        ("stride-ngram-24gb", 24, 1, {}),
        ("shape-1.5b", 80, 1, {}),
        ("shape-4b", 80, 1, {}),
        ("stride-ngram", 80, 1, {"lora": 16}),
        ("stride-ngram", 80, 4, {}),
        ("ctrl-r", 80, 4, {}),
        ("stride-feedback", 80, 16, {"model": "Qwen/Qwen2.5-7B"}),
    ]:
        file, cells = PAPERS / f"{name}.toml", []
        for sampler in ["builtin", "vllm"] if ranks == 1 else ["builtin"]:
            plan = stridewise.check(file, gpu_memory=card, ranks=ranks, sampler=sampler, **changes).memory
            assert plan.fits, (name, sampler, plan)
            cells += [] if cells else [f"{plan.sampling_gb:.0f}", f"{plan.update_gb:.0f}"]
            cells.append(str(plan.rows))
        label = f"`{name}`" + (" with `--lora 16`" if "lora" in changes else "")
        yield f"| {label} | {ranks} × {card} GB | {' | '.join([*cells, ''][:4])} |"


def one_card_table():
    yield "| Model | Card, GiB | Flags | Chosen | Sampling, GiB | Update, GiB | Rows at once | Rough seconds a step |"
    yield "|---|---|---|---|---|---|---|---|"
    for model, card, options in [
        ("Qwen/Qwen2.5-1.5B-Instruct", 15, {"lora": 16}),
        ("Qwen/Qwen2.5-1.5B-Instruct", 24, {"lora": 16}),
        ("Qwen/Qwen3-4B", 24, {"lora": 16}),
        ("Qwen/Qwen2.5-7B-Instruct", 24, {"lora": 16, "quantize": "nf4"}),
        ("Qwen/Qwen3-4B", 80, {}),
        ("Qwen/Qwen2.5-7B-Instruct", 80, {"lora": 16}),
    ]:
        plan = stridewise.check(model=model, gpu_memory=card, max_new_tokens=4096, **options).memory
        assert plan.fits, (model, card, plan)
        flags = " ".join(f"--{name} {value}" for name, value in options.items())
        chosen = ", ".join(f"{name}={str(value).lower()}" for name, value in plan.chosen.items())
        figures = f"{plan.sampling_gb:.1f} | {plan.update_gb:.1f} | {plan.rows} | {plan.step_seconds:.0f}"
        yield f"| {model} | {card} | {flags} | {chosen} | {figures} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--plan", action="store_true")
    parser.add_argument(
        "--cases", type=int, nargs="+", default=range(len(CASES)), help="the places of the cases to run"
    )
    options = parser.parse_args()
    if options.plan:
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            save_published_configs()
            print("\n".join([*recipe_table(), "", *one_card_table()]))
    elif not compare([CASES[place] for place in options.cases]):
        sys.exit(f"A plan is more than {TOLERANCE:.0%} off.")


if __name__ == "__main__":
    main()
